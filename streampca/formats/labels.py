"""Names of axes and their coordinates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.dense import row_slices
from ..storage.arrays import Session, StoredArray
from ..storage.nodes import as_text
from .encoding import Encoding
from .times import in_common_unit, instants

FLATTENED = "sample"  # the one axis that several become


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along one or more axes. Stored ones are read only when they are needed."""

    name: str
    dims: tuple[str, ...]
    values: Any  # a StoredArray, or anything that NumPy converts
    attrs: dict[str, str] = field(default_factory=dict)
    member: str | None = None  # the field of a compound array
    categories: StoredArray | None = None  # what `values` index
    encoding: Encoding | None = None
    unknown: StoredArray | None = None  # where a nullable column has no value
    is_level: bool = False  # of a MultiIndex

    @property
    def is_time(self) -> bool:
        return (
            self.attrs.get("axis") == "T"
            or self.attrs.get("standard_name") == "time"
            or " since " in self.attrs.get("units", "")
            or self.values.dtype.kind == "M"
        )

    @cached_property
    def keys(self) -> np.ndarray:
        """The values in the form that is compared: numbers, instants or text."""
        values = self.load()
        times = instants(values, self.attrs)
        return as_text(values) if values.dtype == object else values if times is None else times

    def load(self) -> np.ndarray:
        if self.member:
            values = _read_member(self.values, self.member)
        elif isinstance(self.values, StoredArray):
            values = self.values.read_all()
        else:
            values = np.asarray(self.values)
        unknown = self.unknown.read_all() if self.unknown else None
        if self.categories:
            values, unknown = Coordinate("", ("",), self.categories).load()[values], values < 0
        if self.encoding:
            values = self.encoding.decode(values)
        if values.ndim > len(self.dims):  # NetCDF spells text along a further axis
            values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        if values.dtype.kind in "SUT" or isinstance(next(iter(values.flat), None), bytes):
            values = as_text(values)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if unknown is None or not unknown.any():
            return values
        return values & ~unknown if values.dtype == bool else np.where(unknown, np.nan, values)

    def loaded(self, order: Sequence[str]) -> Coordinate:
        """In memory, as numbers, dates or text, and with its axes in the given order."""
        dims = tuple(dim for dim in order if dim in self.dims)
        values = self.load().transpose([self.dims.index(dim) for dim in dims])
        values = as_text(values) if values.dtype == object else values
        return Coordinate(self.name, dims, values, self.attrs, is_level=self.is_level)


@dataclass(frozen=True, eq=False)
class Deferred:
    """The values of a coordinate that is made from others, worked out only if they are needed."""

    make: Callable[[], np.ndarray]
    dtype: np.dtype

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.make(), dtype)


