"""Passes that give one row of results for each sample: to memory, to a file, or as a Dask array."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from ..errors import MemoryLimitError, OptionError
from ..formats.foreign import files_behind
from ..formats.labels import Labels
from ..kernels.blocks import Block
from ..kernels.dense import row_slices
from ..kernels.workspace import Workspace
from ..model.projections import Projection
from ..model.results import Model
from ..options import Data, PassKeywords, PathLike, RunOptions, split_call
from ..passes import by_variant
from ..passes.budgets import OVERHEAD, Demand, choose_budget, too_little_memory
from ..passes.machine import Machine, blas_threads, total_memory
from ..passes.progress import Progress
from ..passes.runner import Runner
from ..passes.tasks import Budget, Work, fold_span
from ..sizes import ceil_div, format_size
from ..solvers.job import BLAS_PRODUCT, SWEEP
from ..sources.batches import Batches
from ..sources.building import Request
from ..sources.lazy import LazySource, counted
from ..sources.opening import open_data, open_source
from ..sources.scans import RowScan
from ..sources.selections import as_array
from ..sources.source import Source, Span
from ..storage.atomic import check_target, local_path, replacing, writing
from ..storage.parts import Rows
from ..storage.remote import is_url
from . import descriptions, labelled
from .layout import Description, Layout
from .sinks import CHUNK_BYTES, BufferSink, MemorySink, Sink, Spool, Target, Writer
from .writers import writer_for

BlockFunction = Callable[[Block, Workspace], np.ndarray]


@dataclass
class RowFunction:
    """`function` gives `width` numbers for each row of a block, as `scan_for` its source has them.

    A `flat` result has no second axis. `name` is the dataset's in an HDF5 output.
    """

    function: BlockFunction
    width: int
    scan_for: Callable[[Source], RowScan]  # called once for each batch, in order
    name: str
    basis_size: int
    flat: bool = False
    input_name: str = "the array"
    model: Model | None = None
    finish: Callable[[], None] = lambda: None  # checks the side columns after the last batch
    description: Description | None = None

    def described(self) -> Description:
        return self.description or descriptions.plain(self.name, self.shape(0)[1:])

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.flat else (rows, self.width)


@dataclass(eq=False)
class Emitter:
    function: BlockFunction | None
    sink: Sink

    def __post_init__(self) -> None:
        self.sink = self.sink.fork()

    def update(self, block: Block, space: Workspace) -> None:
        assert self.function
        self.sink.write(block.position, self.function(block, space))

    def finish(self, space: Workspace) -> None:
        self.function = None  # it need not travel back

    def merge(self, other: Self) -> None:
        self.sink.merge(other.sink)


def _float_for(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def _budget(rows: RowFunction, scan: RowScan, machine: Machine) -> Budget:
    source = scan.source
    width = source.shape[1]
    values = source.stored_values or 10**6 * width
    products = 2 * values * rows.basis_size / width * (4 if source.sparse else 1)
    demand = Demand(
        seconds=products * BLAS_PRODUCT + 2 * SWEEP * values,
        state=2 * CHUNK_BYTES,
        scratch=CHUNK_BYTES,
        per_value=16,
        per_row=28 * rows.width + 64,
        shared=24 * rows.basis_size,
        rows=64,
    )
    return choose_budget(scan, demand, machine, f"computing {rows.name} from {width:,} features")


def _fill(
    sink: Sink, rows: RowFunction, source: Source, run: RunOptions, progress: Progress
) -> None:
    scan = rows.scan_for(source)
    machine = Machine.of(run, source.portable)
    runner, linear = Runner(machine, progress, single_pass=True), rows.function
    if not source.shape[0]:
        return
    if type(linear) is Projection and linear.level is None and not source.in_memory:
        scores = by_variant.scores(runner, scan, linear.shift + linear.remainder, linear.basis)
        if scores is not None:
            sink.write(0, scores)
            return
    budget = _budget(rows, scan, machine)
    if not machine.client or sink.parallel:
        done = runner.fold(rows.name, scan, partial(Emitter, rows.function, sink), budget)
        sink.merge(done.sink)
        return
    # One writer: the workers send their rows here, as many at a time as memory allows.
    dtype = _float_for(source.dtype)
    room = max(CHUNK_BYTES, min(machine.memory - OVERHEAD, machine.worker_memory) // 6)
    least = 2 * min(source.band_rows, source.shape[0]) * rows.width * dtype.itemsize
    if least > (ceiling := min(machine.memory, machine.worker_memory)):
        what = f"sending the {rows.name} of one row of chunks from a worker"
        raise too_little_memory(what, least, ceiling, ", or write to .zarr, as workers can")
    rounds = ceil_div(source.shape[0] * rows.width * dtype.itemsize, room)
    work = Work(scan, partial(Emitter, rows.function, BufferSink(dtype)), budget)
    for result, _ in runner.rounds(work, source.extent[0], rounds):
        for position, values in result.fold.sink.held:
            sink.write(position, values)


def _in_memory(
    rows: RowFunction, source: Source, run: RunOptions, progress: Progress
) -> np.ndarray:
    shape, dtype = (source.shape[0], rows.width), _float_for(source.dtype)
    if (needed := math.prod(shape) * dtype.itemsize) > total_memory():
        raise MemoryLimitError(
            f"the {rows.name} of {shape[0]:,} samples would take {format_size(needed)}, and the "
            f"machine has {format_size(total_memory())}; stream them to a file with out="
        )
    out = np.empty(shape, dtype)
    _fill(MemorySink(out, source.order), rows, source, run, progress)
    return out.reshape(rows.shape(len(out)))


def _lazy_chunk(work: Work, empty: np.ndarray, span: Span, chunk: Data) -> np.ndarray:
    with blas_threads(1):  # Dask runs a chunk on each core
        parcels = fold_span(work, span, chunk).fold.sink.held
    return np.concatenate([empty, *(values for _, values in parcels)])


def _lazily(rows: RowFunction, source: LazySource) -> Data:
    scan, dtype = rows.scan_for(source), _float_for(source.dtype)
    budget = replace(_budget(rows, scan, Machine(2**62, 1)), threads=1)
    work = Work(scan, partial(Emitter, rows.function, BufferSink(dtype)), budget)
    each_chunk = partial(_lazy_chunk, work, np.empty((0, rows.width), dtype))
    assert isinstance(scan.source, LazySource)
    result = scan.source.map(each_chunk, rows.width, dtype)
    return result[:, 0] if rows.flat else result


@dataclass(frozen=True)
class Output:
    """A file to stream results to, checked before any work is done."""

    path: Path
    writer: Writer
    overwrite: bool

    @classmethod
    def of(
        cls, out: PathLike | None, overwrite: bool, data: Source | Batches, labeled: bool = False
    ) -> Output | None:
        if out is None:
            return None
        path = local_path(out, "out")
        if labeled and Path(out).suffix.lower() != ".nc":
            raise OptionError(
                f"labeled=True asks for an xarray DataArray, which out={Path(out).name!r} cannot "
                "hold; write a .nc file, which has the labels"
            )
        output = cls(path, writer_for(out), overwrite)
        output.check(data.head if isinstance(data, Batches) else data)
        return output

    def check(self, source: Source | None = None) -> None:
        for path in (self.path, *map(self.path.with_suffix, self.writer.beside)):
            check_target(path, self.overwrite, source.paths() if source else ())

    @contextmanager
    def sink(
        self,
        function: RowFunction,
        dtype: np.dtype,
        features: Labels,
        samples: Sequence[Labels],
        rows: Rows,
    ) -> Iterator[Sink]:
        with replacing(self.path) as draft:
            name, shape = function.name, function.shape(len(rows))
            target = Target(
                draft, self.path, name, shape, dtype, samples, rows, features, function.model,
                function.described(),
            )  # fmt: skip
            with self.writer.open(target) as sink:
                yield sink
                self.check()  # a file may have appeared in the meantime


def _stored_rows(source: Source) -> Rows:
    """The stored row behind each row of an output, without an array where they simply count."""
    if source.order is not None:
        return source.rows_in_order()
    return range(source.stored_rows) if source.chosen is None else source.chosen


def _shifted(rows: Rows, by: int) -> Rows:
    return (
        range(rows.start + by, rows.stop + by, rows.step) if isinstance(rows, range) else rows + by
    )


def _joined(pieces: Sequence[Rows], total: int) -> Rows:
    if all(isinstance(piece, range) for piece in pieces) and sum(map(len, pieces)) == total:
        return range(total)
    return pieces[0] if len(pieces) == 1 else np.concatenate(list(map(as_array, pieces)))


@dataclass
class _Samples:
    """The labels of the samples that have gone by."""

    streamed: bool
    parts: list[Labels] = field(default_factory=list)
    pieces: list[Rows] = field(default_factory=list)
    total: int = 0

    def add(self, source: Source) -> Source:
        # The caller may reuse a batch's buffers.
        self.parts += [each.detached() if self.streamed else each for each in source.sample_labels]
        self.pieces.append(_shifted(_stored_rows(source), self.total))
        self.total += source.stored_rows
        return source

    @property
    def rows(self) -> Rows:
        return _joined(self.pieces, self.total)


def _weight_paths(weights: Data) -> Iterable[str]:
    """`fit_transform`'s weights are an input too."""
    if isinstance(weights, str | os.PathLike) and not is_url(os.fspath(weights)):
        weights = open_source(weights, Request(column_allowed=True))
    return weights.paths() if isinstance(weights, Source) else files_behind(weights)


