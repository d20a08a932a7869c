"""Dataclasses of arrays and numbers, to and from HDF5 groups. Nothing is pickled."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from .nodes import as_text

_KIND = "kind"


def write_array(group: Any, name: str, values: np.ndarray, checksum: bool = False) -> None:
    """Booleans and times, which HDF5 lacks, are stored as integers with a `dtype` attribute."""
    import h5py

    if values.dtype.kind in "OUT":
        group.create_dataset(name, data=as_text(values), dtype=h5py.string_dtype())
        return
    stand_in = {"b": np.uint8, "m": np.int64, "M": np.int64}.get(values.dtype.kind)
    dataset = group.create_dataset(
        name,
        data=values.astype(stand_in) if stand_in else values,
        fletcher32=checksum and bool(values.ndim and values.size),
    )
    if stand_in:
        dataset.attrs["dtype"] = values.dtype.name


def read_array(group: Any, name: str) -> np.ndarray:
    """The inverse of `write_array`. Only values that lie in the file itself are read."""
    import h5py

    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{name} is absent from {group.name}")
    item = group[name]
    if item.is_virtual or item.external or item.id.get_storage_size() < item.size:
        raise ValueError(f"{item.name} is not stored in the file")
    if item.dtype == object:
        return as_text(item[...])
    return item[...].astype(item.attrs.get("dtype", item.dtype), copy=False)


def write(group: Any, name: str, value: Any) -> None:
    """Records and tuples become groups, arrays datasets, and the rest attributes, None apart."""
    if dataclasses.is_dataclass(value):
        write_fields(group.create_group(name), value)
    elif isinstance(value, np.ndarray):
        write_array(group, name, value)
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
    if name not in group:
        return None
    item = group[name]
    if not isinstance(item, h5py.Group):
        return read_array(group, name)
    if _KIND in item.attrs:
        return read_fields(item, kinds)
    return tuple(read(item, str(at), kinds) for at in range(len(item)))


def read_fields(group: Any, kinds: Iterable[type]) -> Any:
    kind: Any = {kind.__name__: kind for kind in kinds}[group.attrs[_KIND]]
    return kind(
        **{field.name: read(group, field.name, kinds) for field in dataclasses.fields(kind)}
    )
