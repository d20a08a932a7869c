"""What a solver is given, and the passes that all of them share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..kernels.blocks import DENSE_PIECE
from ..kernels.effects import DENSE_GROUPS, Effects
from ..kernels.eigen import uses_full_decomposition
from ..options import ModelOptions
from ..passes.budgets import Demand, choose_budget
from ..passes.machine import Machine
from ..passes.runner import Runner
from ..passes.tasks import Budget
from ..sources.features import Features
from ..sources.scans import RowScan
from ..summaries.accumulator import Accumulator
from ..summaries.least_squares import GappyLeastSquares, LeastSquares
from ..summaries.moments import Variances, unset
from ..summaries.statistics import Statistics
from .scaling import Scaling
from .spectrum import Spectrum

# The cost model, in seconds of one core. Only the ratios matter, and they are fixed: a choice that
# depended on a timing would not repeat.
FLOAT32_PRODUCT = 1 / 190e9  # for each unit of n·d², or each flop of a general product
FLOAT64_PRODUCT = 1 / 100e9
BLAS_PRODUCT = 1 / 45e9
SWEEP = 1e-9  # for each value that NumPy walks over

GUESSED_COMPONENTS = 100  # for a share of the variance
VECTOR_BYTES = 8 * 24  # for each feature, in the moments, scaling and model


def eigen_seconds(size: int, count: int, cores: int) -> float:
    if uses_full_decomposition(size, count):
        return 2.2e-10 * size**3
    iterating = (3e-8 + 1.2e-9 * count) * size**2 if count <= size // 12 else np.inf
    return min(cores * 6e-11 * size**3, iterating)


def eigen_bytes(size: int, count: int) -> int:
    """Beyond the matrix itself, which is overwritten."""
    return int(8 * size**2 * (5.3 if uses_full_decomposition(size, count) else 1.1))


@dataclass(eq=False)
class Problem:
    """A fit before any pass. `count` is the number of components to plan for."""

    scan: RowScan
    features: Features
    options: ModelOptions
    machine: Machine
    float32_allowed: bool = True
    streamed: bool = False  # whether the data is one batch of a stream, which is read once

    def __post_init__(self) -> None:
        self.source, options, factor = self.scan.source, self.options, self.features.factor
        rows, targets = self.source.shape[0], self.scan.sides.get("y")
        self.rows = 10**6 if rows is None else max(1, rows)  # a guess, if the length is unknown
        self.width = self.features.width + (targets.shape[1] if targets else 0)
        most = self.width if self.streamed else min(self.rows, self.width)
        self.count = min(most, GUESSED_COMPONENTS if options.share else options.count(most))
        # What a pass multiplies by. `Scaling` refuses a NaN unless its feature turns out unused.
        self.factor = None if factor is None else np.nan_to_num(factor)

    @property
    def values(self) -> float:
        """How many stored values the chosen samples and features have."""
        source = self.source
        if source.sparse and source.parts:
            chosen = self.width / self.features.total * self.rows / max(1, source.stored_rows)
            return source.stored_values * chosen
        return self.rows * self.width

    @property
    def sweep_seconds(self) -> float:
        """Of centring everything with NumPy, which is slow on short rows and on float16."""
        sweeps = 5 if self.source.dtype == np.float16 else 2
        return SWEEP * (sweeps * self.values + 4 * self.rows)

    @property
    def groups(self) -> int:
        return 1 if self.scan.levels is None else len(self.scan.levels)

    @property
    def effects_bytes(self) -> int:
        """Of a fit's coefficients."""
        design = self.scan.design
        return 8 * self.width * (self.groups + len(design.covariates) + 2) if design else 0

    @property
    def model_bytes(self) -> int:
        total = self.features.total
        return 8 * self.count * (2 * self.width + total) + VECTOR_BYTES * total

    def budget(self, demand: Demand, solver: str) -> Budget:
        what = f"the {solver} solver, for {self.count} components of {self.width:,} features,"
        return self.within_memory(demand, what)

    def within_memory(self, demand: Demand, what: str) -> Budget:
        """The budget for a demand, to which that of groups and covariates is first added."""
        if design := self.scan.design:
            groups, terms = self.groups, 1 + len(design.covariates)
            fills = self.options.missing == "mean" and not self.streamed
            held = 8 * self.width * groups * terms * (terms + 1) if fills else self.effects_bytes
            demand.state, demand.solve = demand.state + held, demand.solve + 5 * held
            demand.scratch += 6 * held + 40 * DENSE_PIECE * self.source.sparse
            demand.shared += 3 * held + 16 * terms * (self.source.stored_rows or 0)
            demand.per_value, demand.tiled = demand.per_value + 8 + 16 * fills, False
            demand.per_row += 32 * (terms + min(groups, DENSE_GROUPS))
            what += f" with {groups:,} groups and {terms - 1} covariates,"
        return choose_budget(self.scan, demand, self.machine, what)

    def survey_budget(self, per_value: int = 8) -> Budget:
        width, seconds = self.width, 3 * SWEEP * self.values
        demand = Demand(seconds, 64 * width, VECTOR_BYTES * width, per_value, rows=1)
        return self.within_memory(demand, f"a pass over {width:,} features")


