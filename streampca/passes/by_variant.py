"""Scores and statistics of packed calls, from one pass along their storage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ..errors import MemoryLimitError
from ..kernels import calls, dense
from ..kernels.blocks import Block
from ..kernels.workspace import Array, Workspace, aligned
from ..sources.scans import FeatureScan, RowScan
from ..sources.steps import Steps
from ..storage.parts import Limits
from ..summaries.moments import Moments, Variances
from ..summaries.statistics import Statistics
from .budgets import Demand, choose_budget
from .layouts import has_packed_calls, without_values
from .runner import Runner
from .tasks import Fold

SECONDS_PER_CALL = 1e-9


def _fold[F: Fold](
    runner: Runner, scan: RowScan, columns: Array | None, make: Callable[[], F], demand: Demand
) -> F | None:
    """None if the pass does not fit in memory, in which case one by rows may."""
    turned = scan.source.transposed()
    turned = turned if columns is None else turned.select(columns)
    demand = replace(demand, per_value=1, rows=calls.PACKED_ROWS, packed=True)
    demand.scratch += calls.PACKED_SCRATCH
    try:
        budget = choose_budget(RowScan(turned), demand, runner.machine, "")
    except MemoryLimitError:
        return None
    by_variant = FeatureScan(RowScan(scan.source), turned.shape[0], turned, Limits(0, 0))
    return runner.fold("by variant", by_variant, make, budget)


def _applies(scan: RowScan, *handled: str) -> bool:
    """Whether the calls are packed, and the scan has no step but those that are `handled`."""
    others = replace(scan.steps, **{name: getattr(Steps, name) for name in handled})
    return not (scan.sides or others) and has_packed_calls(scan.source)


@dataclass(eq=False)
class _Counts:
    pieces: tuple[Array, ...] = ()

    def update(self, block: Block, space: Workspace) -> None:
        counts, shift, remainder, centred = block.data.moments()
        values = np.where(counts > 0, block.data.values, np.nan)
        sums = (counts * each for each in (1, centred**2, values != 0))
        extremes = (ufunc.reduce(values, axis=1) for ufunc in (np.fmin, np.fmax))
        self.pieces += (np.array([shift, remainder, *(s.sum(axis=1) for s in sums), *extremes]),)

    def finish(self, space: Workspace) -> None:
        pass

    def merge(self, other: Self) -> None:
        self.pieces += other.pieces


def statistics(runner: Runner, scan: RowScan) -> Statistics | None:
    """None where a pass by rows is needed."""
    rows, width = scan.source.shape
    if not (_applies(scan) and rows):
        return None
    demand = Demand(SECONDS_PER_CALL * rows * width / 4, per_row=400, shared=200 * width)
    if not (fold := _fold(runner, scan, None, _Counts, demand)):
        return None
    shift, remainder, called, squares, nonzero, low, high = np.hstack(fold.pieces)
    variances = Variances(Moments(shift, remainder, called, np.ones(width)), squares)
    return Statistics(variances, low, high, nonzero.astype(int), rows - called.astype(int), rows)


@dataclass(eq=False)
class _Scores:
    """Each variant read adds (sign × call - centre) × its row of `basis`, or `gap` × that row."""

    terms: tuple[Array, Array, Array, Array] | None
    scores: Array | None = None
    unseen: Array | None = None

    def update(self, block: Block, space: Workspace) -> None:
        assert self.terms
        at = slice(block.position, block.position + len(block))
        sign, centre, gap, basis = (each[at] for each in self.terms)
        values = sign[:, None] * block.data.values - centre[:, None]
        values = np.where(np.isnan(values), gap[:, None], values)
        if self.scores is None:
            self.scores = aligned((block.data.width, basis.shape[1]))
        scaled, basis = replace(block.data, values=values), dense.padded(basis, np.float64)
        calls.add_transposed_times(self.scores, scaled, basis, space)
        self.unseen = without_values(block, self.unseen)

    def finish(self, space: Workspace) -> None:
        self.terms = None

    def merge(self, other: Self) -> None:
        if self.scores is None or self.unseen is None:
            self.scores, self.unseen = other.scores, other.unseen
        elif other.unseen is not None:
            self.scores += other.scores
            self.unseen = np.intersect1d(self.unseen, other.unseen)


def scores(runner: Runner, scan: RowScan, centre: Array, basis: Array) -> Array | None:
    """(rows - centre) @ basis, and NaN for a row without a call. None where a pass by rows is
    needed, as it is to deal with gaps that are not filled."""
    steps, (rows, width) = scan.steps, scan.source.shape
    if not _applies(scan, "columns", "fill", "flipped", "stand_ins"):
        return None
    columns = np.arange(width) if steps.columns is None else steps.columns
    present = np.flatnonzero(columns >= 0)
    present = present[columns[present].argsort()]
    if (np.diff(read := columns[present]) == 0).any():
        return None
    stand_ins = np.zeros(len(centre))
    if steps.stand_ins:
        stand_ins[steps.stand_ins[0]] = steps.stand_ins[1]
    level = np.where(columns < 0, stand_ins - centre, 0) @ basis
    flipped = np.isin(read, () if steps.flipped is None else steps.flipped)
    gap = np.full(len(centre), np.nan) if steps.fill is None else steps.fill - centre
    terms = 1 - 2 * flipped, centre[present] - 2 * flipped, gap[present], basis[present]
    one, seconds = 8 * rows * basis.shape[1], SECONDS_PER_CALL * rows * len(read)
    demand = Demand(seconds, one, per_row=16 * basis.shape[1] + 400, shared=3 * basis.nbytes)
    demand.solve = 2 * one + demand.shared
    fold = _fold(runner, scan, read, partial(_Scores, terms), demand)
    if not fold or fold.scores is None or fold.unseen is None:
        return None
    fold.scores[fold.unseen] = 0
    if not dense.all_finite(fold.scores):
        return None
    fold.scores[fold.unseen] = np.nan
    fold.scores += level
    return fold.scores
