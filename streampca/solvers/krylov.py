"""Block Krylov, one pass a step, until the residuals meet the promise.

It works on the scatter, by blocks of rows, or on the samples' side: on the Gram matrix, which has
the same eigenvalues, by blocks of features.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..kernels import dense
from ..kernels.eigen import Ritz, Subspace, orthonormal
from ..kernels.workspace import quiet
from ..passes.budgets import CACHE_COST, too_little_memory
from ..storage.parts import Limits
from ..summaries.accumulator import Accumulator
from ..summaries.audit import in_float32_range
from ..summaries.product import Product
from ..summaries.rounding import TOLERANCE
from .feature_passes import FeaturePasses, by_features
from .gram_sizes import transposed_source
from .job import Job, RivalIsFaster, Solution
from .krylov_sizes import estimate as estimate
from .krylov_sizes import estimate_for_side, needs_survey, on_samples_side
from .scaling import Scaling
from .spectrum import Spectrum, wanted

Array = np.ndarray

SAMPLE_SHARE = 0.1
SAMPLE_STEPS = 2
RANDOM_ROWS = 2  # of the first block, which no sample has shaped
VALUE_FLOOR = 1e-9  # of λ₁: smaller variances are held to an absolute accuracy

truncates = False


@dataclass(eq=False)
class State:
    """Everything that the next step needs, for a checkpoint."""

    subspace: Subspace
    block: Array
    step: int
    single: bool  # whether the products are float32
    fresh: int = 0  # steps since the basis was last begun anew


class _Scatter:
    """The scatter in the scaled space, applied by a pass."""

    def __init__(self, job: Job) -> None:
        self.job, problem = job, job.problem
        self.size, self.named = problem.width, job.named
        self.scaling: Scaling | None = job.survey() if needs_survey(problem) else None
        known = job.unclipped or self.scaling
        multiplier = known.multiplier if known else problem.factor
        self.multiplier = np.ones(problem.width) if multiplier is None else multiplier

    def _make(self, block: Array, single: bool) -> partial[Product]:
        with quiet():
            basis = dense.padded(block.T, np.float32 if single else np.float64, self.multiplier)
        return partial(Product, basis=basis, count=len(block))

    def _product(self, data: Accumulator, block: Array) -> Array:
        summary = data.summary
        assert isinstance(summary, Product)
        product = summary.product.T
        if not self.job.options.center:
            row = summary.moments.mean * np.sqrt(summary.moments.weight)
            product += np.outer(block @ (row * self.multiplier), row)
        with quiet():
            return np.multiply(product, self.multiplier, order="C")

    def on_sample(self, block: Array, single: bool) -> Array | None:
        job, make = self.job, self.job.folding(self._make(block, single))
        data = job.runner.sample(job.scan, make, job.estimate.budget, SAMPLE_SHARE)
        if not len(data.summary.squares):
            return None
        product = self._product(data, block)
        return product if np.isfinite(product).all() and np.abs(product).max() > 1e-100 else None

    def __call__(self, block: Array, single: bool, step: int) -> Array:
        data = self.job.accumulate(f"step {step}", self._make(block, single))
        self.scaling = self.job.scaling(data)
        return self._product(data, block)


class _Gram:
    """The Gram matrix in the scaled space, applied by a pass."""

    def __init__(self, passes: FeaturePasses) -> None:
        self.passes, self.size, self.named = passes, passes.rows, passes.named
        self.scaling: Scaling | None = None
        self.step = 0

    def __call__(self, block: Array, single: bool, step: int) -> Array:
        self.step, left = step, dense.padded(block.T, np.float32 if single else np.float64)
        fold, self.scaling = self.passes.run(f"step {step}", None, left, len(block))
        assert fold.product is not None
        return np.ascontiguousarray(fold.product.T)


def _start(job: Job, operator: _Scatter | _Gram, rng: np.random.Generator) -> State:
    """Random directions, sharpened on a sample where the data is large enough for that to pay.

    Some randomness is put back, since a sample knows nothing of what only other rows hold.
    """
    problem, size = job.problem, operator.size
    rows, capacity = (min(size, each) for each in job.estimate.sizes[:2])
    single = problem.float32_allowed and job.estimate.budget.large and not problem.source.sparse
    subspace = Subspace.empty(capacity, size)

    def random() -> Array:
        return rng.standard_normal((rows, size), np.float32) / np.sqrt(size)

    block = random()
    start, stop = problem.source.extent
    bands = (stop - start) / (problem.source.band_rows if problem.source.parts else 1)
    can_sample = SAMPLE_SHARE * problem.rows >= 4 * rows and bands >= 2 / SAMPLE_SHARE
    if job.estimate.budget.large and can_sample and isinstance(operator, _Scatter):
        for _ in range(SAMPLE_STEPS):
            product = operator.on_sample(block, single)
            block = block if product is None else orthonormal(product, subspace.basis[:0], rng)
        noise = random()
        noise[RANDOM_ROWS:] *= 0.1
        block[:RANDOM_ROWS] = 0  # the weakest come first
        block += noise
    return State(subspace, orthonormal(block, subspace.basis[:0], rng), 0, single)


def _missed_feature(ritz: Ritz, vectors: Array, scaling: Scaling) -> int | None:
    """A feature, if any, with more variance outside the components than the last one has."""
    values = ritz.values[: len(vectors)]
    left = scaling.energy - np.einsum("i,ij,ij->j", values, vectors, vectors)
    return int(left.argmax()) if left.max() > 1.001 * values[-1] + 1e-4 * values[0] else None


def _steps_left(values: Array, count: int, block: int, excess: float) -> float:
    """Until an error that is `excess` times too large is small enough, at Chebyshev's rate for the
    gap between the last variance and the first that a block does not hold."""
    if excess <= 1 or len(values) <= block or values[block] <= 0:
        return 0
    ratio = max(values[count - 1] / values[block], 1.001)
    return float(np.log(excess) / (2 * np.arccosh(2 * ratio - 1)))


def _begin_anew(state: State, block: Array, rng: np.random.Generator) -> None:
    subspace = state.subspace
    subspace.size, subspace.noise, subspace.outside, state.fresh = 0, 0.0, subspace.outside[:0], 0
    state.block = orthonormal(block, subspace.basis[:0], rng)


def _grow(job: Job, state: State, count: int) -> None:
    """Make room for a share of the variance that takes more components than were planned for."""
    old, width = state.subspace, state.subspace.basis.shape[1]
    capacity = min(width, 3 * count + 2 * len(state.block))
    needed = job.estimate.memory - int(CACHE_COST * job.estimate.budget.cache_bytes)
    needed += 8 * (width + 3 * capacity) * capacity + 24 * job.problem.width * count
    if needed > job.problem.machine.memory:
        what = f"explaining {job.options.share} of the variance, with {count} or more components,"
        raise too_little_memory(what, needed, job.problem.machine.memory)
    job.runner.release_cache()
    job.estimate = job.estimate._replace(budget=replace(job.estimate.budget, cache_bytes=0))
    state.subspace = replace(
        Subspace.empty(capacity, width), outside=old.outside, size=old.size, noise=old.noise
    )
    state.subspace.basis[: old.size] = old.basis[: old.size]
    state.subspace.projected[: old.size, : old.size] = old.projected[: old.size, : old.size]


def solve(job: Job) -> Solution:
    # A resumed fit keeps its side. Format 1 had only the scatter's, and did not say so.
    side = job.runner.recall("samples' side")
    if side is None:
        side = on_samples_side(job.estimate) and not job.runner.recall(job.named("krylov"))
        job.runner.remember("samples' side", side)
    if side != on_samples_side(job.estimate):
        job.estimate = estimate_for_side(job.problem, side)
    if side:
        return by_features(job, transposed_source(job.problem), Limits(0, 0), _solve_by_features)
    return _iterate(job, _Scatter(job))


def _solve_by_features(passes: FeaturePasses) -> Solution:
    """A component's residual is no longer than its left vector's, since that one is orthogonal to
    all the directions of more variance."""
    operator = _Gram(passes)
    solution = _iterate(passes.job, operator)
    found = solution.spectrum
    dtype = np.float32 if found.precision == "float32" else np.float64
    values, vectors, scaling = passes.components(
        f"loadings {operator.step}", found.vectors.T, dtype
    )
    found = found._replace(values=values, vectors=vectors)
    return solution._replace(spectrum=found, scaling=scaling)


def _iterate(job: Job, operator: _Scatter | _Gram) -> Solution:
    options, runner, named = job.options, job.runner, operator.named
    first_rng = np.random.default_rng(options.random_state)
    state: State = runner.recall(named("krylov")) or _start(job, operator, first_rng)
    runner.remember(named("krylov"), state)
    while True:
        rng = np.random.default_rng([options.random_state, state.step + 1])
        product, scaling = operator(state.block, state.single, state.step), operator.scaling
        assert scaling is not None
        state = replace(state, step=state.step + 1, fresh=state.fresh + 1)
        # Blocks of features are scaled before they are rounded, and blocks of rows after.
        scaled_first = isinstance(operator, _Gram)
        squares = (scaling.energy if scaled_first else scaling.squares)[scaling.active]
        rescaled = bool(options.scale) and not scaled_first
        in_range = in_float32_range(np.sqrt(squares / scaling.weight), rescaled)
        in_range = in_range and bool(np.isfinite(product).all())
        if state.single and not in_range:
            state.single = False
            _begin_anew(state, state.block, rng)
        else:
            state.subspace.extend(state.block, product)
            state.block = state.block[:0].copy()
            rows = len(product)
            del product
            if solution := _advance(job, state, scaling, rows, rng):
                return solution
        runner.remember(named("krylov"), state, forget=[named(f"step {state.step - 1}")])


def _advance(
    job: Job, state: State, scaling: Scaling, rows: int, rng: np.random.Generator
) -> Solution | None:
    """The answer if it is good enough or the passes are spent; otherwise, set up the next step."""
    subspace, last = state.subspace, state.step >= job.options.max_passes
    width, sampled_start = subspace.basis.shape[1], not on_samples_side(job.estimate)
    ritz, tolerance = subspace.ritz(), job.options.tol or TOLERANCE
    needed = wanted(np.maximum(ritz.values, 0), job.options, scaling)
    count = min(needed, subspace.size)
    allowed = tolerance * np.maximum(ritz.values[:count], VALUE_FLOOR * ritz.values[0])
    complete = subspace.size == width
    noisy = state.single and 8 * ritz.noise > allowed[-1] and (state.fresh > 1 or complete)
    # Random directions take a few steps to show what the start lacked, unless nothing is left.
    unexplained = scaling.energy.sum() - ritz.values.sum()
    explored = state.fresh >= 3 or unexplained <= max(ritz.values[count - 1], allowed[-1])
    small_residuals = (ritz.residuals[:count] <= 0.9 * tolerance * ritz.values[0]).all()
    accurate = small_residuals and (ritz.errors[:count] <= 0.5 * allowed).all()
    converged = count == needed and explored and accurate
    done = not noisy and (complete or ritz.values[0] <= 0 or converged)
    missed = None
    if done or last:
        vectors = subspace.vectors(ritz.coordinates[:count])
        missed = _missed_feature(ritz, vectors, scaling) if done and sampled_start else None
        if missed is None or last:
            bound = float(ritz.errors[:count].max() + 8 * ritz.noise * state.single)
            precision = "float32" if state.single else "float64"
            values, residuals = ritz.values[:count], ritz.residuals[:count]
            found = Spectrum(values, vectors, "krylov", precision, bound, residuals)
            return Solution(found, scaling, converged=done and missed is None)
    if job.rival and state.fresh > 1 and count == needed:
        excess = (ritz.errors[:count] / allowed).max()
        if _steps_left(ritz.values, count, rows, excess) > job.rival.seconds / job.step_seconds:
            raise RivalIsFaster
    if noisy or missed is not None:
        block = subspace.vectors(ritz.coordinates[: job.estimate.sizes[0]])
        if missed is not None:
            block[-1], block[-1, missed] = 0, 1
        state.single = state.single and not noisy
        _begin_anew(state, block, rng)
        return None
    state.block = subspace.next_block(rng)
    if subspace.size + len(state.block) > len(subspace.basis):
        if job.options.share and needed + rows + 4 > len(subspace.basis):
            _grow(job, state, needed)
        else:
            room = len(subspace.basis) - len(state.block)
            subspace.restart(ritz, min(room, max(needed + rows // 2, room // 2)))
    return None
