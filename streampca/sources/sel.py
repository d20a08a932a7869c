"""The option `sel`: from labels to positions along a variable's axes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..errors import OptionError, listing, needing
from ..formats.cf import quantity
from ..formats.foreign import is_a
from ..formats.labels import Coordinate, Deferred, Labels
from ..formats.tables.columns import DIMS
from ..formats.times import in_own_zone
from ..options import Data

NOWHERE = np.empty(0, np.intp)


@dataclass
class Cut:
    """The positions that are kept along some axes. The `dropped` ones have one, and go."""

    picks: dict[int, np.ndarray] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    empty: bool = False  # whether a coordinate of the whole array rules it out

    def kept(self, labels: Labels) -> list[int]:
        return [axis for axis in range(len(labels.dims)) if axis not in self.dropped]

    def of(self, values: Data, axes: Collection[int]) -> Data:
        """A NumPy or Dask array that lies along some of the axes."""
        for at, axis in reversed(list(enumerate(axes))):
            if (some := self.picks.get(axis)) is not None:
                values = values[(*[slice(None)] * at, some[0] if axis in self.dropped else some)]
        return values

    def _loaded(self, coordinate: Coordinate, axes: list[int]) -> np.ndarray:
        return self.of(coordinate.load(), axes)

    def labels(self, labels: Labels) -> Labels:
        def cut(each: Coordinate) -> Coordinate:
            axes = list(map(labels.dims.index, each.dims))
            if not self.picks.keys() & axes:
                return each
            dims = tuple(labels.dims[axis] for axis in axes if axis not in self.dropped)
            values = Deferred(partial(self._loaded, each, axes), np.dtype(_dtype(each)))
            return Coordinate(each.name, dims, values, each.attrs, is_level=each.is_level)

        kept, coords = self.kept(labels), tuple(map(cut, labels.coords))
        shape = tuple(len(self.picks[a]) if a in self.picks else labels.shape[a] for a in kept)
        measured = {**labels.quantity, **(quantity(None, None, coords) if self.dropped else {})}
        dims = tuple(labels.dims[axis] for axis in kept)
        return Labels(shape, dims, coords, tuple(map(cut, labels.columns)), measured)


def _dtype(coordinate: Coordinate) -> np.dtype:
    dtype = getattr(coordinate.values, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else np.dtype(object)


def _index(coordinate: Coordinate) -> Data:
    """As xarray holds it, with dates in their own calendar."""
    with needing("xarray", "sel looks labels up with xarray"):
        import xarray
    variable = xarray.Variable("axis", np.ravel(coordinate.load()), dict(coordinate.attrs))
    try:
        index = xarray.coders.CFDatetimeCoder().decode(variable).to_index()
    except ValueError:  # units such as "months since", which have no dates
        return variable.to_index()
    return in_own_zone(index, coordinate.attrs)


def _typed(label: Data, index: Data) -> Data:
    """Text, as a command line gives it, stands for a number along a numeric coordinate."""
    if isinstance(label, slice):
        return slice(_typed(label.start, index), _typed(label.stop, index), label.step)
    if isinstance(label, list):
        return [_typed(each, index) for each in label]
    if not isinstance(label, str) or index.dtype.kind not in "iuf":
        return label
    return int(label) if label.isdigit() else float(label)


def _between(index: Data, label: slice, name: str) -> np.ndarray:
    every = np.arange(len(index))
    falls = index.is_monotonic_decreasing and not index.is_monotonic_increasing
    index, every = (index[::-1], every[::-1]) if falls else (index, every)
    found = every[index.slice_indexer(label.start, label.stop)]
    if not len(found) and label.start is not None and label.stop is not None:
        found = every[index.slice_indexer(label.stop, label.start)]
        if len(found) and not falls and name.lower().startswith("lon"):
            raise ValueError("to cross the end of the grid give a list; else, rising bounds")
    return np.sort(found)[:: label.step]


def _place(index: Data, label: Data) -> int | np.ndarray:
    """One position for a label that names one cell; else all those that it covers."""
    if index.dtype == np.float32 and isinstance(label, float):
        label = np.float32(label)
    try:
        found = index.get_loc(label)
    except KeyError:
        return NOWHERE
    return int(found) if isinstance(found, int | np.integer) else np.arange(len(index))[found]


class Chooser:
    """Applies `sel` to each file of a call. What one file lacks, another may hold."""

    def __init__(self, sel: Mapping[str, Data], lenient: bool) -> None:
        self.sel, self.lenient = sel, lenient  # variables side by side may lack a coordinate
        self._found: dict[str, list[np.ndarray]] = {}  # in each file, which labels of a list
        self._ends: dict[str, str] = {}

    def _positions(self, name: str, index: Data, label: Data) -> int | np.ndarray:
        if len(index):
            self._ends.setdefault(name, f"from {index[0]} to {index[-1]}")
        if is_a(label, "xarray", "DataArray") or is_a(label, "pandas", "Series"):
            if label.dtype == bool:
                raise ValueError("give the labels to keep, not a labelled mask")
            label = np.asarray(label)
        label = label[()] if isinstance(label, np.ndarray) else label
        label = _typed(label, index)
        found: list[int | np.ndarray]
        if isinstance(label, slice):
            found = [_between(index, label, name)]
        elif not (listed := np.ndim(label)):
            found = [_place(index, label)]
        elif listed == 1 and np.asarray(label).dtype == bool:
            found = [np.arange(len(index))[np.asarray(label)]]
        else:
            found = [np.atleast_1d(_place(index, each)) for each in label] or [NOWHERE]
        self._found.setdefault(name, []).append(np.array([np.size(f) > 0 for f in found]))
        return found[0] if len(found) == 1 else np.concatenate(found)

    def cut(self, labels: Labels, where: str, drops: bool, stacked: Collection[int]) -> Cut:
        """`stacked` are the axes that go on in other files."""
        cut = Cut()
        for name, label in self.sel.items():
            coordinate = labels.column(name)
            if not coordinate and name in labels.dims:  # xarray goes by position then
                axis = labels.dims.index(name)
                own = np.arange(labels.shape[axis])
                coordinate = None if axis in stacked else Coordinate(name, (name,), own)
                if isinstance(label, slice) and coordinate:
                    label = own[label]
            if not coordinate and self.lenient:
                continue
            if not coordinate or len(coordinate.dims) > 1:
                names = (c.name for c in (*labels.coords, *labels.columns) if len(c.dims) < 2)
                raise OptionError(
                    f"sel names {name!r}, but {where} has no such coordinate along one axis; "
                    f"it has: {listing(names) or 'none'}"
                    + f". A column of numbers must be set aside with ids={name!r}"
                    * (labels.dims == DIMS)
                )
            axes = list(map(labels.dims.index, coordinate.dims))
            try:
                if axes and math.isnan(labels.shape[axes[0]]):
                    raise ValueError("its length is unknown; use `samples`")
                if getattr(label, "step", None) not in (None, 1) and set(axes) <= set(stacked):
                    raise ValueError("a step would start again in each file; use `samples`")
                found = self._positions(name, _index(coordinate), label)
            except (KeyError, TypeError, ValueError, IndexError) as error:
                raise OptionError(
                    f"sel gives {label!r} for {name!r}, which does not suit {where}: {error}"
                ) from None
            cut.empty |= not axes and not np.size(found)
            for axis in axes:
                some = np.atleast_1d(found)
                earlier = cut.picks.get(axis, some)
                cut.picks[axis] = earlier[np.isin(earlier, some)]
                own_axis = coordinate not in labels.columns and not coordinate.is_level
                if isinstance(found, int) and drops and own_axis:
                    cut.dropped.add(axis)
        return replace(cut, dropped={a for a in cut.dropped if len(cut.picks[a]) == 1})

    def finish(self) -> None:
        """Once every file has been seen."""
        for name, label in self.sel.items():
            if name not in self._found:
                raise OptionError(f"sel names {name!r}, but the data has no such coordinate")
            found = np.array(self._found[name])
            if not (held := np.atleast_1d(found.any(axis=0))).all():
                lacking = np.asarray(label)[~held] if len(held) > 1 else [label]
                raise OptionError(
                    f"sel finds nothing at {listing(lacking)} in {name!r}, which runs "
                    f"{self._ends.get(name, 'over nothing')} in the first file or array"
                )
            if (found.sum(axis=0) == 1).all() and (np.diff(found.argmax(axis=0)) < 0).any():
                raise OptionError(f"sel must list the labels of {name!r} in the order of the files")
