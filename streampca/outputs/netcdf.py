"""Results with their coordinates, as NetCDF-4: HDF5 whose axes are dimension scales.

It is written with h5py because netCDF-C is not safe beside other threads that use it, such as those
that read the input.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ..formats.labels import Coordinate, Labels
from ..storage.atomic import new_hdf5
from ..storage.nodes import as_text
from .flat import contiguous_dataset, flat_sink
from .layout import as_counts, unused_name
from .sinks import Sink, Target

if TYPE_CHECKING:
    import h5py

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable.{:10d}"


def _legal_names(labels: Labels, variable: str) -> tuple[dict[str, str], str]:
    """For the axes and coordinates, and for the variable. Spaces part the names of coordinates."""
    names: dict[str, str] = {}

    def legal(name: str, spaces: bool) -> str:
        name = re.sub(r"^\W|[/\x00-\x1f]|\s$" + ("" if spaces else r"|\s"), "_", name) or "_"
        return unused_name(name, list(names.values()))

    for name in dict.fromkeys([*labels.dims, *(each.name for each in labels.coords)]):
        names[name] = legal(name, name in labels.dims)
    return names, legal(variable, True)


def _set_text(item: h5py.HLObject, attrs: Mapping[str, str]) -> None:
    """As NetCDF's characters, which more programs read than its strings."""
    item.attrs.update({key: np.bytes_(text.encode()) for key, text in attrs.items() if text})


def _add_coordinate(file: h5py.File, name: str, coordinate: Coordinate) -> h5py.Dataset:
    import h5py

    values, attrs, has_gaps = coordinate.load(), dict(coordinate.attrs), False
    attrs.pop("bounds", None)  # which are not carried
    if values.dtype.kind in "mM":
        has_gaps, (values, time_attrs) = bool(np.isnat(values).any()), as_counts(values)
        attrs |= time_attrs
    elif values.dtype == bool:
        values, attrs["dtype"] = values.astype(np.int8), "bool"
    elif values.dtype == np.float16:
        values = values.astype(np.float32)
    elif values.dtype.kind not in "iuf":
        values = as_text(values).astype(h5py.string_dtype())
    dataset = file.create_dataset(name, data=values, track_order=True)
    _set_text(dataset, attrs)
    if has_gaps:
        dataset.attrs["_FillValue"] = values.min(keepdims=True).ravel()
    return dataset


@contextmanager
def netcdf(target: Target) -> Iterator[Sink]:
    layout = target.layout
    labels = layout.labels()
    names, variable = _legal_names(labels, layout.description.name)
    with new_hdf5(target.draft, track_order=True) as file:
        _set_text(file, {"Conventions": "CF-1.11", "source": "streampca"})
        for dim, size in labels.sizes.items():
            if own := labels.coordinate(dim):
                _add_coordinate(file, names[dim], own).make_scale(names[dim])
            else:
                scale = file.create_dataset(names[dim], (size,), np.float32, track_order=True)
                scale.make_scale(_BARE_DIMENSION.format(size))
        others = [each for each in labels.coords if each.name not in labels.dims]
        on_axes = [(_add_coordinate(file, names[c.name], c), c.dims) for c in others]
        values, offset = contiguous_dataset(file, variable, layout.shape, target.dtype)
        for dataset, dims in (*on_axes, (values, labels.dims)):
            for axis, dim in enumerate(dims):
                dataset.dims[axis].attach_scale(file[names[dim]])
        values.attrs["_FillValue"] = np.full(1, np.nan, target.dtype)
        listed = " ".join(names[each.name] for each in others)
        _set_text(values, {**layout.description.attrs, "coordinates": listed})
    with flat_sink(target, offset, layout) as sink:
        yield sink
