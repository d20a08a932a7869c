"""The number that `{"normalize_total": "median"}` stands for, exactly and in bounded memory.

Totals of counts repeat, so one pass lists them all. Where too many are distinct, the list is kept
to fewer bits, and another pass lists only those near the median.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from ..errors import DataError, OptionError
from ..kernels import blocks
from ..kernels.blocks import Block
from ..kernels.dense import weights_or_ones
from ..kernels.workspace import Array, Workspace
from ..options import MEDIAN_TOTAL, Step
from ..sources.scans import RowScan
from ..sources.steps import Steps
from ..summaries.moments import unset
from .budgets import Demand, choose_budget
from .machine import Machine
from .runner import Runner
from .tasks import Budget

TOTAL_BYTES = 160  # for each distinct total, with those that wait and the copies that sorting makes
TIE = 1e-12  # of the weight, within which two halves are equal


def row_totals(block: Block, space: Workspace) -> Array:
    data = blocks.in_float64(block.data, "totalled", space)
    return blocks.row_totals(data, False, space)


@dataclass(eq=False)
class Totals:
    """The weight of each positive row total, in at most `room` bins.

    A total's key is its bits, which rise as it does. Those outside `span` count as its ends, and a
    bin is a key less its `dropped` lowest bits.
    """

    room: int
    span: tuple[int, int] = (0, 2**63 - 1)
    dropped: int = 0
    keys: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    weights: Array = field(default_factory=unset)
    waiting: list[tuple[Array, Array]] = field(default_factory=list)  # more keys and weights
    waiting_size: int = 0

    @classmethod
    def under(cls, machine: Machine, rows: int | None) -> Self:
        """With room for every row, or else in a twentieth of the memory."""
        ceiling = machine.worker_memory if machine.client else machine.memory
        tasks = machine.worker_threads if machine.client else machine.cores
        return cls(max(256, min(rows or 2**16, ceiling // (20 * TOTAL_BYTES * tasks))))

    def add(self, totals: Array, weights: Array | None = None) -> None:
        weights = weights_or_ones(weights, len(totals))
        counted = (totals > 0) & (weights > 0)
        self.waiting.append((totals[counted].view(np.int64).clip(*self.span), weights[counted]))
        self.waiting_size += len(totals) + 16  # for the arrays themselves
        if self.waiting_size > self.room:
            self.finish()

    def update(self, block: Block, space: Workspace) -> None:
        self.add(row_totals(block, space), block.weights)

    def finish(self, space: Workspace | None = None) -> None:
        pieces = zip((self.keys, self.weights), *self.waiting, strict=True)
        keys, weights = map(np.concatenate, pieces)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        while len(starts := np.flatnonzero(np.diff(keys >> self.dropped, prepend=-1))) > self.room:
            self.dropped += 1
        self.keys = keys[starts] >> self.dropped << self.dropped
        self.weights = np.add.reduceat(weights[order], starts)
        self.waiting, self.waiting_size = [], 0

    def merge(self, other: Self) -> None:
        self.waiting.append((other.keys, other.weights))
        self.dropped = max(self.dropped, other.dropped)
        self.finish()

    def middle(self) -> Array:
        """The keys of the two bins in the middle, which are usually the same."""
        reached = self.weights.cumsum()
        return self.keys[reached.searchsorted(reached[-1] * np.array([0.5 - TIE, 0.5 + TIE]))]


def median_budget(scan: RowScan, machine: Machine) -> Budget:
    source = scan.source
    state = TOTAL_BYTES * Totals.under(machine, source.shape[0]).room
    demand = Demand(3e-9 * source.stored_values, state // 10, state, per_row=64, rows=1)
    return choose_budget(scan, demand, machine, "a pass for the median total")


def median_total(scan: RowScan, runner: Runner, totals: Totals | None = None) -> float:
    """The median of the scan's positive row totals. Another pass may have listed `totals`."""
    empty = Totals.under(runner.machine, scan.source.shape[0])
    while totals is None or totals.dropped:
        span = empty.span
        if totals:
            low, high = totals.middle().tolist()
            span = low - 1, min(high + (1 << totals.dropped), span[1])
        make, budget = partial(Totals, empty.room, span), median_budget(scan, runner.machine)
        name = f"totals after {len(scan.steps.preprocess)} steps, in {span}"
        totals = runner.fold(name, scan, make, budget)
    if not len(totals.keys):
        raise DataError(
            f"no sample of {scan.source.name} has a positive total, so normalize_total has no "
            'median to scale to. It needs counts, as with dataset="layers/counts"'
        )
    return float(totals.middle().view(np.float64).mean())


def _before_step(scan: RowScan, earlier: tuple[Step, ...]) -> RowScan:
    """The scan of whole rows that have been through only the `earlier` steps."""
    weights = {name: side for name, side in scan.sides.items() if name == "sample_weight"}
    steps = Steps(earlier, order=scan.steps.order, logged=scan.steps.logged)
    return RowScan(scan.source, steps, weights, scan.drops_samples)


def with_medians(scan: RowScan, runner: Runner) -> tuple[Step, ...]:
    """The scan's `preprocess` with a number for each "median"."""
    steps = list(scan.steps.preprocess)
    for at, step in enumerate(steps):
        if step == MEDIAN_TOTAL:
            total = median_total(_before_step(scan, tuple(steps[:at])), runner)
            steps[at] = {"normalize_total": total}
    return tuple(steps)


def refuse_median(steps: tuple[Step, ...]) -> None:
    """For a stream."""
    if MEDIAN_TOTAL in steps:
        raise OptionError(
            'normalize_total="median" needs all of the samples before the first can be used, and '
            'batches are read once. Give a number, as in {"normalize_total": 1e4}, or use a file '
            "or an array"
        )