class Estimate(NamedTuple):
    """What a solver would take. `sizes` are its own, such as a block and a basis."""

    solver: str
    budget: Budget
    passes: float
    seconds: float
    memory: int
    sizes: tuple[int, ...] = ()
    steps: float = 1  # passes, each counted once however often it decodes a chunk


class Solution(NamedTuple):
    """`state` is what `partial_fit` and `merge` can continue from."""

    spectrum: Spectrum
    scaling: Scaling
    state: Accumulator | None = None
    converged: bool = True


def new_accumulator(
    make: Callable[[], Variances], missing: str, fit: LeastSquares | None, poisson: bool
) -> Accumulator:
    return Accumulator(make(), missing, fit=fit and fit.copy(), totals=unset() if poisson else None)


class RivalIsFaster(Exception):
    """An iterating solver has found that the rest of its steps would outlast the job's `rival`."""


@dataclass(eq=False)
class Job:
    """`rival` is another solver that could take over, within the memory that was planned."""

    problem: Problem
    estimate: Estimate
    runner: Runner
    rival: Estimate | None = None
    unclipped: Scaling | None = None
    seen: Scaling | None = None  # from the pass before
    _stage: str = ""

    def __post_init__(self) -> None:
        self.scan, self.options = self.problem.scan, self.problem.options

    @property
    def step_seconds(self) -> float:
        return self.estimate.seconds / self.estimate.steps

    def folding(self, make: Callable[[], Variances]) -> Callable[[], Accumulator]:
        """Effects are fitted in the pass itself, unless its steps subtract known ones."""
        scan = self.scan
        fit = LeastSquares(scan.levels) if scan.design and not scan.steps.effects else None
        return partial(new_accumulator, make, self.options.missing, fit, scan.steps.poisson)

    def accumulate(
        self, name: str, make: Callable[[], Variances], budget: Budget | None = None
    ) -> Accumulator:
        budget = budget or self.estimate.budget
        return self.runner.fold(self.named(name), self.scan, self.folding(make), budget)

    def named(self, name: str) -> str:
        """A checkpoint entry's name, which tells passes over filled data from the others."""
        return self._stage + name

    def scaling(self, data: Accumulator, effects: Effects | None = None) -> Scaling:
        """The scaling from a whole pass, which must agree with that of the pass before."""
        factor, effects = self.problem.features.factor, effects or self.scan.steps.effects
        scaling = Scaling.of(data, self.options, factor, self.unclipped, effects)
        scaling.check_finite()
        if self.seen:
            self.seen.check_same_data(scaling, self.problem.source.name)
        self.seen = scaling
        return scaling

    def survey(self, name: str = "survey") -> Scaling:
        """A pass for the moments alone."""
        return self.scaling(self.accumulate(name, Variances, self.problem.survey_budget()))

    def start_clipping(self) -> None:
        self.unclipped, self.seen = self.survey("unclipped"), None
        bounds, effects = self.unclipped.bounds, self.unclipped.effects
        self.scan = replace(
            self.scan, steps=replace(self.scan.steps, bounds=bounds, effects=effects)
        )

    def start_filling(self) -> None:
        """Find each feature's mean over the values that it has, and from now on fill gaps."""
        scan, budget = self.problem.scan, self.problem.survey_budget(48)
        if scan.design:  # the residuals' mean is zero
            make = partial(replace, GappyLeastSquares.of(scan.levels, scan.all_of("covariates")))
            effects = self.runner.fold("means", scan, make, budget).effects()
            fill = np.where(np.isnan(effects.offsets).all(axis=0), np.nan, 0)
        else:
            moments = self.runner.fold("means", scan, Statistics, budget).variances.moments
            effects, fill = None, np.where(np.greater(moments.weight, 0), moments.mean, np.nan)
        self.scan = replace(scan, steps=replace(scan.steps, effects=effects, fill=fill))
        self.unclipped, self.seen, self._stage = None, None, "filled "


class Solver(Protocol):
    """A way from passes to eigenpairs. One that `truncates` is chosen unasked only for a stream."""

    truncates: bool

    def estimate(self, problem: Problem) -> Estimate:
        """Raises `MemoryLimitError` or `OptionError` if it cannot do the job."""

    def solve(self, job: Job) -> Solution: ...


@runtime_checkable
class StreamSolver(Solver, Protocol):
    """A solver that needs one pass, and whose summary takes more rows at any time."""

    def new_summary(self, problem: Problem) -> Variances: ...

    def spectrum(self, summary: Any, scaling: Scaling, options: ModelOptions) -> Spectrum: ...
