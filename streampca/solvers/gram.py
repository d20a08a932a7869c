"""The exact solver for few samples and very many features: the n × n Gram matrix, then loadings.

The Gram matrix is the second moment of the transposed data, so it is summed by the covariance's
own summary, audit included, over blocks of features.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ..errors import GapError, MemoryLimitError, OptionError
from ..execution.budgets import Demand, choose_budget, decodings, too_little_memory
from ..execution.scans import FeatureScan, RowScan
from ..io.lazy import LazySource
from ..io.parts import Limits
from ..kernels import blocks, dense
from ..kernels.blocks import Block
from ..kernels.eigen import singular_rows
from ..kernels.workspace import Workspace, quiet
from ..model import Spectrum
from ..options import ModelOptions
from ..scaling import Scaling
from ..sizes import ceil_div
from ..summaries.accumulator import Accumulator
from ..summaries.audit import Trial
from ..summaries.covariance import Covariance
from ..summaries.moments import Moments, Variances
from . import covariance
from . import job as costs
from .job import Estimate, Job, Problem, Solution, eigen_seconds

Array = np.ndarray


@dataclass(eq=False)
class Standardiser:
    """Turns a block of features into columns of the scaled space.

    A block holds all of its features' samples, so it settles their moments by itself. Only gaps,
    and the bounds for clipping, need a `known` scaling from an earlier pass.
    """

    options: ModelOptions
    factor: Array | None
    kept: Array | None = None  # the samples in use, of those that are read
    weights: Array | None = None
    known: Scaling | None = None

    def __call__(self, block: Block, space: Workspace) -> tuple[Array, Array]:
        """Scaled values (features × samples); rows of shift, remainder, squares and presence."""
        at = slice(block.position, block.position + len(block))
        data = block.data if self.kept is None else block.data[:, self.kept]
        if self.known and self.known.bounds is not None:
            data = np.clip(data, *self.known.bounds[:, at, None])
        present = self.known.used[at] if self.known else np.ones(len(data), bool)
        if not blocks.all_finite(data):
            gaps = replace(block, data=data).gaps()
            present = present if self.known else ~gaps.all(axis=1)
            if gaps[present].any():
                raise GapError("the gaps need a survey")
        if not present.all():
            data = np.where(present[:, None], data, 0)
        shift = data[:, 0 if self.weights is None else np.argmax(self.weights > 0)].astype(
            np.float64
        )
        values, groups = dense.centre(data.T, self.weights, shift, space)
        squares, remainder = dense.squares(values), groups.means[0]
        if not self.options.center:
            values += np.outer(
                np.ones(len(values)) if self.weights is None else np.sqrt(self.weights),
                shift + remainder,
            )
        multiplier = None if self.factor is None else self.factor[at]
        if self.known:
            multiplier = self.known.multiplier[at]
        elif self.options.scale:
            with quiet():
                spread = np.sqrt(squares / max(groups.weights[0] - self.options.ddof, 1e-300))
            multiplier = (1 if multiplier is None else multiplier) / np.where(spread > 0, spread, 1)
        if multiplier is not None:
            values *= multiplier
        return values.T, np.array([shift, remainder, squares, present])


@dataclass(eq=False)
class Columns:
    """Each feature's moments, and either the Gram matrix or the products with `left` vectors."""

    gram: Accumulator | None = None
    pieces: tuple[Array, ...] = ()
    loadings: tuple[Array, ...] = ()

    def __post_init__(self) -> None:
        self.standardise: Any = None
        self.left: Array | None = None

    def update(self, block: Block, space: Workspace) -> None:
        values, moments = self.standardise(block, space)
        self.pieces += (moments,)
        if self.gram:
            # The product has buffers of its own, since `values` lies in those of `space`.
            self.gram.update(replace(block, data=values, columns=None), space.inner)
        else:
            self.loadings += (values @ self.left,)

    def finish(self, space: Workspace) -> None:
        self.standardise = self.left = None
        if self.gram:
            self.gram.finish(space.inner)

    def merge(self, other: Self) -> None:
        self.pieces, self.loadings = self.pieces + other.pieces, self.loadings + other.loadings
        if self.gram and other.gram:
            self.gram.merge(other.gram)


