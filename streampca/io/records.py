"""Dataclasses of arrays and numbers, to and from HDF5 groups. Nothing is pickled."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from .nodes import as_text

_KIND = "kind"


def write(group: Any, name: str, value: Any) -> None:
    """Records and tuples become groups, arrays datasets, and the rest attributes. None is left out."""
    import h5py

    if dataclasses.is_dataclass(value):
        write_fields(group.create_group(name), value)
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "OUT":
            group.create_dataset(name, data=as_text(value), dtype=h5py.string_dtype())
            return
        plain = (
            value.astype(np.int64)
            if value.dtype.kind in "mM"
            else value.view("u1")
            if value.dtype == bool
            else value
        )
        group.create_dataset(name, data=plain).attrs["dtype"] = value.dtype.name
    elif isinstance(value, tuple | list) and any(
        isinstance(v, np.ndarray) or dataclasses.is_dataclass(v) for v in value
    ):
        items = group.create_group(name)
        for at, item in enumerate(value):
            write(items, str(at), item)
    elif isinstance(value, tuple | list | dict | str):
        group.attrs[name] = json.dumps(value)
    elif value is not None:
        group.attrs[name] = value


def write_fields(group: Any, record: Any) -> None:
    group.attrs[_KIND] = type(record).__name__
    for field in dataclasses.fields(record):
        write(group, field.name, getattr(record, field.name))


def read(group: Any, name: str, kinds: Iterable[type]) -> Any:
    """The inverse of `write`. Only the classes in `kinds` are ever built."""
    import h5py

    if name in group.attrs:
        value = group.attrs[name]
        value = json.loads(value) if isinstance(value, str) else value.item()
        return tuple(value) if isinstance(value, list) else value
    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        return None
    item = group[name]
    if isinstance(item, h5py.Group):
        if _KIND in item.attrs:
            return read_fields(item, kinds)
        return tuple(read(item, str(at), kinds) for at in range(len(item)))
    if item.is_virtual or item.external or item.id.get_storage_size() < item.size:
        raise ValueError(f"{item.name} is not stored in the file")
    if item.dtype == object:
        return as_text(item[()])
    return item[()].astype(item.attrs["dtype"], copy=False)


def read_fields(group: Any, kinds: Iterable[type]) -> Any:
    kind: Any = {kind.__name__: kind for kind in kinds}[group.attrs[_KIND]]
    return kind(
        **{field.name: read(group, field.name, kinds) for field in dataclasses.fields(kind)}
    )
