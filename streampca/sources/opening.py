"""From anything that a user calls data to a `Source`, or to a stream of them."""

import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError, OptionError, UnsupportedDataError
from ..formats.encoding import Encoding
from ..formats.foreign import is_a
from ..formats.labels import Labels, numbered
from ..formats.objects import table_of
from ..formats.registry import find_table
from ..formats.variable import Variable
from ..options import ReadOptions
from ..storage.arrays import StoredArray
from ..storage.files import enclosing_store, locate, open_tree
from ..storage.locations import Location
from ..storage.parts import DensePart, Part
from ..storage.sparse import SparsePart
from . import axes
from .batches import Batches
from .decoded import DecodedPart
from .lazy import LazySource
from .source import Source
from .stacking import stack
from .twins import Pattern

# The dtypes that need no decoding, and the relative spacing of their values.
PLAIN_ROUNDING = {np.dtype(code): float(np.finfo(code).eps) for code in "efd"}
PLAIN_ROUNDING |= dict.fromkeys(map(np.dtype, np.typecodes["AllInteger"]), 0.0)


@dataclass(frozen=True)
class Request:
    """How to read, and what is expected: a fitted model's features, or a single column."""

    options: ReadOptions
    expected: Labels | None = None
    column_allowed: bool = False
    stacked: bool = False
    beside: Labels | None = None  # the samples that this is a side column of


def is_plain(data: Any, expected: Labels | None = None) -> bool:
    """Whether data is a matrix that opening, most of a small call's cost, would leave as it is."""
    if type(data) is not np.ndarray or data.ndim != 2 or data.dtype not in PLAIN_ROUNDING:
        return False
    # A model that was fitted on columns must infer the axes.
    fits = expected is None or (data.shape[1:] == expected.shape and expected.dims != ("dim_0",))
    return fits and data.size > 0


def _check_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind in "biuf":
        return
    is_complex = dtype.kind == "c" or dtype.names in (("real", "imag"), ("r", "i"))
    kind = "complex numbers" if is_complex else "text, dates, records or objects"
    remedy = "; if they are numbers, use .astype(float)" if dtype.kind == "O" else ""
    raise UnsupportedDataError(
        f"{name} holds {kind} (dtype {dtype}); PCA needs real numbers{remedy}"
    )


def _sample_axes(table: Variable, labels: Labels, request: Request, name: str) -> axes.Axes:
    if request.options.sample_axes is not None:
        return axes.given(request.options.sample_axes, labels, name)
    if request.beside is not None:
        return axes.beside(labels, request.beside)
    if (inferred := axes.inferred(labels, table.sample_axes, request.expected)) is not None:
        return inferred
    if request.stacked and any(coordinate.is_time for coordinate in labels.scalars().coords):
        raise DataError(
            f"{name} is a field {labels.dims} at a single time. Pass sample_axes=() if each such "
            "field is one sample, or sample_axes=0 to stack their rows"
        )
    return axes.default(labels, name, request.column_allowed)


def _source(table: Variable, request: Request) -> Source:
    values = table.values
    name = values.name if isinstance(values, StoredArray | Part) else "the Dask array"
    _check_real(values.dtype, name)
    shape = tuple(values.shape)
    shape = shape if table.columns is None else (shape[0], len(table.columns))
    dims = table.dims or tuple(map(numbered, range(len(shape))))
    labels = Labels(shape, dims, tuple(table.coords), tuple(table.flags), table.quantity)
    rows = _sample_axes(table, labels, request, name)
    columns = axes.of_features(labels, rows, request.expected)
    samples = [labels.part(rows) if rows else labels.scalars()]
    features = labels.part(columns)
    if 0 in features.shape:
        raise DataError(f"{name} has shape {shape}, which leaves no features")
    options, encoding = request.options, table.encoding
    if options.missing_values is not None:
        encoding = Encoding.with_marks(encoding, values.dtype, options.missing_values)
    described: dict[str, Any] = {
        "epsilon": table.epsilon,
        "files": table.files,
        "logged": table.logged,
    }
    part: Part
    if isinstance(values, SparsePart):
        if len(rows) != 1 or (rows[0] and table.columns is not None):
            raise OptionError(f"{name} is sparse, so sample_axes must be 0 or 1")
        part = replace(values, guarded=options.unwritten != "fill")
        part = part.transposed() if rows[0] else part
    elif isinstance(values, StoredArray):
        part = DensePart(values, rows, columns, rows if options.unwritten == "error" else None)
    else:
        if options.unwritten == "skip":
            raise OptionError('unwritten="skip" needs the path: a Dask array hides absent chunks')
        if rows + columns != tuple(range(len(dims))):
            values = values.transpose(rows + columns)
        lazy = {"array": values if rows else values[None], "sample_ndim": len(rows) or 1}
        return _checked(LazySource((), samples, features, encoding=encoding, **lazy, **described))
    if encoding or table.columns is not None:
        part = DecodedPart(part, encoding, table.columns)
    return _checked(Source([part], samples, features, **described))


