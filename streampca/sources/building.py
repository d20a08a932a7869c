"""From what a format found to a source of the right kind."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import DataError, OptionError, UnsupportedDataError
from ..formats.encoding import Encoding
from ..formats.genotypes.arrays import CallArray, CallPart
from ..formats.item import Roles
from ..formats.labels import Labels, numbered
from ..formats.variable import Variable
from ..options import DEFAULT_READING, ReadOptions
from ..storage.arrays import StoredArray
from ..storage.parts import DensePart, Part
from ..storage.sparse import SparsePart
from . import axes
from .axes import Axes
from .combining.reindexed import ReindexedPart
from .combining.subsets import Subset
from .decoded import DecodedPart
from .lazy import LazySource
from .sel import Chooser, Cut
from .source import Source
from .stored import StoredSource


def names_in(*options: object) -> tuple[str, ...]:
    """The text among some options' values, each of which may be a list."""
    lists = (each if isinstance(each, list | tuple) else [each] for each in options)
    return tuple(name for each in lists for name in each if isinstance(name, str))


class Request(NamedTuple):
    """How to read, and what is expected: a fitted model's features, or a single column."""

    options: ReadOptions = DEFAULT_READING
    expected: Labels | None = None
    column_allowed: bool = False
    stacked: bool = False
    beside: Labels | None = None  # the samples that this is a side column of
    sides: tuple[str, ...] = ()  # the names that the call's side columns are given by
    chooser: Chooser | None = None  # of `sel`, which all the files of a call share
    first: Labels | None = None  # the features of the first of several files

    @property
    def roles(self) -> Roles:
        aside = self.expected.aside if self.expected else ()
        flag = (self.options.samples,) if isinstance(self.options.samples, str) else ()
        sides = (*self.sides, *flag, *aside)
        return Roles(names_in(self.options.ids), sides, self.expected, self.first)


class Layout(NamedTuple):
    """Which of a variable's axes become rows and which columns, and their labels."""

    rows: Axes
    columns: Axes
    samples: Labels
    features: Labels


def _of_part(part: Part, variable: Variable, layout: Layout) -> Source:
    if variable.encoding or variable.columns is not None:
        part = DecodedPart(part, variable.encoding, variable.columns)
    return StoredSource([part], [layout.samples], layout.features, epsilon=variable.epsilon)


def _dense(variable: Variable, layout: Layout, options: ReadOptions) -> Source:
    guarded = layout.rows if options.unwritten == "error" else None
    kind = CallPart if isinstance(variable.values, CallArray) else DensePart
    part = kind(variable.values, layout.rows, layout.columns, guarded)
    return _of_part(part, variable, layout)


def _sparse(variable: Variable, layout: Layout, options: ReadOptions) -> Source:
    part, rows = variable.values, layout.rows
    if len(rows) != 1 or (rows[0] and variable.columns is not None):
        raise OptionError(f"{part.name} is sparse, so sample_axes must be 0 or 1")
    return _of_part(part.transposed() if rows[0] else part, variable, layout)


def _lazy(variable: Variable, layout: Layout, options: ReadOptions) -> Source:
    if options.unwritten == "skip":
        raise OptionError('unwritten="skip" needs the path: a Dask array hides absent chunks')
    array, order = variable.values, layout.rows + layout.columns
    array = array if order == tuple(range(len(order))) else array.transpose(order)
    return LazySource(
        (),
        [layout.samples],
        layout.features,
        files=variable.files,
        array=array if layout.rows else array[None],
        sample_ndim=len(layout.rows) or 1,
        encoding=variable.encoding,
    )


# By the type of a variable's values. Dask is known by elimination, so that it is not imported.
SOURCES: dict[type, Callable[[Variable, Layout, ReadOptions], Source]] = {
    StoredArray: _dense,
    Part: _sparse,
    object: _lazy,
}


def _check_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind in "biuf":
        return
    is_complex = dtype.kind == "c" or dtype.names in (("real", "imag"), ("r", "i"))
    kind = "complex numbers" if is_complex else "text, dates, records or objects"
    remedy = "; if they are numbers, use .astype(float)" if dtype.kind == "O" else ""
    raise UnsupportedDataError(
        f"{name} holds {kind} (dtype {dtype}); PCA needs real numbers{remedy}"
    )