def _read_member(table: StoredArray, member: str) -> np.ndarray:
    """A piece at a time, since the other fields may be the whole data set."""
    values = np.empty(table.shape, table.dtype[member])
    with Session() as session:
        for rows in row_slices(len(values), max(1, 2**23 // table.dtype.itemsize)):
            values[rows] = table.read((rows,), session)[member]
    return values


def numbered(axis: int) -> str:
    """The name of an axis that the data leaves unnamed, as xarray gives it."""
    return f"dim_{axis}"


@dataclass(frozen=True, eq=False)
class Labels:
    """The axes of the samples, or of the features."""

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coords: tuple[Coordinate, ...] = ()
    columns: tuple[Coordinate, ...] = ()  # that options may name, and results do not carry
    quantity: Mapping[str, str] = field(default_factory=dict)  # its variable, units and level
    aside: tuple[str, ...] = ()  # a table's columns that options kept from being features
    among: tuple[str, ...] = ()  # all the axes, in order, of the array that these are some of

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    def part(self, axes: Sequence[int]) -> Labels:
        dims = tuple(self.dims[axis] for axis in axes)
        coords, columns = (
            tuple(c for c in some if c.dims and set(c.dims) <= set(dims))
            for some in (self.coords, self.columns)
        )
        shape, among = tuple(self.shape[axis] for axis in axes), self.among or self.dims
        return Labels(shape, dims, coords, columns, self.quantity, among=among)

    def scalars(self) -> Labels:
        """What labels the array as a whole, such as the time of a single field."""
        return Labels((), (), tuple(c for c in self.coords if not c.dims), among=self.dims)

    def loaded(self) -> Labels:
        """With the coordinates in memory, and no tie to the file."""
        if not (self.coords or self.columns):
            return self
        return replace(self, coords=tuple(c.loaded(self.dims) for c in self.coords), columns=())

    def detached(self) -> Labels:
        """With copies of the coordinates. Unlike `loaded`, it leaves a missing id missing."""
        copies = (
            Coordinate(c.name, c.dims, np.array(c.load()), c.attrs, is_level=c.is_level)
            for c in self.coords
        )
        return replace(self, coords=tuple(copies), columns=())

    def coordinate(self, name: str) -> Coordinate | None:
        return next((c for c in self.coords if c.name == name), None)

    def column(self, name: str) -> Coordinate | None:
        """Whatever an option can mean by a name."""
        return next((c for c in (*self.columns, *self.coords) if c.name == name), None)

    def index(self, dim: str) -> list[Coordinate]:
        """What labels an axis: its own coordinate, the levels of a MultiIndex, or nothing."""
        along = [c for c in self.coords if c.dims == (dim,)]
        return [c for c in along if c.name == dim] or [c for c in along if c.is_level]

    def spread(self, values: np.ndarray, coordinate: Coordinate) -> np.ndarray:
        """Values that lie on a coordinate's axes, shaped to broadcast over all the axes."""
        own = coordinate.dims
        values = values.transpose([own.index(dim) for dim in self.dims if dim in own])
        return values[tuple(slice(None) if dim in own else None for dim in self.dims)]

    def at(self, positions: np.ndarray | None) -> Labels:
        """The labels of the cells at some flat positions, or of all, along one axis."""
        if positions is None and len(self.dims) == 1:
            return self
        dim = self.dims[0] if len(self.dims) == 1 else FLATTENED
        coords = []
        for each in self.coords:
            values = np.broadcast_to(self.spread(each.load(), each), self.shape).ravel()
            values = values if positions is None else values[positions]
            is_level = each.is_level or (len(self.dims) > 1 and each.name in self.dims)
            coords.append(Coordinate(each.name, (dim,), values, each.attrs, is_level=is_level))
        size = self.size if positions is None else len(positions)
        return Labels((size,), (dim if self.has_named_axes else numbered(0),), tuple(coords))

    @property
    def has_named_axes(self) -> bool:
        return not all(dim.startswith("dim_") for dim in self.dims)

    @property
    def names(self) -> np.ndarray | None:
        """The text that labels a single axis."""
        if len(self.dims) != 1 or not (index := self.coordinate(self.dims[0])):
            return None
        values = index.load()
        return values if all(isinstance(value, str) for value in values) else None

    def difference(self, other: Labels) -> str | None:
        """How two sets of loaded features are known to differ, if they do."""
        if self.shape != other.shape:
            return f"shapes {self.shape} and {other.shape}"
        if self.dims != other.dims and sorted(self.dims) == sorted(other.dims):
            return f"axes in the orders {self.dims} and {other.dims}"
        renamed = dict(zip(self.dims, other.dims, strict=True))
        for mine in self.coords:
            theirs = other.coordinate(renamed.get(mine.name, mine.name))
            if theirs and (at := first_difference(*comparable(mine, theirs))) is not None:
                a, b = (str(c.keys.flat[at]) for c in (mine, theirs))
                return f"{a!r} and {b!r} at position {at} of {mine.name!r}"
        return None

    def other_quantity(self, other: Labels) -> str | None:
        """How what the two measure is known to differ, if it does."""
        for key, mine in self.quantity.items():
            if mine != (theirs := other.quantity.get(key, mine)):
                return f"{key}: {mine!r} and {theirs!r}"
        return None


@dataclass(frozen=True, eq=False)
class Labelled:
    """Values in memory, with the labels of their axes."""

    values: np.ndarray
    labels: Labels

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)


def concatenated(parts: Sequence[Labels]) -> Labels:
    """Along one axis, with those labels that all the parts have in one kind."""
    flat = [part.at(None) for part in parts]
    coords = []
    for first in flat[0].coords:
        names = (part.dims[0] if (first.name,) == first.dims else first.name for part in flat)
        keys = [each.keys for each in map(Labels.coordinate, flat, names, strict=True) if each]
        if len(keys) == len(flat) and not any(unlike(keys[0], each) for each in keys):
            joint = np.concatenate(keys)
            attrs = {} if first.is_time else first.attrs  # keys have no units of time
            coords.append(Coordinate(first.name, first.dims, joint, attrs, is_level=first.is_level))
    return Labels((sum(part.size for part in parts),), flat[0].dims, tuple(coords))


def comparable(a: Coordinate, b: Coordinate) -> tuple[np.ndarray, np.ndarray]:
    """The keys of two coordinates, with times in one unit."""
    if a.keys.dtype.kind == b.keys.dtype.kind == "M":
        return in_common_unit(a.keys, b.keys)
    return a.keys, b.keys


def unlike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether labels are of different kinds, such as text and numbers."""
    return a.dtype.kind != b.dtype.kind and not {a.dtype.kind, b.dtype.kind} <= set("biuf")


def _fits_float32(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)


def same_labels(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where labels of one kind are equal, but for rounding."""
    if "f" not in (a.dtype.kind, b.dtype.kind):
        return (a == b) | ((a != a) & (b != b))
    # One grid is often stored in both precisions, or has been through float32.
    single = _fits_float32(a) != _fits_float32(b) or a.dtype == "f4"
    whole = (np.trunc(a) == a) & (np.trunc(b) == b)  # ids, which are never rounded
    close = np.isclose(a, b, rtol=3e-7 if single else 1e-12, atol=1e-10, equal_nan=True)
    return np.where(whole, a == b, close)


def first_difference(a: np.ndarray, b: np.ndarray) -> int | None:
    """Where two coordinates differ by more than rounding. Unlike kinds of label do not compare."""
    if a.shape != b.shape or unlike(a, b):
        return None
    same = same_labels(a, b)
    return None if same.all() else int(np.argmin(same))
