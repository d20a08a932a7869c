"""Records of arrays and numbers, to and from HDF5 groups, by a schema. Nothing is pickled."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..nodes import as_text

if TYPE_CHECKING:
    import h5py

KIND = "kind"


class Record(NamedTuple):
    """How a class is stored.

    `fields` gives the attribute behind each stored name, and `absent` the value of each stored
    name that a file may lack, because it was None or because an older release wrote the file.
    """

    kind: type
    fields: Mapping[str, str]
    absent: Mapping[str, object] = {}


Schema = Mapping[str, Record]


def write_array(group: h5py.Group, name: str, values: np.ndarray) -> None:
    """Booleans and times, which HDF5 lacks, are stored as integers with a `dtype` attribute."""
    import h5py

    if values.dtype.kind in "OUT":
        group.create_dataset(name, data=as_text(values), dtype=h5py.string_dtype())
        return
    stand_in = {"b": np.uint8, "m": np.int64, "M": np.int64}.get(values.dtype.kind)
    dataset = group.create_dataset(name, data=values.astype(stand_in) if stand_in else values)
    if stand_in:
        dataset.attrs["dtype"] = values.dtype.name


def read_array(group: h5py.Group, name: str) -> np.ndarray:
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


def write(group: h5py.Group, name: str, value: object, schema: Schema) -> None:
    """Records and tuples become groups, arrays datasets, and the rest attributes, None apart."""
    if isinstance(value, np.ndarray):
        write_array(group, name, value)
    elif isinstance(value, tuple):
        items = group.create_group(name)
        for at, item in enumerate(value):
            write(items, str(at), item, schema)
    elif isinstance(value, str):
        group.attrs[name] = json.dumps(value)
    elif isinstance(value, int | float | np.generic):
        group.attrs[name] = value
    elif value is not None:
        kind = {record.kind: kind for kind, record in schema.items()}[type(value)]
        inner = group.create_group(name)
        inner.attrs[KIND] = kind
        for stored, attribute in schema[kind].fields.items():
            write(inner, stored, getattr(value, attribute), schema)


def read_tree(group: h5py.Group) -> dict[str, Any]:
    """A group's attributes, datasets and groups, as numbers, text, arrays and dicts."""
    import h5py

    tree = {name: np.asarray(value).item() for name, value in group.attrs.items()}
    for name in group:
        hard = isinstance(group.get(name, getlink=True), h5py.HardLink)
        nested = hard and isinstance(group[name], h5py.Group)
        tree[name] = read_tree(group[name]) if nested else read_array(group, name)
    return tree


def build(tree: Any, schema: Schema) -> Any:
    """What `write` was given, from what `read_tree` found. Only the schema's classes are built."""
    if isinstance(tree, str):
        value = json.loads(tree)
        return tuple(value) if isinstance(value, list) else value
    if not isinstance(tree, dict):
        return tree
    if KIND not in tree:
        return tuple(build(tree[str(at)], schema) for at in range(len(tree)))
    kind, fields, absent = schema[tree[KIND]]
    values = {**absent, **{name: build(tree[name], schema) for name in fields if name in tree}}
    return kind(**{attribute: values[name] for name, attribute in fields.items()})
