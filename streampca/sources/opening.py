"""From anything that a user calls data to a `Source`, or to a stream of them."""

import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ..errors import DataError, OptionError, UnsupportedDataError
from ..formats.foreign import is_a
from ..formats.labels import Labels
from ..formats.registry import find_variable
from ..formats.tables.columns import NoRowsError
from ..options import DEFAULT_READING, Data, ReadOptions
from ..storage.files import locate
from ..storage.locations import Location
from .batches import Batches, Feed
from .building import Request, source_of
from .combining.side_by_side import of_one_member, side_by_side
from .combining.stacking import stack
from .combining.twins import Pattern
from .sel import Chooser
from .source import Source
from .stored import PLAIN_ROUNDING, MatrixSource


def _is_plain(data: Data, request: Request) -> bool:
    """Whether data is a NumPy matrix that is to be read as it stands."""
    if type(data) is not np.ndarray or data.ndim != 2 or data.dtype not in PLAIN_ROUNDING:
        return False
    # A model that was fitted on columns must infer the axes.
    model = request.expected
    fits = model is None or (data.shape[1:] == model.shape and model.dims != ("dim_0",))
    return fits and data.size > 0 and request.options is DEFAULT_READING and not request.beside


def _is_rows(data: Sequence[Data]) -> bool:
    """Whether a list is numbers, or rows of numbers, and not a list of files or batches."""
    first = data[0]
    if isinstance(first, list | tuple):
        return not first or np.isscalar(first[0]) or first[0] is None
    return not isinstance(first, str) and (np.isscalar(first) or getattr(first, "ndim", None) == 1)


def _from_rows(rows: Sequence[Data], name: str) -> Data:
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
    several = len(locations) > 1 and request.options.stack == "samples"
    request = request._replace(stacked=request.stacked or several)
    found: list[Source] = []
    pattern = None
    for location in locations:
        source = pattern.twin(location) if pattern else None
        if source is None:
            try:
                variable = find_variable(
                    location, request.options.dataset, location.name, request.roles
                )
            except NoRowsError:  # an empty shard, as Spark leaves them
                if not request.stacked or (not found and location is locations[-1]):
                    raise
                continue
            assert variable is not None  # a file of no known format is an error
            source = source_of(variable, request)
            pattern = Pattern.of(source, location) if len(locations) > 1 else None
        found.append(source)
        request = request._replace(first=found[0].features) if request.stacked else request
    return found


def _sources(data: Data, request: Request, name: str) -> list[Source] | None:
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
            if request.options.stack == "features" and len(data) > 1:
                # Each item is whole in itself, so a glob among them is stacked by samples.
                request = request._replace(options=replace(request.options, stack="samples"))
            elif all(isinstance(item, str | os.PathLike) for item in data):
                options = request.options.storage_options
                return _files([each for item in data for each in locate(item, options)], request)
            else:
                request = request._replace(stacked=len(data) > 1)
            return [open_source(x, request, f"item {at}", whole=True) for at, x in enumerate(data)]
        data = _from_rows(data, name)
    variable = find_variable(data, request.options.dataset, name, request.roles)
    return [source_of(variable, request)] if variable else None


def _combined(data: Data, request: Request, name: str) -> Source | None:
    """All of the data's files and variables as one source; None if it is a stream or no data."""
    options = request.options
    if isinstance(options.dataset, tuple):
        names = options.dataset
        if len(set(names)) < len(names):
            raise OptionError(f"dataset={list(names)} names an array twice")
        request = request._replace(expected=of_one_member(request.expected))
        each = (request._replace(options=replace(options, dataset=one)) for one in names)
        variables = [found for one in each if (found := _combined(data, one, name))]
        return side_by_side(variables, names) if variables else None
    if beside := options.stack == "features":
        request = request._replace(expected=of_one_member(request.expected))
    if (sources := _sources(data, request, name)) is None:
        return None
    combine = side_by_side if beside else partial(stack, join=options.join)
    if not request.chooser:
        return combine(sources)
    # Files that hold nothing that was chosen are still inputs, which no output may replace.
    unused = tuple(path for each in sources if each.shape[beside] == 0 for path in each.paths())
    source = combine([each for each in sources if each.shape[beside] != 0] or sources[:1])
    return source.changed(files=source.files + unused)


def _with_chooser(request: Request) -> Request:
    options = request.options
    lenient = isinstance(options.dataset, tuple) or options.stack == "features"
    return request._replace(chooser=Chooser(options.sel, lenient))


def _without_unwritten(source: Source, chosen: Source) -> Source:
    masks = [part.written_rows() for part in source.parts]
    if all(mask is None or mask.all() for mask in masks):
        return chosen
    parts = zip(source.parts, masks, strict=True)
    written = [np.ones(part.shape[0], bool) if mask is None else mask for part, mask in parts]
    return chosen.select(np.concatenate(written)[chosen.rows_in_order()])


def open_source(
    data: Data, request: Request, name: str = "the array", whole: bool = False
) -> Source:
    """Data that can be read again. With `whole`, the caller applies `samples` and `unwritten`."""
    opened = open_data(data, request, name, whole)
    if isinstance(opened, Batches):
        raise UnsupportedDataError(
            f"{name} is an iterator, which can be read only once; give a file or an array"
        )
    return opened


def open_data(
    data: Data, request: Request, name: str = "the array", whole: bool = False
) -> Source | Batches:
    if _is_plain(data, request):
        return MatrixSource(data, name)
    if isinstance(data, Batches):
        if request.options.join in ("inner", "outer") and request.expected is None:
            raise OptionError(
                f"join={request.options.join!r} must see the features of all the parts first; "
                "give a list or a glob, not an iterator"
            )
        request = _with_chooser(request) if request.options.sel else request
        batches = data.reopened(partial(_open_batch, request), request.options)
        return replace(batches, chooser=request.chooser)
    if outermost := request.options.sel and not request.chooser:
        request = _with_chooser(request)
    source = _combined(data, request, name)
    if source is None:
        if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes | set | io.IOBase):
            raise UnsupportedDataError(
                f"a {type(data).__name__} is not data; give a path, an array, a sparse matrix "
                "or an iterable of batches"
            )
        if request.options.stack == "features":
            raise OptionError('stack="features" needs a list or a glob, not an iterator')
        return open_data(Batches(Feed(data), partial(_open_batch, request)), request)
    if outermost and request.chooser:
        request.chooser.finish()
        if source.shape[0] == 0:
            raise OptionError(f"sel leaves none of the samples of {source.name}")
    if request.chooser and not whole and not source.shape[1]:
        raise OptionError(f"sel leaves none of the features of {source.name}")
    if request.options.join == "override" and request.expected:
        source = source.changed(features=replace(source.features, quantity={}))
    if whole:
        return source
    samples = request.options.samples
    chosen = source if samples is None else source.select(samples)
    return _without_unwritten(source, chosen) if request.options.unwritten == "skip" else chosen


def _open_batch(
    request: Request, batch: Data, number: int, options: ReadOptions, first: Labels | None
) -> Source:
    if isinstance(batch, list | tuple) and batch and getattr(batch[0], "ndim", 0) > 1:
        if len(batch) > 1:
            raise DataError(
                f"batch {number} is a {type(batch).__name__} of {len(batch)} arrays, such as "
                "data and labels; pass the data alone, as in (x for x, _ in loader)"
            )
        batch = batch[0]  # as a PyTorch loader over one tensor yields it
    request = request._replace(options=options, expected=request.expected or first)
    if options.sel and not request.chooser:  # the stream was opened with it earlier
        request = _with_chooser(request)
    return open_source(batch, request, f"batch {number}")
