"""Names of axes and their coordinates, and the packing that CF files put on values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .arrays import Array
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
        if netcdf and dtype.kind == "f" and dtype.itemsize >= 4 and not numbers("_FillValue"):
            marks.append(NETCDF_DEFAULT_FILL)
        stored = dtype
        flag = "".join(as_text(np.ravel(attr("_Unsigned") or ""))).lower()
        if dtype.kind != "f":
            bits = 8 * dtype.itemsize
            marks = [
                int(m) % 2**bits for m in marks if -(2 ** (bits - 1)) <= m < 2**bits and m == int(m)
            ]
            marks = np.array(marks, np.uint64).tolist()
            kind = {"true": "u", "false": "i"}.get(flag, dtype.kind)
            stored = np.dtype(f"{dtype.str[0]}{kind}{dtype.itemsize}")
        with np.errstate(over="ignore"):
            masked = np.array(
                [m for m in marks if m == m], float if dtype.kind == "f" else np.uint64
            ).astype(stored)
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
    values: Any  # an ndarray, or a stored Array
    attrs: dict[str, str] = field(default_factory=dict)
    member: str | None = None  # the field of a compound array
    categories: Any = None  # a stored Array that `values` index
    packing: Packing | None = None

    def load(self) -> np.ndarray:
        values = (
            self.values.read_all() if isinstance(self.values, Array) else np.asarray(self.values)
        )
        values = values[self.member] if self.member else values
        values = self.categories.read_all()[values] if self.categories else values
        values = self.packing.decode(values) if self.packing else values
        textual = values.dtype.kind in "SUT" or (
            values.dtype == object and isinstance(next(values.flat, None), bytes)
        )
        return as_text(values) if textual else values

    def loaded(self) -> "Coordinate":
        return Coordinate(self.name, self.dims, self.load(), self.attrs)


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

    def loaded(self) -> "Labels":
        """With the coordinates in memory, and no tie to the file."""
        return replace(self, coords=tuple(c.loaded() for c in self.coords), flags=())

    def coordinate(self, name: str) -> Coordinate | None:
        return next((c for c in self.coords if c.name == name), None)

    @property
    def names(self) -> np.ndarray | None:
        """The text that labels a single axis."""
        index = self.coordinate(self.dims[0]) if len(self.dims) == 1 else None
        values = index.load() if index else None
        named = (
            values is not None
            and values.dtype == object
            and all(isinstance(v, str) for v in values)
        )
        return values if named else None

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
                values = (np.ravel(c.values)[at : at + 1].tolist()[0] for c in (mine, theirs))
                return "{!r} and {!r} at position {} of {!r}".format(*values, at, mine.name)
        return None


def first_difference(a: np.ndarray, b: np.ndarray) -> int | None:
    """Where two coordinates differ by more than float32 rounding. Text and numbers do not compare."""
    if a.shape != b.shape or (a.dtype == object) != (b.dtype == object):
        return None
    if "f" in (a.dtype.kind, b.dtype.kind) and {a.dtype.kind, b.dtype.kind} <= set("iuf"):
        single = min(a.dtype.itemsize, b.dtype.itemsize) <= 4
        same = np.isclose(a, b, rtol=3e-7 if single else 1e-12, atol=1e-10, equal_nan=True)
    else:
        same = a == b if (a.dtype.kind in "mM") == (b.dtype.kind in "mM") else np.True_
    return None if np.all(same) else int(np.argmin(same))
