"""The passes that choose variable features: one for "seurat", and two for "seurat_v3"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from ..errors import DataError, OptionError
from ..kernels.blocks import Block
from ..kernels.workspace import Array, Workspace
from ..options import MEDIAN_TOTAL, Data, ReadOptions, RunOptions, Step
from ..passes.budgets import Demand, choose_budget
from ..passes.machine import Machine
from ..passes.medians import TOTAL_BYTES, Totals, median_total, row_totals, with_medians
from ..passes.progress import Progress
from ..passes.runner import Runner
from ..passes.tasks import Fold
from ..solvers.job import SWEEP, VECTOR_BYTES
from ..solvers.planning import check_width
from ..sources.designs import group_codes
from ..sources.lazy import counted
from ..sources.scans import RowScan
from ..sources.side_columns import values_beside
from ..sources.source import Source
from ..sources.steps import Steps
from ..summaries.expression import NEEDS_LOGS, Expression
from . import dispersions


@dataclass(eq=False)
class Shares:
    """Rows as shares of their totals, and those totals, whose median can then scale the sums."""

    expression: Expression
    totals: Totals

    @classmethod
    def of(cls, make: Callable[[], Expression], room: int) -> Self:
        return cls(make(), Totals(room))

    def update(self, block: Block, space: Workspace) -> None:
        totals = row_totals(block, space)
        self.expression.update(block, space, 1 / np.where(totals > 0, totals, 1))
        self.totals.add(totals)

    def finish(self, space: Workspace) -> None:
        self.expression.finish(space)
        self.totals.finish()

    def merge(self, other: Self) -> None:
        self.expression.merge(other.expression)
        self.totals.merge(other.totals)


@dataclass(eq=False)
class _Survey:
    """`places` names each group for messages, and `groups` has that of each stored row."""

    source: Source
    runner: Runner
    places: list[str]
    groups: Array | None

    def scan(self, steps: tuple[Step, ...]) -> RowScan:
        scan = RowScan(self.source, Steps(steps, logged=self.source.logged))
        scan.steps.preprocess = with_medians(scan, self.runner)
        return scan

    def fold[F: Fold](self, scan: RowScan, make: Callable[[], F], scratch: int = 0) -> F:
        width, machine = self.source.shape[1], self.runner.machine
        state = 16 * len(self.places) * width
        seconds = 6 * SWEEP * self.source.stored_values
        shared = 2 * state + getattr(self.groups, "nbytes", 0)
        solve = 8 * state + 5 * VECTOR_BYTES * width
        demand = Demand(seconds, state, scratch + 32 * width, 32, 96, shared, solve, rows=1)
        what = f"a pass over {width:,} features in {len(self.places):,} group(s)"
        return self.runner.fold("sums", scan, make, choose_budget(scan, demand, machine, what))

    def seurat(self, steps: tuple[Step, ...], n: int) -> Array:
        # The method undoes the logarithm, so it is taken only for its check on data marked logged.
        unlogged = steps[-1:] == ("log1p",) and not self.source.logged
        unit = 1 if "log1p" in steps else self.source.logged or 1
        make = partial(Expression, "logs", len(self.places), self.groups, log_unit=unit)
        if unlogged:
            steps, make = steps[:-1], partial(Expression, "amounts", len(self.places), self.groups)
        if unlogged and steps and isinstance(last := steps[-1], Mapping):
            scan, total = self.scan(steps[:-1]), last["normalize_total"]
            room = Totals.under(self.runner.machine, self.source.shape[0]).room
            shares = self.fold(scan, partial(Shares.of, make, room), TOTAL_BYTES * room)
            if last == MEDIAN_TOTAL:
                total = median_total(scan, self.runner, shares.totals)
            found = shares.expression
            found.sums *= [total, total**2]
        else:
            found = self.fold(self.scan(steps), make)
        if not (unlogged or found.fractions) and found.sums.any():
            raise DataError(f"{self.source.name} holds only whole numbers, and {NEEDS_LOGS}")
        batches = [found.moments(group) for group in range(len(self.places))]
        if not any(variance.any() for _, variance in batches):
            raise DataError(f"no feature of {self.source.name} varies, so none can be chosen")
        if self.groups is None:
            return dispersions.most_dispersed(*batches[0], n)
        return dispersions.most_often_dispersed(batches, n)

    def seurat_v3(self, steps: tuple[Step, ...], n: int) -> Array:
        dispersions.load_loess()  # before any pass
        scan, make = self.scan(steps), partial(Expression, "counts", len(self.places), self.groups)
        found = self.fold(scan, make)
        cells, (mean, expected) = found.cells[:, None], np.empty((2, *found.sums.shape[:2]))
        for group, place in enumerate(self.places):
            mean[group], variance = found.moments(group)
            expected[group] = dispersions.expected_variance(mean[group], variance, place)
        # Standardised counts are cut off at √n, and their variance is taken about the old mean.
        clipped = self.fold(scan, partial(make, mean + np.sqrt(cells * expected))).sums
        squares = clipped[..., 1] - 2 * mean * clipped[..., 0] + cells * mean**2
        return dispersions.best_ranked(squares / ((cells - 1) * expected), n)


# Each flavour's method and passes.
FLAVORS = {"seurat": (_Survey.seurat, 1), "seurat_v3": (_Survey.seurat_v3, 2)}


def _grouped(source: Source, groups: Data, reading: ReadOptions) -> tuple[list[str], Array | None]:
    """What to call each group of the samples in use, and the group of each stored row."""
    places, codes, sizes = [source.name], None, np.array([source.shape[0]])
    if groups is not None:
        rows = source.rows_in_order()
        used, levels = group_codes(values_beside(groups, source, reading, "groups")[rows])
        if (used < 0).any():
            raise DataError(
                f"groups has no value for {source.name}, row {rows[used.argmin()]}; "
                "leave it out with `samples`"
            )
        places = [f"the group {level!r} of {source.name}" for level in levels.tolist()] or places
        codes, sizes = np.zeros(source.stored_rows, np.int32), np.bincount(used, minlength=1)
        codes[rows] = used
    if sizes.min() < 2:
        raise DataError(
            f"{places[sizes.argmin()]} has {sizes.min()} sample(s), and a variance needs 2"
            + "; leave it out with `samples`, or join it to another group" * (len(places) > 1)
        )
    return places, codes


def choose_variable(
    source: Source,
    n: int,
    flavor: str,
    groups: Data,
    steps: tuple[Step, ...],
    reading: ReadOptions,
    run: RunOptions,
) -> Array:
    if not isinstance(flavor, str) or flavor not in FLAVORS:
        raise OptionError(f"flavor={flavor!r} is not valid; give one of {tuple(FLAVORS)}")
    width = source.shape[1]
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 1 <= n <= width:
        raise OptionError(
            f"n={n!r} is not valid; give a count from 1 to the {width:,} features of {source.name}"
        )
    machine, source = Machine.of(run, source.portable), counted(source)
    check_width(width, machine)
    method, passes = FLAVORS[flavor]
    places, codes = _grouped(source, groups, reading)
    with Progress(run.progress, passes * source.shape[0]) as progress:
        runner = Runner(machine, progress, single_pass=passes == 1 and MEDIAN_TOTAL not in steps)
        return method(_Survey(source, runner, places, codes), steps, int(n))
