"""Rows of results as an array with named axes: its shape, axis order and coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..formats.labels import FLATTENED, Coordinate, Labels, unlike
from ..options import Data
from ..sources.selections import as_array
from ..storage.parts import Rows

COMPONENT = "component"

_TIME_UNITS = {
    "D": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "milliseconds",
    "us": "microseconds", "ns": "nanoseconds",
}  # fmt: skip
_NUMPY_CALENDAR = "proleptic_gregorian"
_SAME_CALENDAR = {
    "gregorian": "standard", _NUMPY_CALENDAR: "standard", "365_day": "noleap", "366_day": "all_leap"
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Description:
    """What the rows of a result are. `as_input` puts its axes where the input has them."""

    name: str
    columns: Labels  # the axes of one row
    attrs: Mapping[str, str] = field(default_factory=dict)
    as_input: bool = False


def as_counts(times: np.ndarray, calendar: str | None = None) -> tuple[np.ndarray, dict[str, str]]:
    """Dates or durations as CF has them: whole numbers of the longest unit that holds them."""
    kind, known = times.dtype.kind, times[~np.isnat(times)]
    unit = next((u for u in _TIME_UNITS if (known.astype(f"{kind}8[{u}]") == known).all()), "ns")
    counts = times.astype(f"{kind}8[{unit}]").view(np.int64)
    if kind == "m":
        return counts, {"units": _TIME_UNITS[unit], "dtype": "timedelta64[ns]"}
    units = f"{_TIME_UNITS[unit]} since 1970-01-01"
    return counts, {"units": units, "calendar": calendar or _NUMPY_CALENDAR}


def _calendar(coordinate: Coordinate) -> str:
    name = coordinate.attrs.get("calendar", "standard").lower()
    return _SAME_CALENDAR.get(name, name)


def _end_to_end(pieces: Sequence[Coordinate], dims: Sequence[str]) -> Coordinate | None:
    """One coordinate of several parts, joined along the first of `dims`, if they are alike."""
    first, units = pieces[0], {each.attrs.get("units") for each in pieces}
    if len(pieces) == 1 or dims[0] not in first.dims:
        return first
    pieces = [each.loaded(dims) for each in pieces]
    first = pieces[0]
    if any(each.dims != first.dims or unlike(each.keys, first.keys) for each in pieces):
        return None
    if len(set(map(_calendar, pieces))) > 1:
        return None
    if len(units) > 1 and first.keys.dtype.kind == "M":
        instants = np.concatenate([each.keys for each in pieces])
        values, attrs = as_counts(instants, first.attrs.get("calendar"))
        return replace(first, values=values, attrs=first.attrs | attrs)
    if len(units - {None}) > 1:
        return None
    return replace(first, values=np.concatenate([each.values for each in pieces]))


def _in_common(parts: Sequence[Labels], dims: Sequence[str]) -> list[Coordinate]:
    found = ([c for p in parts if (c := p.coordinate(first.name))] for first in parts[0].coords)
    joined = (_end_to_end(pieces, dims) for pieces in found if len(pieces) == len(parts))
    return list(filter(None, joined))


def _on_one_grid(parts: Sequence[Labels]) -> bool:
    """Whether stacked parts differ only along their first axis."""
    if len(parts) == 1:
        return True
    rest = [part.part(range(1, len(part.dims))).loaded() for part in parts]
    same_axes = all(part.dims == parts[0].dims for part in parts)
    return same_axes and not any(map(rest[0].difference, rest[1:]))


def _flattened(part: Labels, dim: str) -> Labels:
    """Each coordinate with a value for every sample."""
    single = len(part.dims) == 1
    coords = (replace(c, dims=(dim,), is_level=c.is_level and single) for c in part.at(None).coords)
    return Labels((part.size,), (dim,), tuple(coords))


def _counts_all(rows: Rows, total: int) -> bool:
    return isinstance(rows, range) and rows == range(total)


def unused_name(name: str, taken: Sequence[str]) -> str:
    if name not in taken:
        return name
    return unused_name("pc" if name == COMPONENT else f"{name}_", taken)


@dataclass(frozen=True, eq=False)
class Layout:
    """Results as they are made have the sample axes first; `order` puts them as they are shown.

    Samples keep their grid, or lie along one axis where they no longer fill it.
    """

    description: Description
    parts: Sequence[Labels]  # of the input's samples, end to end
    rows: Rows  # which of those samples each row stands for

    @cached_property
    def _keeps_grid(self) -> bool:
        parts, count = self.parts, len(self.parts[0].dims)
        whole = _counts_all(self.rows, sum(part.size for part in parts))
        one_field = not count and len(parts) == 1 and self.description.as_input
        return whole and (one_field or (count > 1 and _on_one_grid(parts)))

    @cached_property
    def samples(self) -> Labels:
        """The sample axes, without coordinates, which are read only for those who need them."""
        first = self.parts[0]
        if not self._keeps_grid:
            return Labels((len(self.rows),), first.dims if len(first.dims) == 1 else (FLATTENED,))
        length = (sum(part.shape[0] for part in self.parts),) if first.dims else ()
        return Labels(length + first.shape[1:], first.dims)

    @cached_property
    def columns(self) -> Labels:
        """With names that the samples do not use."""
        own = self.description.columns
        taken = [*self.samples.dims, *(c.name for c in self.parts[0].coords)]

        def renamed(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(unused_name(name, taken) for name in names)

        coords = (
            replace(c, name=unused_name(c.name, taken), dims=renamed(c.dims)) for c in own.coords
        )
        return Labels(own.shape, renamed(own.dims), tuple(coords))

    @property
    def made_shape(self) -> tuple[int, ...]:
        return self.samples.shape + self.columns.shape

    @cached_property
    def order(self) -> tuple[int, ...]:
        first, dims = self.parts[0], self.samples.dims + self.description.columns.dims
        place = {dim: at for at, dim in enumerate(first.among if self.description.as_input else ())}
        if not self._keeps_grid and place:
            place[dims[0]] = min(map(place.__getitem__, first.dims), default=-1)
        known = all(dim in place for dim in dims)
        return tuple(sorted(range(len(dims)), key=lambda at: place[dims[at]] if known else at))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.made_shape[axis] for axis in self.order)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple((self.samples.dims + self.columns.dims)[axis] for axis in self.order)

    @property
    def has_named_axes(self) -> bool:
        return self.parts[0].has_named_axes or self.description.columns.has_named_axes

    def labels(self) -> Labels:
        """Of the whole array, as it is shown."""
        dims = self.samples.dims
        parts = self.parts if self._keeps_grid else [_flattened(p, dims[0]) for p in self.parts]
        coords = _in_common(parts, dims)
        if coords and not _counts_all(self.rows, sum(part.size for part in parts)):
            rows = as_array(self.rows)
            coords = [
                Coordinate(c.name, c.dims, c.load()[rows], c.attrs, is_level=c.is_level)
                for c in coords
            ]
        return Labels(self.shape, self.dims, (*coords, *self.columns.coords))

    def arranged(self, values: Data) -> Data:
        """A NumPy or Dask array of rows, in its shape."""
        return values.reshape(self.made_shape).transpose(self.order)
