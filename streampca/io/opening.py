"""From anything that a user calls data to a `Source`, or to a stream of them."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from ..errors import DataError, OptionError, UnsupportedDataError
from ..options import ReadOptions
from .arrays import Array
from .conventions import find_table
from .conventions.tables import Table
from .files import locate, open_tree
from .labels import Labels
from .lazy import LazySource
from .objects import is_a, table_of
from .parts import DensePart, Part
from .source import Source, stack
from .sparse_parts import SparsePart


@dataclass(frozen=True)
class Request:
    """How to read, and what is expected: a fitted model's features, or perhaps a single column."""

    options: ReadOptions
    expected: Labels | None = None
    column_allowed: bool = False


def _given_axes(given: Any, dims: Sequence[str], name: str) -> tuple[int, ...]:
    axes = []
    for axis in given if isinstance(given, list | tuple) else [given]:
        if isinstance(axis, str) and axis in dims:
            axes.append(dims.index(axis))
        elif isinstance(axis, Integral) and -len(dims) <= int(axis) < len(dims):
            axes.append(int(axis) % len(dims))
        else:
            raise OptionError(
                f"sample_axes={given!r}: {name} has only the {len(dims)} axes {tuple(dims)}"
            )
    if len(set(axes)) < len(axes):
        raise OptionError(f"sample_axes={given!r} names an axis twice")
    return tuple(axes)


def _inferred_axes(
    table: Table, shape: tuple[int, ...], expected: Labels
) -> tuple[int, ...] | None:
    """The axes that are left once a fitted model's features are accounted for."""
    if (
        table.dims
        and set(expected.dims) <= set(table.dims)
        and not expected.dims[0].startswith("dim_")
    ):
        return tuple(axis for axis, dim in enumerate(table.dims) if dim not in expected.dims)
    spare = len(shape) - len(expected.shape)
    if table.sample_axes is not None or spare < 0:
        return None
    # Unnamed axes carry their numbers, which tells where they were when the model was fitted.
    before = [int(dim[4:]) for dim in expected.dims if dim[:4] == "dim_" and dim[4:].isdigit()]
    trailing, leading = list(range(spare, len(shape))), list(range(len(expected.shape)))
    for axes in [trailing, before, leading] if len(shape) == 2 else [before, trailing, leading]:
        if (
            max(axes, default=0) < len(shape)
            and tuple(shape[axis] for axis in axes) == expected.shape
        ):
            if len(shape) == 2 and axes == [0] and before != [0]:
                return None  # a transposed batch is a mistake, not a layout
            return tuple(axis for axis in range(len(shape)) if axis not in axes)
    return None


def _sample_axes(
    table: Table, dims: tuple[str, ...], name: str, request: Request
) -> tuple[int, ...]:
    shape = tuple(table.values.shape)
    if request.options.sample_axes is not None:
        return _given_axes(request.options.sample_axes, dims, name)
    if request.expected and request.expected.shape and shape:
        inferred = _inferred_axes(table, shape, request.expected)
        if inferred is not None:
            return inferred
    if table.sample_axes is not None:
        return table.sample_axes
    if len(shape) == 2 or (len(shape) == 1 and request.column_allowed):
        return (0,)
    if len(shape) < 2:
        raise DataError(
            f"{name} has shape {shape}, but PCA needs samples × features. Reshape it to (1, -1) if it is "
            "one sample, or pass sample_axes=0 if it is one feature"
        )
    choices = [tuple(range(count)) for count in range(1, len(shape))] + [(len(shape) - 1,)]
    outcomes = "; ".join(
        f"sample_axes={axes if len(axes) > 1 else axes[0]} gives {math.prod(shape[a] for a in axes)} × "
        f"{math.prod(size for a, size in enumerate(shape) if a not in axes)}"
        for axes in choices
    )
    named = f" {dims}" if table.dims else ""
    raise DataError(f"{name} has shape {shape}{named}, so say which axes index samples: {outcomes}")


