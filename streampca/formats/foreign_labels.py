"""The labels of pandas and xarray objects."""

import sys
from collections.abc import Set

import numpy as np

from ..options import Data
from ..storage.memory import unmasked
from .foreign import is_a
from .labels import Coordinate, Labelled, Labels, numbered
from .times import zone_of


def _plain_index(index: Data) -> Data:
    """With zoned times in UTC, and periods as their beginnings."""
    if is_a(index, "pandas", "PeriodIndex"):
        return index.to_timestamp()
    return index.tz_convert(None) if getattr(index, "tz", None) else index


def index_coordinates(index: Data, dim: str) -> list[Coordinate]:
    """A pandas index, or each level of a MultiIndex."""
    if index.nlevels == 1:
        return [Coordinate(dim, (dim,), _plain_index(index), zone_of(index.dtype))]
    names = (
        f"{dim}_level_{at}" if n in (None, dim) else str(n) for at, n in enumerate(index.names)
    )
    levels = map(index.get_level_values, range(index.nlevels))
    return [
        Coordinate(name, (dim,), _plain_index(level), zone_of(level.dtype), is_level=True)
        for name, level in zip(names, levels, strict=True)
    ]


def coordinates_of(array: Data) -> list[Coordinate]:
    """A DataArray's coordinates. A stacked axis is described by its levels."""
    coords = []
    for key, coordinate in array.coords.items():
        variable, index = coordinate.variable, array.indexes.get(key)
        stacked = is_a(index, "pandas", "MultiIndex")
        if stacked and key not in index.names:
            continue
        first = variable.values.flat[0] if variable.size and variable.dtype == object else None
        if is_a(first, "cftime", "datetime"):
            # As numbers, which a model file can hold.
            variable = sys.modules["xarray"].coders.CFDatetimeCoder().encode(variable)
        attrs = {k: value for k, value in variable.attrs.items() if isinstance(value, str)}
        dims = tuple(map(str, variable.dims))
        if len(dims) == 1 and (zone := zone_of(variable.dtype)):
            variable, attrs = _plain_index(variable.to_index()), attrs | zone
        coords.append(Coordinate(str(key), dims, variable, attrs, is_level=stacked))
    return coords


def _values(value: Data) -> np.ndarray:
    """A gap is False in a mask, and NaN among numbers."""
    if is_a(value, "pandas", "Series") and value.dtype.kind in "biuf" and value.hasnans:
        mask = value.dtype.kind == "b"
        return value.to_numpy(bool if mask else float, na_value=False if mask else np.nan)
    if is_a(value, "numpy.ma", "MaskedArray") and value.dtype == bool:
        return value.filled(False)
    values = unmasked(list(value) if isinstance(value, Set) else value)
    kinds = set(map(type, values.flat)) if values.dtype == object else set()
    return np.equal(values, True) if {bool} <= kinds <= {bool, type(None), float} else values


def labelled(value: Data) -> Labelled:
    """A mask, factor or other small array in memory, with whatever labels it has."""
    if isinstance(value, Labelled):
        return value
    values = _values(value)
    dims, coords = tuple(map(numbered, range(values.ndim))), []
    if is_a(value, "pandas", "Series"):
        named = value.index.nlevels == 1 and isinstance(value.index.name, str)
        dim = value.index.name if named else "index"
        dims, coords = (dim,), index_coordinates(value.index, dim)
    elif is_a(value, "xarray", "DataArray"):
        dims, coords = tuple(map(str, value.dims)), coordinates_of(value)
    return Labelled(values, Labels(values.shape, dims, tuple(coords)))