def _checked(source: Source) -> Source:
    if source.sparse and any(0 in encoding.marks for encoding in source.encodings):
        raise OptionError(
            f"missing_values has 0, but {source.name} is sparse, and the entries that it leaves "
            "out are values of 0; make it dense if they are gaps"
        )
    return source


def _is_rows(data: Sequence[Any]) -> bool:
    """Whether a list is numbers, or rows of numbers, and not a list of files or batches."""
    first = data[0]
    if isinstance(first, list | tuple):
        return not first or np.isscalar(first[0]) or first[0] is None
    return not isinstance(first, str) and (np.isscalar(first) or getattr(first, "ndim", None) == 1)


def _from_rows(rows: Sequence[Any], name: str) -> Any:
    if is_a(rows[0], "pandas", "Series"):  # whose entries go by name
        return sys.modules["pandas"].DataFrame(list(rows))
    masked = any(is_a(row, "numpy.ma", "MaskedArray") for row in rows)
    try:
        values = np.ma.array(rows) if masked else np.asarray(rows)
    except ValueError as error:
        raise DataError(f"the rows of {name} differ in length: {error}") from None
    if values.dtype == object:
        with suppress(TypeError, ValueError):  # what is left is refused with its dtype
            return values.astype(float)  # None is a missing value
    return values


def _files(locations: Sequence[Location], request: Request) -> list[Source]:
    request = replace(request, stacked=request.stacked or len(locations) > 1)
    found, pattern = [], None
    for location in locations:
        source = pattern.twin(location) if pattern else None
        if source is None:
            store, dataset = enclosing_store(location, request.options.dataset)
            with open_tree(store) as root:
                source = _source(find_table(root, dataset), request)
            pattern = Pattern.of(source, location) if len(locations) > 1 else None
        found.append(source)
    return found


def _sources(data: Any, request: Request, name: str) -> list[Source] | None:
    if isinstance(data, Source):
        if given := request.options.of_opening():
            raise OptionError(f"the source is already open; pass {given[0]} to streampca.open")
        return [data]
    if isinstance(data, str | os.PathLike):
        return _files(locate(data, request.options.storage_options), request)
    if isinstance(data, list | tuple):
        if not data:
            raise DataError("the list of data is empty")
        if not _is_rows(data):
            request = replace(request, stacked=len(data) > 1)
            if all(isinstance(item, str | os.PathLike) for item in data):
                options = request.options.storage_options
                return _files([each for item in data for each in locate(item, options)], request)
            return [
                open_source(item, request, f"item {at}", whole=True) for at, item in enumerate(data)
            ]
        data = _from_rows(data, name)
    table = table_of(data, request.options.dataset, name)
    return [_source(table, request)] if table else None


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
    """Data that can be read again. With `whole`, the caller applies `samples` and `unwritten`."""
    opened = open_data(data, request, name, whole)
    if isinstance(opened, Batches):
        raise UnsupportedDataError(
            f"{name} is an iterator, which can be read only once; give a file or an array"
        )
    return opened


def open_data(
    data: Any, request: Request, name: str = "the array", whole: bool = False
) -> Source | Batches:
    if isinstance(data, Batches):
        return data.reopened(partial(_open_batch, request), request.options)
    sources = _sources(data, request, name)
    if sources is None:
        if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes | set | io.IOBase):
            raise UnsupportedDataError(
                f"a {type(data).__name__} is not data; give a path, an array, a sparse matrix "
                "or an iterable of batches"
            )
        return Batches.of(data, partial(_open_batch, request), request.options)
    source = stack(sources, request.options.join == "override")
    if request.options.join == "override" and request.expected:
        source = replace(source, features=replace(source.features, quantity={}))
    if whole:
        return source
    samples = request.options.samples
    chosen = source if samples is None else source.select(samples)
    return _without_unwritten(source, chosen) if request.options.unwritten == "skip" else chosen


def _open_batch(
    request: Request, batch: Any, number: int, options: ReadOptions, first: Labels | None
) -> Source:
    if isinstance(batch, list | tuple) and batch and getattr(batch[0], "ndim", 0) > 1:
        if len(batch) > 1:
            raise DataError(
                f"batch {number} is a {type(batch).__name__} of {len(batch)} arrays, such as "
                "data and labels; pass the data alone, as in (x for x, _ in loader)"
            )
        batch = batch[0]  # as a PyTorch loader over one tensor yields it
    return open_source(
        batch,
        replace(request, options=options, expected=request.expected or first),
        f"batch {number}",
    )