def _source(table: Table, request: Request) -> Source:
    values = table.values
    name = values.name if isinstance(values, Array | Part) else "the Dask array"
    if values.dtype.kind not in "biuf":
        kind = (
            "complex numbers"
            if values.dtype.kind == "c" or values.dtype.names in (("real", "imag"), ("r", "i"))
            else "text, records or objects"
        )
        raise UnsupportedDataError(
            f"{name} holds {kind} (dtype {values.dtype}); PCA needs real numbers"
        )
    dims = table.dims or tuple(f"dim_{axis}" for axis in range(len(values.shape)))
    rows = _sample_axes(table, dims, name, request)
    columns = tuple(axis for axis in range(len(dims)) if axis not in rows)
    if (
        table.dims
        and request.expected
        and set(request.expected.dims) == {dims[axis] for axis in columns}
    ):
        columns = tuple(map(dims.index, request.expected.dims))
    labels = Labels(tuple(values.shape), dims, tuple(table.coords), tuple(table.flags))
    samples, features = [labels.part(rows)], labels.part(columns)
    if 0 in features.shape:
        raise DataError(f"{name} has shape {labels.shape}, which leaves no features")
    if isinstance(values, SparsePart):
        if len(rows) != 1:
            raise OptionError(f"{name} is sparse, so sample_axes must be 0 or 1")
        return Source([values.transposed() if rows[0] else values], samples, features)
    if not isinstance(values, Array):
        array = (
            values.transpose(rows + columns)
            if rows + columns != tuple(range(len(dims)))
            else values
        )
        array = array if rows else array[None]
        return LazySource(
            (),
            samples,
            features,
            array=array,
            sample_ndim=len(rows) or 1,
            packing=table.packing,
            files=table.files,
        )
    guarded = rows if request.options.unwritten == "error" else None
    return Source(
        [DensePart(values, rows, columns, table.packing, guarded)],
        samples,
        features,
        epsilon=table.epsilon,
        files=table.files,
    )


def _is_rows(data: Sequence[Any]) -> bool:
    """Whether a list is numbers, or rows of numbers, and not a list of files or batches."""
    first = data[0]
    if isinstance(first, list | tuple):
        return not first or np.isscalar(first[0]) or first[0] is None
    return not isinstance(first, str) and (np.isscalar(first) or getattr(first, "ndim", None) == 1)


def _sources(data: Any, request: Request, name: str) -> list[Source] | None:
    if isinstance(data, Source):
        if request.options.dataset is not None or request.options.sample_axes is not None:
            raise OptionError(
                "the source is already open; pass dataset and sample_axes to streampca.open"
            )
        return [data]
    if isinstance(data, str | os.PathLike):
        found = []
        for location in locate(data, request.options.storage_options):
            with open_tree(location) as root:
                found.append(_source(find_table(root, request.options.dataset), request))
        return found
    if isinstance(data, list | tuple):
        if not data:
            raise DataError("the list of data is empty")
        if not _is_rows(data):
            each = (
                open_source(item, request, f"item {at}", whole=True) for at, item in enumerate(data)
            )
            return list(each)
        try:
            data = np.asarray(data)
        except ValueError as error:
            raise DataError(f"the rows of {name} differ in length: {error}") from None
    table = table_of(data, request.options.dataset, name)
    return [_source(table, request)] if table else None


def _stack(sources: list[Source]) -> Source:
    lazy = [source for source in sources if isinstance(source, LazySource)]
    if len(sources) > 1 and lazy:
        raise UnsupportedDataError(
            "a list cannot stack Dask arrays; join them with dask.array.concatenate, or pass iter(list)"
        )
    return stack(sources)


def _without_unwritten(source: Source, chosen: Source) -> Source:
    masks = [part.written_rows() for part in source.parts]
    if all(mask is None or mask.all() for mask in masks):
        return chosen
    written = [
        np.ones(p.shape[0], bool) if m is None else m
        for p, m in zip(source.parts, masks, strict=True)
    ]
    return chosen.select(np.concatenate(written)[chosen.rows_in_order()])