def _spool(
    rows: RowFunction,
    data: Source | Batches,
    output: Output,
    run: RunOptions,
    progress: Progress,
) -> None:
    """Results wait in a nameless file if their number is unknown or they must be put in order."""
    count, dtype, row_bytes = 0, np.dtype(np.float32), 8 * rows.width
    seen = _Samples(isinstance(data, Batches))
    with writing(output.path), tempfile.TemporaryFile(dir=output.path.parent) as file:
        for source in map(counted, data if isinstance(data, Batches) else [data]):
            output.check(source)
            _fill(Spool(file, count, source.order), rows, source, run, progress)
            count += seen.add(source).shape[0]
            dtype = np.promote_types(dtype, _float_for(source.dtype))
        rows.finish()
        file.seek(0)
        with output.sink(rows, dtype, source.features, seen.parts, seen.rows) as sink:
            for piece in row_slices(count, max(1, CHUNK_BYTES // row_bytes)):
                raw = file.read(row_bytes * (piece.stop - piece.start))
                sink.write(piece.start, np.frombuffer(raw).reshape(-1, rows.width))


def _of_batches(rows: RowFunction, batches: Iterable[Source], run: RunOptions) -> np.ndarray:
    with Progress(run.progress, None) as progress:
        pieces = [_in_memory(rows, counted(batch), run, progress) for batch in batches]
    rows.finish()
    return np.concatenate(pieces)


def laid_out(rows: RowFunction, data: Source | Batches, run: RunOptions) -> tuple[Data, Layout]:
    """The results on the axes of their samples and columns."""
    seen = _Samples(isinstance(data, Batches))
    if isinstance(data, Source):
        values = map_rows(rows, seen.add(counted(data)), run, None)
    else:
        values = _of_batches(rows, map(seen.add, map(counted, data)), run)
    layout = Layout(rows.described(), seen.parts, seen.rows)
    return layout.arranged(values), layout


def map_rows(
    rows: RowFunction,
    data: Source | Batches,
    run: RunOptions,
    output: Output | None,
    labeled: bool = False,
) -> Data:
    """The results, or the path that they were written to."""
    if labeled and not output:
        return labelled.data_array(*laid_out(rows, data, run))
    if output:
        check_target(output.path, output.overwrite, _weight_paths(run.sample_weight))
    elif isinstance(data, LazySource):
        return _lazily(rows, data)
    elif isinstance(data, Batches):
        return _of_batches(rows, data, run)
    data = counted(data) if isinstance(data, Source) else data
    with Progress(run.progress, data.shape[0]) as progress:
        if output is None:
            assert isinstance(data, Source)
            return _in_memory(rows, data, run, progress)
        if isinstance(data, Batches) or data.order is not None or output.writer.in_order:
            _spool(rows, data, output, run, progress)
        else:
            labels = data.features, data.sample_labels, _stored_rows(data)
            with output.sink(rows, _float_for(data.dtype), *labels) as sink:
                _fill(sink, rows, data, run, progress)
    return output.path


def apply(
    rows: RowFunction,
    data: Data,
    expected: Labels,
    out: PathLike | None,
    overwrite: bool,
    options: Mapping[str, object],
    column_allowed: bool = False,
) -> Data:
    """`map_rows` with a user's arguments, for data that has the `expected` features."""
    reading, run = split_call(options, PassKeywords)
    opened = open_data(data, Request(reading, expected, column_allowed), rows.input_name)
    return map_rows(rows, opened, run, Output.of(out, overwrite, opened))
