"""Names of axes and their coordinates, and the packing that CF files put on values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..kernels.dense import row_slices
from .arrays import Array, Session
from .nodes import as_text

NETCDF_DEFAULT_FILL = 9.969209968386869e36


@dataclass(frozen=True, eq=False)
class Packing:
    """CF's decoding: reinterpret as unsigned, mask on the stored values, then scale."""

    stored: np.dtype
    masked: np.ndarray
    scale: float
    offset: float

    @classmethod
    def of(cls, attr: Callable[[str], Any], dtype: np.dtype, netcdf: bool) -> "Packing | None":
        if dtype.kind not in "iuf":
            return None

        def numbers(name: str) -> list[Any]:
            values = np.ravel([] if attr(name) is None else attr(name))
            return values.tolist() if values.dtype.kind in "iuf" else []

        marks = numbers("_FillValue") + numbers("missing_value")
        stored = dtype
        if dtype.kind == "f":
            if netcdf and dtype.itemsize >= 4 and not numbers("_FillValue"):
                marks.append(NETCDF_DEFAULT_FILL)
            with np.errstate(over="ignore"):
                masked = np.array(marks, dtype)
            masked = masked[~np.isnan(masked)]
        else:
            flag = "".join(as_text(np.ravel(attr("_Unsigned")))).lower()
            kind = {"true": "u", "false": "i"}.get(flag, dtype.kind)
            stored = np.dtype(f"{dtype.str[0]}{kind}{dtype.itemsize}")
            # Writers give a mark as signed or as unsigned, so only its bits count.
            size = 256**dtype.itemsize
            bits = [int(m) % size for m in marks if -size // 2 <= m < size and m == int(m)]
            masked = np.array(bits, np.uint64).astype(stored)
        scale, offset = [*numbers("scale_factor"), 1.0][0], [*numbers("add_offset"), 0.0][0]
        packing = cls(stored, np.unique(masked), float(scale), float(offset))
        return packing if len(masked) or packing.scales or stored != dtype else None

    @property
    def scales(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def dtype(self) -> np.dtype:
        return self.stored if self.stored.kind == "f" and not self.scales else np.dtype(float)

    def decode(self, values: np.ndarray) -> np.ndarray:
        values = values.view(self.stored) if self.stored.kind != "f" else values
        gaps = [hits for mark in self.masked if (hits := values == mark).any()]
        if not gaps and not self.scales:
            return values
        values = values.astype(self.dtype.newbyteorder("="))
        if self.scales:
            values *= self.scale
            values += self.offset
        for hits in gaps:
            np.copyto(values, np.nan, where=hits)
        return values


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along one or more axes. Stored ones are read only when they are needed."""

    name: str
    dims: tuple[str, ...]
    values: Any  # a stored Array, or anything that NumPy converts
    attrs: dict[str, str] = field(default_factory=dict)
    member: str | None = None  # the field of a compound array
    categories: Array | None = None  # what `values` index
    packing: Packing | None = None
    unknown: Array | None = None  # where a nullable flag has no value

    def load(self) -> np.ndarray:
        if self.member:
            values = _read_member(self.values, self.member)
        elif isinstance(self.values, Array):
            values = self.values.read_all()
        else:
            values = np.asarray(self.values)
        if self.categories:
            values = self.categories.read_all()[values]
        if self.packing:
            values = self.packing.decode(values)
        if self.unknown:
            values = values & ~self.unknown.read_all()
        if values.ndim > len(self.dims):  # NetCDF spells text along a further axis
            values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        if values.dtype.kind in "SUT" or isinstance(next(iter(values.flat), None), bytes):
            return as_text(values)
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def loaded(self, order: Sequence[str]) -> "Coordinate":
        """In memory, as numbers, dates or text, and with its axes in the given order."""
        dims = tuple(dim for dim in order if dim in self.dims)
        values = self.load().transpose([self.dims.index(dim) for dim in dims])
        values = as_text(values) if values.dtype == object else values
        return Coordinate(self.name, dims, values, self.attrs)


def _read_member(table: Array, member: str) -> np.ndarray:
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
    flags: tuple[Coordinate, ...] = ()  # boolean columns that `samples` or `features` may name

    def part(self, axes: Sequence[int]) -> "Labels":
        dims = tuple(self.dims[axis] for axis in axes)
        coords, flags = (
            tuple(c for c in some if c.dims and set(c.dims) <= set(dims))
            for some in (self.coords, self.flags)
        )
        return Labels(tuple(self.shape[axis] for axis in axes), dims, coords, flags)

    def scalars(self) -> "Labels":
        """What labels the array as a whole, such as the time of a single field."""
        return Labels((), (), tuple(c for c in self.coords if not c.dims))

    def loaded(self) -> "Labels":
        """With the coordinates in memory, and no tie to the file."""
        return replace(self, coords=tuple(c.loaded(self.dims) for c in self.coords), flags=())

    def coordinate(self, name: str) -> Coordinate | None:
        return next((c for c in self.coords if c.name == name), None)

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

    def difference(self, other: "Labels") -> str | None:
        """How two sets of loaded features are known to differ, if they do."""
        if self.shape != other.shape:
            return f"shapes {self.shape} and {other.shape}"
        if self.dims != other.dims and sorted(self.dims) == sorted(other.dims):
            return f"axes in the orders {self.dims} and {other.dims}"
        renamed = dict(zip(self.dims, other.dims, strict=True))
        for mine in self.coords:
            theirs = other.coordinate(renamed.get(mine.name, mine.name))
            if theirs and (at := first_difference(mine.values, theirs.values)) is not None:
                a, b = (str(c.values.flat[at]) for c in (mine, theirs))
                return f"{a!r} and {b!r} at position {at} of {mine.name!r}"
        return None


def _family(values: np.ndarray) -> str:
    return "number" if values.dtype.kind in "biuf" else values.dtype.kind


def _fits_float32(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)


def first_difference(a: np.ndarray, b: np.ndarray) -> int | None:
    """Where two coordinates differ by more than rounding. Unlike kinds of label do not compare."""
    if a.shape != b.shape or _family(a) != _family(b):
        return None
    if "f" in (a.dtype.kind, b.dtype.kind):
        # One grid is often stored in both precisions, or has been through float32.
        rounding = 3e-7 if _fits_float32(a) != _fits_float32(b) or a.dtype == "f4" else 1e-12
        same = np.isclose(a, b, rtol=rounding, atol=1e-10, equal_nan=True)
    else:
        same = (a == b) | ((a != a) & (b != b))
    return None if same.all() else int(np.argmin(same))
