"""Cutting a pass into spans and rounds. Solvers ask this for a pass, and see no file or scheduler."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..io.arrays import Tally
from ..io.source import Span
from ..sizes import MB, ceil_div
from . import graph, tasks
from .checkpoint import Checkpoint
from .machine import Machine
from .progress import Progress
from .scans import FeatureScan, RowScan
from .tasks import Budget, Cache, Fold, Result, Work

F = TypeVar("F", bound=Fold)

ROUNDS = 16  # of a checkpointed pass, unless that would make them too short or too long
LONGEST_SPAN_BYTES = 2000 * MB


@dataclass(eq=False)
class Partial:
    """A pass that has got as far as the unit `reached`."""

    fold: Any
    reached: int


def _extent(scan: RowScan | FeatureScan) -> Span:
    return (
        (0, scan.width)
        if isinstance(scan, FeatureScan) and not scan.transposed
        else scan.walked.extent
    )


def cut(scan: RowScan | FeatureScan, span: Span, count: int) -> list[Span]:
    """At most `count` near-equal spans that begin where chunks do."""
    start, stop = span
    marks = [
        start + (stop - start) * at // count for at in range(1, min(count, stop - start) and count)
    ]
    if isinstance(scan, RowScan) or scan.transposed:
        marks = [max(start, scan.walked.floor(mark)) for mark in marks]
    return list(itertools.pairwise(sorted({start, *marks, stop}))) or [span]


class Runner:
    """Makes the passes of one call, and counts what they read."""

    def __init__(
        self, machine: Machine, progress: Progress, checkpoint: Checkpoint | None = None
    ) -> None:
        self.machine, self.progress, self.checkpoint = machine, progress, checkpoint
        self.tally = Tally()
        self.count = 0.0  # passes begun, for data of unknown size
        self._cache: Cache | None = None

    def passes(self, stored_values: int) -> float:
        return self.tally.values / stored_values if stored_values else self.count

    def _run(self, work: Work, spans: Sequence[Span]) -> Result:
        scan = work.scan
        rows = scan.rows.source.shape[0] / scan.width if isinstance(scan, FeatureScan) else 1

        def advance(count: int) -> None:
            self.progress.advance(count * rows)

        if self.machine.client:
            return graph.run_on_cluster(self.machine.client, work, spans, advance)
        return graph.run_on_threads(work, spans, advance)

    def rounds(self, work: Work, start: int, count: int) -> Iterator[tuple[Result, int]]:
        """A pass from the unit `start` as `count` graphs: each result, and the unit that it reached."""
        spans = max(work.budget.lanes, ceil_div(work.budget.spans, count))
        for stretch in cut(work.scan, (start, _extent(work.scan)[1]), count):
            result = self._run(work, cut(work.scan, stretch, spans))
            self.tally.values += result.tally.values
            yield result, stretch[1]

    def fold(
        self, name: str, scan: RowScan | FeatureScan, make: Callable[[], F], budget: Budget
    ) -> F:
        """One pass. With a checkpoint, `name` is where its progress is kept."""
        if budget.cache_bytes and not self._cache:
            self._cache = Cache(budget.cache_bytes // budget.spans)
        work = Work(scan, make, budget, cache=None if self.checkpoint else self._cache)
        start, stop = _extent(scan)
        self.count += 1
        self.progress.expect(scan.sources[0].shape[0] or 0)
        done: Result | None = None
        count = 1
        if self.checkpoint:
            count = self._checkpoint_rounds(work)
            if earlier := self.checkpoint.entries.get(name):
                share = (earlier.reached - start) / max(1, stop - start)
                self.progress.advance(share * (scan.sources[0].shape[0] or 0))
                done, start, count = (
                    Result(earlier.fold, Tally()),
                    earlier.reached,
                    max(1, round(count * (1 - share))),
                )
        for result, reached in self.rounds(work, start, count) if start < stop or not done else ():
            done = tasks.merge(done, result) if done else result
            self.remember(name, Partial(done.fold, reached))
        assert done is not None
        self.tally.absent_chunks = max(self.tally.absent_chunks, done.tally.absent_chunks)
        return done.fold

    @staticmethod
    def _checkpoint_rounds(work: Work) -> int:
        """Often enough to lose little, and seldom enough that saving costs less than reading."""
        source, budget = work.scan.walked, work.budget
        size = source.stored_values * source.dtype.itemsize
        bands = (source.stored_rows or source.extent[1]) // (source.band_rows * budget.lanes)
        count = max(ROUNDS, size // (budget.lanes * LONGEST_SPAN_BYTES))
        if isinstance(work.scan, FeatureScan) and not work.scan.transposed:
            return ceil_div(work.scan.width, budget.limits.band_rows * budget.lanes)
        return max(1, min(count, bands, size // (2 * budget.state_bytes + 1) or count * (not size)))

    def sample(self, scan: RowScan, make: Callable[[], F], budget: Budget, share: float) -> F:
        """A fold over about `share` of the rows, spread over the whole source."""
        start, stop = scan.source.extent
        pieces = cut(
            scan, (start, stop), min(stop - start, round(max(4, 2 * budget.lanes) / share))
        )
        step = round(1 / share)
        spans = pieces[min(step // 2, len(pieces) - 1) :: step]
        self.count += len(spans) / len(pieces)
        result = self._run(Work(scan, make, budget), spans)
        self.tally.values += result.tally.values
        return result.fold

    def remember(self, name: str, value: Any, forget: Sequence[str] = ()) -> None:
        if self.checkpoint:
            for other in forget:
                self.checkpoint.entries.pop(other, None)
            self.checkpoint.entries[name] = value
            self.checkpoint.save()

    def recall(self, name: str) -> Any:
        return self.checkpoint.entries.get(name) if self.checkpoint else None

    def release_cache(self) -> None:
        self._cache = None