def _sample_axes(variable: Variable, labels: Labels, request: Request, name: str) -> Axes:
    if request.options.sample_axes is not None:
        return axes.given(request.options.sample_axes, labels, name)
    if request.beside is not None:
        return axes.beside(labels, request.beside)
    if (inferred := axes.inferred(labels, variable.sample_axes, request.expected)) is not None:
        return inferred
    if request.stacked and any(coordinate.is_time for coordinate in labels.scalars().coords):
        raise DataError(
            f"{name} is a field {labels.dims} at a single time. Pass sample_axes=() if each such "
            "field is one sample, or sample_axes=0 to stack their rows"
        )
    return axes.default(labels, name, request.column_allowed)


def _cut_out(variable: Variable, cut: Cut, feature_axes: list[int]) -> Variable:
    values, picks, columns = variable.values, dict(cut.picks), variable.columns
    if columns is not None and (1 in picks or cut.dropped):
        picks[1], columns = columns[picks.get(1, slice(None))], None
    if isinstance(values, StoredArray):
        values = Subset(values, picks, cut.dropped, feature_axes)
    elif isinstance(values, Part):
        values = ReindexedPart(values, picks.get(0), picks.get(1))
    else:
        values = cut.of(values, range(values.ndim))
    return replace(variable, values=values, columns=columns)


def source_of(variable: Variable, request: Request) -> Source:
    values, options = variable.values, request.options
    name = values.name if isinstance(values, StoredArray | Part) else "the Dask array"
    _check_real(values.dtype, name)
    if isinstance(values, SparsePart) and options.unwritten == "fill":
        variable = replace(variable, values=replace(values, guarded=False))
    shape = tuple(values.shape)
    shape = shape if variable.columns is None else (shape[0], len(variable.columns))
    dims = variable.dims or tuple(map(numbered, range(len(shape))))
    labels = Labels(
        shape, dims, tuple(variable.coords), tuple(variable.side_columns), variable.quantity
    )
    cut, kept = None, []
    if request.chooser:
        usual = variable.sample_axes
        sparse = isinstance(values, Part) or hasattr(getattr(values, "_meta", None), "tocsr")
        stacked = (usual or (0,)) if request.stacked else ()
        cut = request.chooser.cut(labels, name, not sparse, stacked)
        kept, labels = cut.kept(labels), cut.labels(labels)
        usual = usual and tuple(kept.index(axis) for axis in usual if axis in kept)
        variable = replace(variable, sample_axes=usual)
    rows = _sample_axes(variable, labels, request, name)
    columns = axes.of_features(labels, rows, request.expected)
    if cut and cut.picks:
        variable = _cut_out(variable, cut, [kept[axis] for axis in columns])
    samples = labels.part(rows) if rows else labels.scalars()
    features, (ids, sides, *_) = labels.part(columns), request.roles
    if unknown := [each for each in ids if not samples.coordinate(each)]:
        raise OptionError(f"ids names {unknown[0]!r}, but {name} has no such column")
    if aside := tuple(dict.fromkeys(each for each in ids + sides if samples.column(each))):
        features = replace(features, aside=aside)
    layout = Layout(rows, columns, samples, features)
    # What `sel` leaves without features may yet have others beside it.
    if not layout.features.size and not (cut and 0 not in shape):
        raise DataError(f"{name} has shape {shape}, which leaves no features")
    if options.missing_values is not None:
        encoding = Encoding.with_marks(variable.encoding, values.dtype, options.missing_values)
        variable = replace(variable, encoding=encoding)
    build = next(build for kind, build in SOURCES.items() if isinstance(values, kind))
    source = build(variable, layout, options)
    if source.sparse and variable.encoding and 0 in variable.encoding.marks:
        raise OptionError(
            f"missing_values has 0, but {name} is sparse, and the entries that it leaves "
            "out are values of 0; make it dense if they are gaps"
        )
    source = source.with_rows(range(0)) if cut and cut.empty else source
    return source.changed(files=variable.files, logged=variable.logged)