def _columns(standardise: Standardiser, trial: Trial | None, left: Array | None) -> Columns:
    fold = Columns(Accumulator(Covariance(trial=trial)) if left is None else None)
    fold.standardise, fold.left = standardise, left
    return fold


@dataclass(eq=False)
class Presence:
    """For each sample, how many features it has."""

    pieces: tuple[Array, ...] = field(default_factory=tuple)

    def update(self, block: Block, space: Workspace) -> None:
        for piece in block.dense_pieces():
            self.pieces += ((~piece.gaps()).sum(axis=1),)

    def finish(self, space: Workspace) -> None:
        pass

    def merge(self, other: Self) -> None:
        self.pieces += other.pieces


def _transposed(problem: Problem) -> Any:
    source, chosen = problem.source, problem.features.chosen
    if (
        len(source.parts) > 1
        or problem.scan.steps.needs_whole_rows
        or problem.options.missing == "mean"
    ):
        return None
    return source.transposed() if chosen is None else source.transposed().select(chosen)


def estimate(problem: Problem) -> Estimate:
    rows, width, count, source, machine = (
        problem.rows,
        problem.width,
        problem.count,
        problem.source,
        problem.machine,
    )
    if source.shape[0] is None:
        raise OptionError(
            'solver="gram" needs the number of rows; call the Dask array\'s compute_chunk_sizes()'
        )
    results = 8 * width * (count + 8)
    work = rows**2 * width
    demand = Demand(
        work * costs.BLAS_PRODUCT + 4 * costs.SWEEP * rows * width,
        8 * rows**2,
        covariance.scratch_bytes(rows),
        20,
        shared=results,
        solve=max(covariance.solve_bytes(rows, count, 0), 4 * results + problem.model_bytes // 2),
    )
    what = f"the gram solver, for {rows:,} samples of {width:,} features,"
    routes = []
    if transposed := _transposed(problem):
        try:
            budget = choose_budget(RowScan(transposed), demand, machine, what)
            routes.append((decodings(RowScan(transposed), budget), budget, (0, 0)))
        except MemoryLimitError:
            pass
    if not routes or routes[0][0] > 1:
        try:
            routes.append(_gathering(problem, demand, what))
        except MemoryLimitError:
            if not routes:
                raise
    times, budget, sizes = min(routes, key=lambda route: route[0])
    seconds = (
        2 * times * source.seconds_per_pass
        + work * costs.FLOAT32_PRODUCT
        + eigen_seconds(rows, count, machine.cores)
    )
    seconds += width * (
        rows * (7 * costs.SWEEP + 2 * count * costs.BLAS_PRODUCT)
        + 12 * count**2 * costs.BLAS_PRODUCT
    )
    return Estimate("gram", budget, 2 * times, seconds, demand.peak(budget), sizes)


def _gathering(problem: Problem, demand: Demand, what: str) -> tuple[float, Any, tuple[int, int]]:
    """Bands of features as large as memory allows, each gathered by a read of all the rows."""
    rows, width, source, machine = problem.rows, problem.width, problem.source, problem.machine
    block = min(width, max(dense.SLAB_ROWS, 2**19 // rows))
    whole = source.stored_values * source.dtype.itemsize if isinstance(source, LazySource) else 0
    demand = replace(
        demand,
        scratch=demand.scratch + 20 * block * rows + whole,
        per_value=0,
        rows=1,
        single_lane=True,
    )
    budget = choose_budget(problem.scan, demand, machine, what)
    lanes = machine.total_threads if machine.client and not whole else 1
    ceiling, sharers = (
        (machine.worker_memory, machine.worker_threads) if machine.client else (machine.memory, 1)
    )
    changed = (
        problem.scan.steps.preprocess or problem.options.clip or problem.options.missing == "mean"
    )
    each = rows * (8 if changed else source.dtype.itemsize)
    band = min(width, (ceiling - budget.memory) // sharers // each)
    if band < min(width, max(block, width // 64)):
        raise too_little_memory(
            what, budget.memory + sharers * each * max(block, width // 64), ceiling
        )
    bands = ceil_div(width, band)
    band, lanes = ceil_div(width, bands), min(lanes, bands)
    gathering = replace(
        budget,
        lanes=lanes,
        spans=lanes,
        limits=Limits(block, band),
        memory=budget.memory + sharers * each * band,
    )
    return bands * decodings(problem.scan, budget), gathering, budget.limits


def solve(job: Job) -> Solution:
    try:
        return _solve(job, gaps=job.scan.steps.fill is not None)
    except GapError:
        return _solve(job, gaps=True)


def _solve(job: Job, gaps: bool) -> Solution:
    problem, options = job.problem, job.options
    known = job.survey() if gaps else job.unclipped
    weights, kept = job.scan.all_weights(), None
    if known and (known.empty_rows or known.dropped_rows):
        counts = np.concatenate(
            job.runner.fold(
                job.named("presence"), job.scan, Presence, problem.survey_budget()
            ).pieces
        )
        kept = np.flatnonzero(
            counts >= (known.used.sum() if options.missing == "drop_samples" else 1)
        )
        weights = None if weights is None else weights[kept]
    rows = problem.rows if kept is None else len(kept)
    standardise = Standardiser(options, problem.features.factor, kept, weights, known)
    by_rows = RowScan(problem.source, replace(job.scan.steps, bounds=None))
    limits = Limits(*job.estimate.sizes)
    scan = FeatureScan(
        by_rows, problem.width, None if limits.block_rows else _transposed(problem), limits
    )

    def run(name: str, trial: Trial | None, left: Array | None) -> tuple[Columns, Scaling]:
        make = partial(_columns, standardise, trial, left)
        fold = job.runner.fold(job.named(f"{name} {gaps}"), scan, make, job.estimate.budget)
        shift, remainder, squares, present = np.hstack(fold.pieces)
        moments = Moments(shift, remainder, float(rows if weights is None else weights.sum()))
        data = Accumulator(
            Variances(moments, squares),
            options.missing,
            present > 0,
            np.zeros(len(shift), bool),
            rows,
        )
        scaling = job.scaling(data)
        counts = ("empty_rows", "dropped_rows", "absent_features")
        return fold, replace(
            scaling, **{name: getattr(known, name) for name in counts}
        ) if known else scaling

    left, precision = job.runner.recall(job.named("left")), job.runner.recall("precision")
    if left is None:
        left, precision = _left_vectors(job, rows, run)
        job.runner.remember("precision", precision)
        job.runner.remember(job.named("left"), left)
    fold, scaling = run("loadings", None, left)
    loadings = np.concatenate(fold.loadings)
    fold.loadings = ()
    singular, vectors = singular_rows(loadings.T)
    return Solution(Spectrum(singular**2, vectors, "gram", precision), scaling)


def _left_vectors(job: Job, rows: int, run: Any) -> tuple[Array, str]:
    """The leading eigenvectors of the Gram matrix, as columns."""
    problem, options = job.problem, job.options
    count = min(rows, options.count(min(rows, problem.width)))
    plain = ModelOptions(options.share or count, center=False, ddof=0)
    single = problem.float32_allowed and job.estimate.budget.large
    found = covariance.audited(
        lambda name, trial: run(name, trial, None)[0].gram,
        lambda data: Scaling.of(data, plain, None),
        Trial(count, options.share, problem.width, False, None) if single else None,
        plain,
    ).spectrum
    vectors = found.vectors if len(found.vectors) else np.eye(1, rows)
    return np.ascontiguousarray(vectors.T), found.precision