def open_source(
    data: Any, request: Request, name: str = "the array", whole: bool = False
) -> Source:
    """Data that can be read again. `whole` leaves `samples` and `unwritten="skip"` to the caller."""
    opened = open_data(data, request, name, whole)
    if isinstance(opened, Batches):
        raise UnsupportedDataError(
            f"{name} is an iterator, which can be read only once; give a file or an array"
        )
    return opened


def open_data(
    data: Any, request: Request, name: str = "the array", whole: bool = False
) -> "Source | Batches":
    if isinstance(data, Batches):
        return data
    sources = _sources(data, request, name)
    if sources is None:
        if (
            not isinstance(data, Iterable)
            or isinstance(data, Mapping | bytes | set)
            or is_a(data, "io", "IOBase")
        ):
            raise UnsupportedDataError(
                f"a {type(data).__name__} is not data; give a path, an array, a sparse matrix or an iterable of batches"
            )
        return Batches(data, request)
    source = chosen = _stack(sources)
    if not whole and request.options.samples is not None:
        chosen = source.select(request.options.samples)
    return (
        _without_unwritten(source, chosen)
        if not whole and request.options.unwritten == "skip"
        else chosen
    )


class Batches:
    """An iterable of batches, opened one at a time and read once."""

    def __init__(self, batches: Iterable[Any], request: Request) -> None:
        self._batches, self.request = iter(batches), request
        self._head: Source | None = None
        self._read = False

    def _open(self, batch: Any, number: int) -> Source:
        if isinstance(batch, list | tuple) and len(batch) == 1 and getattr(batch[0], "ndim", 0) > 1:
            batch = batch[0]  # as a PyTorch loader over one tensor yields it
        options = replace(self.request.options, samples=None)
        return open_source(batch, replace(self.request, options=options), f"batch {number}")

    @property
    def head(self) -> Source:
        """The first batch."""
        if self._head is None:
            for batch in self._batches:
                self._head = self._open(batch, 0)
                return self._head
            raise DataError("the iterable has no batches; an iterator can be read only once")
        return self._head

    @property
    def shape(self) -> tuple[None, int]:
        return None, self.head.shape[1]

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.head.feature_shape

    @property
    def feature_names(self) -> np.ndarray | None:
        return self.head.feature_names

    def _all(self) -> Iterator[Source]:
        if self._read:
            raise DataError(
                "these batches have been read already; an iterator can be read only once"
            )
        self._read = True
        yield self.head
        yield from (self._open(batch, number) for number, batch in enumerate(self._batches, 1))

    def __iter__(self) -> Iterator[Source]:
        """Each batch, with `samples` counted along the whole stream."""
        samples, seen = self.request.options.samples, 0
        for source in self._all():
            if samples is None or isinstance(samples, str):
                yield source if samples is None else source.select(samples)
                continue
            source = source.counted() if isinstance(source, LazySource) else source
            yield source.select(_within(samples, seen, source.shape[0]))
            seen += source.shape[0]
        if samples is not None and not isinstance(samples, str | slice):
            values = np.asarray(samples)
            if len(values) != seen if values.dtype == bool else values.max(initial=-1) >= seen:
                raise OptionError(f"samples does not fit the {seen} rows that the batches had")


def _within(samples: Any, start: int, count: int) -> Any:
    """The part of a selection that falls on `count` rows of a stream."""
    if (
        isinstance(samples, slice)
        and min(samples.start or 0, samples.stop or 0, samples.step or 0) >= 0
    ):
        rows = range(start + count)[samples]
        rows = rows[len(range(start)[samples]) :]
        return slice(rows.start - start, rows.stop - start, rows.step) if rows else slice(0, 0)
    values = np.asarray(samples)
    if values.dtype == bool:
        return values[start : start + count]
    if values.dtype.kind not in "iu" or (values < 0).any() or (np.diff(values) < 0).any():
        raise OptionError(
            "on an iterable, samples must be a mask, or count forwards from the start"
        )
    return values[values.searchsorted(start) : values.searchsorted(start + count)] - start
