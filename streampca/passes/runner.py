"""Cutting a pass into spans and rounds, so that solvers see no file or scheduler."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ..errors import ReadError
from ..sizes import MB, ceil_div
from ..sources.scans import FeatureScan, RowScan
from ..sources.source import Source, Span
from ..storage.arrays import ReadCounts
from ..storage.checksums import History
from . import graph, tasks
from .checkpoint import Checkpoint
from .machine import Machine
from .progress import Progress
from .tasks import Budget, Cache, Fold, Result, Work

Scan = RowScan | FeatureScan

ROUNDS = 16  # of a checkpointed pass, unless that would make them too short or too long
LONGEST_SPAN_BYTES = 2000 * MB
MOST_SPANS = 2**14  # of files in one graph, for the scheduler's sake, unless there are more threads

# By source and not by runner, so that `fit_transform`'s last pass is compared with the fit's.
_histories: WeakKeyDictionary[Source, History] = WeakKeyDictionary()


@dataclass(eq=False)
class Partial:
    """A pass that has got as far as the unit `reached`."""

    fold: Any
    reached: int
    absent_chunks: int


def compare_passes(source: Source) -> None:
    """From now on, a pass over this source fails if it reads other bytes than an earlier one."""
    _histories.setdefault(source, History())


def _gathers(scan: Scan) -> bool:
    """Whether the units are chosen features, and not those of the source that is walked."""
    return isinstance(scan, FeatureScan) and not scan.transposed


def _extent(scan: Scan) -> Span:
    if isinstance(scan, FeatureScan) and _gathers(scan):
        return 0, scan.width
    return scan.walked.extent


def cut(scan: Scan, span: Span, count: int) -> list[Span]:
    """At most `count` near-equal spans that begin where chunks do."""
    start, stop = span
    if (count := min(count, stop - start)) <= 1:
        return [span]
    marks = [start + (stop - start) * at // count for at in range(1, count)]
    if not _gathers(scan):
        marks = [max(start, scan.walked.floor(mark)) for mark in marks]
    return list(itertools.pairwise(sorted({start, *marks, stop})))


def _checkpoint_rounds(work: Work) -> int:
    """Often enough to lose little, and seldom enough that saving costs less than reading."""
    source, budget = work.scan.walked, work.budget
    start, stop = _extent(work.scan)
    if _gathers(work.scan):
        return ceil_div(stop, budget.limits.band_rows * budget.lanes)
    size = source.stored_values * source.dtype.itemsize  # zero if it is unknown
    bands = (stop - start) // (source.band_rows if source.parts else 1)
    wanted = max(ROUNDS, size // (budget.lanes * LONGEST_SPAN_BYTES))
    affordable = size // (2 * budget.state_bytes + 1) if size else wanted
    return max(1, min(wanted, affordable, bands // budget.lanes))


@dataclass(eq=False)
class Runner:
    """Makes a call's passes and counts what they read. A `single_pass` needs no checksum."""

    machine: Machine
    progress: Progress
    checkpoint: Checkpoint | None = None
    single_pass: bool = False

    def __post_init__(self) -> None:
        self.tally = ReadCounts()
        self.count = 0.0  # passes begun, for data of unknown size
        self._cache: Cache | None = None

    def passes(self, stored_values: int) -> float:
        return self.tally.values / stored_values if stored_values else self.count

    def _run(self, work: Work, spans: Sequence[Span]) -> Result:
        scan, source = work.scan, work.scan.sources[0]
        if not self.single_pass:
            compare_passes(source)
        history = None if source.in_memory else _histories.get(source)
        work.compared = bool(history)
        rows = scan.rows.source.shape[0] / scan.width if isinstance(scan, FeatureScan) else 1

        def advance(count: int) -> None:
            self.progress.advance(count * rows)

        if self.machine.client:
            result = graph.run_on_cluster(self.machine.client, work, spans, advance)
        else:
            result = graph.run_on_threads(work, spans, advance)
        if history and result.tally.checksums and not history.agrees(result.tally.checksums):
            _histories.pop(source, None)
            raise ReadError(f"{source.name} changed between two reads of it; run the call again")
        return result

    def rounds(self, work: Work, start: int, count: int) -> Iterator[tuple[Result, int]]:
        """A pass from the unit `start` as `count` graphs: each result, and the unit reached."""
        spans = ceil_div(work.budget.spans, count)
        if spans > MOST_SPANS and work.scan.walked.parts:
            spans = min(spans, max(MOST_SPANS, self.machine.total_threads))
        for stretch in cut(work.scan, (start, _extent(work.scan)[1]), count):
            result = self._run(work, cut(work.scan, stretch, max(spans, work.budget.lanes)))
            self.tally.values += result.tally.values
            yield result, stretch[1]

    def _cache_for(self, scan: Scan, budget: Budget) -> Cache | None:
        if self.checkpoint or not budget.cache_bytes or not isinstance(scan, RowScan):
            return None
        if not self._cache or self._cache.scan is not scan:
            self._cache = Cache(scan, budget.cache_bytes // budget.spans)
        return self._cache

    def fold[F: Fold](self, name: str, scan: Scan, make: Callable[[], F], budget: Budget) -> F:
        """One pass. With a checkpoint, `name` is where its progress is kept."""
        work = Work(scan, make, budget, cache=self._cache_for(scan, budget))
        (start, stop), rows = _extent(scan), scan.sources[0].shape[0] or 0
        count = _checkpoint_rounds(work) if self.checkpoint else 1
        self.count += 1
        self.progress.expect(rows)
        # Under another budget the same pass may count other units.
        name += " gathered" * _gathers(scan)
        done: Result | None = None
        if earlier := self.recall(name):
            share = (earlier.reached - start) / max(1, stop - start)
            self.progress.advance(share * rows)
            self.count -= share
            done = Result(earlier.fold, ReadCounts(absent_chunks=earlier.absent_chunks))
            start, count = earlier.reached, max(1, round(count * (1 - share)))
        if not done or start < stop:
            for result, reached in self.rounds(work, start, count):
                done = tasks.merge(done, result) if done else result
                self.remember(name, Partial(done.fold, reached, done.tally.absent_chunks))
        assert done is not None
        self.tally.absent_chunks = max(self.tally.absent_chunks, done.tally.absent_chunks)
        return done.fold

    def sample[F: Fold](
        self, scan: RowScan, make: Callable[[], F], budget: Budget, share: float
    ) -> F:
        """A fold over about `share` of the rows, spread over the whole source."""
        pieces = cut(scan, scan.source.extent, round(max(4, 2 * budget.lanes) / share))
        step = round(1 / share)
        spans = pieces[min(step // 2, len(pieces) - 1) :: step]
        self.count += len(spans) / len(pieces)
        result = self._run(Work(scan, make, budget), spans)
        self.tally.values += result.tally.values
        return result.fold

    def remember(self, name: str, value: object, forget: Sequence[str] = ()) -> None:
        if self.checkpoint:
            self.checkpoint.write(name, value, forget)

    def recall(self, name: str) -> Any:
        return self.checkpoint.read(name) if self.checkpoint else None

    def release_cache(self) -> None:
        self._cache = None
