"""The exact solver: one pass for the d × d scatter, then its leading eigenpairs."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np

from ..errors import MemoryLimitError, PrecisionError
from ..kernels import dense, sparse
from ..kernels.blocks import DENSE_PIECE
from ..kernels.eigen import SMALL_MATRIX, leading_eigenpairs, singular_rows
from ..options import ModelOptions
from ..passes.budgets import COMPILED_WORK, Demand, decodings
from ..passes.machine import blas_threads
from ..passes.tasks import Budget
from ..summaries.accumulator import Accumulator
from ..summaries.covariance import PENDING_ROWS, Covariance, RotatedCovariance, batch_rows
from ..summaries.low_rank import LowRank
from ..summaries.rounding import TOLERANCE
from ..summaries.trial import MOST_COMPONENTS, Trial
from . import job as costs
from .job import GUESSED_COMPONENTS, Estimate, Job, Problem, Solution, eigen_bytes, eigen_seconds
from .scaling import Scaling
from .spectrum import Spectrum, wanted

Array = np.ndarray

ONE_PASS_FLOOR = 1e-9  # of λ₁: one float64 pass holds the promise down to here
REFINED_RESOLUTION = 1e-26
REFINED_WIDTH = 4096
SINGLE_THREAD_WIDTH = 800
LATER_COMPONENTS = 50  # that `with_options` may well be asked for

truncates = False


def scratch_bytes(width: int, threads: int = 1) -> int:
    """Collected rows, packed slabs, groups' means, and a product's strip."""
    rows = batch_rows(width) + threads * dense.SLAB_ROWS + 2 * PENDING_ROWS
    return 8 * width * (rows + min(width, dense.BLAS_STRIP))


def solve_bytes(width: int, count: int, model_bytes: int) -> int:
    return 2 * 8 * width**2 + max(eigen_bytes(width, count), model_bytes)


def estimate(problem: Problem) -> Estimate:
    rows, width, count, source = problem.rows, problem.width, problem.count, problem.source
    pair = sparse.pair_cost(problem.values / (rows * width))
    work = min(rows * width**2, pair * problem.values**2 / rows / 2)
    # Only compiled kernels skip the zeros, so they are worth loading where filling in is slow.
    products = min(rows * width**2 * costs.BLAS_PRODUCT, work * costs.BLAS_PRODUCT + COMPILED_WORK)
    planned = width if problem.options.share and width <= REFINED_WIDTH else count
    stream_bytes = 2 * 8 * width**2 * problem.streamed  # the state, and its draft
    demand = Demand(
        seconds=products + problem.sweep_seconds,
        state=8 * width**2,
        scratch=scratch_bytes(width) + 4 * DENSE_PIECE * source.sparse,
        shared=stream_bytes,
        solve=solve_bytes(width, planned, problem.model_bytes) + stream_bytes,
        rows=1024 if width > 1024 else 256,
        tiled=True,
    )
    budget = problem.budget(demand, "covariance")
    passes = decodings(problem.scan, budget)
    exact = source.sparse or count > MOST_COMPONENTS
    rate = costs.FLOAT64_PRODUCT if exact else costs.FLOAT32_PRODUCT
    seconds = passes * source.seconds_per_pass + work * rate + 20 * costs.SWEEP * width**2
    seconds += eigen_seconds(width, count, problem.machine.cores)
    return Estimate("covariance", budget, passes, seconds, demand.peak(budget))


def new_summary(problem: Problem) -> Covariance:
    return Covariance()


def scaled_scatter(summary: Covariance, scaling: Scaling, active: Array) -> Array:
    matrix = summary.scatter.copy() if active.all() else summary.scatter[np.ix_(active, active)]
    if scaling.uncentred.any():
        dense.add_gram(matrix, scaling.uncentred[None, active])
        dense.mirror(matrix)
    if (multiplier := scaling.multiplier[active]).size and (multiplier != 1).any():
        matrix *= multiplier
        matrix *= multiplier[:, None]
    return matrix


def spread(vectors: Array, active: Array) -> Array:
    if active.all():
        return vectors
    out = np.zeros((len(vectors), len(active)))
    out[:, active] = vectors
    return out


def spectrum(summary: Covariance, scaling: Scaling, options: ModelOptions) -> Spectrum:
    """Raises `PrecisionError` if the cheaper products behind `summary` put a variance in doubt."""
    active = scaling.active
    size = int(np.count_nonzero(active))
    count = min(size, GUESSED_COMPONENTS if options.share else options.count(scaling.available))
    while True:
        # NumPy and SciPy each have BLAS threads, which would spin against each other.
        with blas_threads(1) if SMALL_MATRIX < size <= SINGLE_THREAD_WIDTH else nullcontext():
            found = leading_eigenpairs(scaled_scatter(summary, scaling, active), count)
        needed = min(size, wanted(found.values, options, scaling))
        if needed <= len(found.values):
            break
        count = min(size, 4 * count)
    values, vectors = found.values, spread(found.vectors[:needed], active)
    doubt = np.zeros(needed)
    if summary.audit:
        doubt += summary.audit.error_bounds(vectors, scaling.multiplier)
    if summary.rounding and needed:
        scaled = summary.rounding.times(scaling.multiplier**2, active)
        doubt += scaled.error_bounds(found, scaling.energy.sum(), needed)
    if not summary.is_float64 and not (trusted := doubt <= TOLERANCE * values[:needed]).all():
        raise PrecisionError(
            f"variance {int(trusted.argmin()) + 1} is now too small for the cheaper products that "
            'this model was first fitted with; fit it again with precision="float64"'
        )
    return Spectrum(values, vectors, "covariance", "float64" if summary.is_float64 else "float32")


def needs_refining(values: Array) -> bool:
    return bool(len(values) and values[-1] < ONE_PASS_FLOOR * values[0])


def _is_refinable(problem: Problem) -> bool:
    return problem.width <= REFINED_WIDTH and not problem.source.sparse


def _refinement(problem: Problem) -> tuple[Demand, Budget]:
    width, matrix = problem.width, 8 * problem.width**2
    demand = Demand(
        seconds=3 * problem.rows * width**2 * costs.BLAS_PRODUCT,
        state=matrix,
        scratch=scratch_bytes(width),
        per_value=16,
        shared=3 * matrix,
        solve=11 * matrix + problem.model_bytes,
    )
    what = "resolving variances below 1e-9 of the largest, which fewer components would avoid,"
    return demand, problem.within_memory(demand, what)


def refinement_bytes(problem: Problem) -> int:
    if not _is_refinable(problem):
        return 0
    try:
        demand, budget = _refinement(problem)
    except MemoryLimitError as error:
        return error.needed
    return demand.peak(budget)


def _refined(job: Job, summary: Covariance, scaling: Scaling) -> Spectrum:
    """A second pass in the first one's eigenbasis, where the scatter is nearly diagonal.

    Pivoted Cholesky keeps the small entries' digits, which `eigh` would lose.
    """
    from scipy.linalg.lapack import dpstrf

    budget, active = _refinement(job.problem)[1], scaling.active
    rotation = job.runner.recall(job.named("rotation"))
    if rotation is None:
        rotation = spread(np.linalg.eigh(scaled_scatter(summary, scaling, active))[1].T, active)
        job.runner.remember(job.named("rotation"), rotation)
    basis = dense.padded((rotation * scaling.multiplier).T, np.float64)
    shift, remainder = summary.moments.shift, summary.moments.remainder
    make = partial(RotatedCovariance, shift=shift, remainder=remainder, basis=basis)
    data = job.accumulate("refined", make, budget)
    job.scaling(data)
    assert isinstance(data.summary, RotatedCovariance)
    size = len(rotation)
    factor, pivots, rank, _ = dpstrf(data.summary.rotated.scatter[:size, :size], tol=0.0)
    factor = np.triu(factor[:rank])[:, np.argsort(pivots)]
    rows = np.vstack([factor, scaling.uncentred @ basis[:, :size]])
    del data, factor, make, basis
    singular, vectors = singular_rows(rows)
    vectors = vectors[: wanted(singular**2, job.options, scaling)] @ rotation
    return Spectrum(singular**2, vectors, "covariance", resolution=REFINED_RESOLUTION)


def audited(
    accumulate: Callable[[str, Trial | None], Accumulator],
    scaling_of: Callable[[Accumulator], Scaling],
    trial: Trial | None,
    options: ModelOptions,
) -> Solution:
    """Try cheaper products, and make the pass again in float64 if they fail their audit."""

    def attempt(name: str, trial: Trial | None) -> Solution:
        data = accumulate(name, trial)
        assert isinstance(data.summary, Covariance)
        if data.summary.audit and not data.summary.audit.in_range(data.summary.squares):
            raise PrecisionError("float32 overflowed")
        scaling = scaling_of(data)
        return Solution(spectrum(data.summary, scaling, options), scaling, data)

    with suppress(PrecisionError):
        return attempt("scatter", trial)
    return attempt("exact scatter", None)


def _solve_from_rows(job: Job) -> Solution:
    """Through the rows' own small Gram matrix. Their SVD resolves tiny variances without a pass."""
    data = job.accumulate("few rows", LowRank)
    assert isinstance(data.summary, LowRank)
    scaling = job.scaling(data)
    rows = np.vstack([data.summary.factor, scaling.uncentred])
    rows *= scaling.multiplier
    values, left, _ = leading_eigenpairs(rows @ rows.T, job.options.count(scaling.available))
    count = wanted(values, job.options, scaling)
    if 2 * count < len(rows) and not needs_refining(values[:count]):
        rows = left[: count + 1] @ rows  # one to spare, in case a share is met only just
    singular, vectors = singular_rows(rows)
    found = Spectrum(singular**2, vectors, "covariance", resolution=REFINED_RESOLUTION)
    return Solution(found, scaling, data)


def solve(job: Job) -> Solution:
    problem, options = job.problem, job.options
    few_rows = problem.source.shape[0] is not None and 3 * problem.rows <= problem.width
    # A checkpoint of format 1 has begun on the scatter, however few the rows.
    if few_rows and not job.runner.recall(job.named("scatter")):
        return _solve_from_rows(job)
    trial = None
    # Filled-in sparse data repeats its values, whose float32 roundings then add up.
    if problem.float32_allowed and job.estimate.budget.large and not problem.source.sparse:
        count = options.count(min(problem.rows, problem.width))
        scale = bool(options.scale)
        trial = Trial(count, options.share, problem.rows, scale, problem.factor, LATER_COMPONENTS)

    def accumulate(name: str, trial: Trial | None) -> Accumulator:
        job.seen = None  # a pass that failed its audit is nothing to compare with
        return job.accumulate(name, partial(Covariance, trial=trial))

    # BLAS threads gain nothing on a small matrix, and go on spinning after it.
    alone = job.estimate.budget.lanes > 1 and problem.width <= SINGLE_THREAD_WIDTH
    with blas_threads(1) if alone else nullcontext():
        found, scaling, data, _ = audited(accumulate, job.scaling, trial, options)
    assert data is not None and isinstance(data.summary, Covariance)
    # Centred rows span one direction fewer than there are, and the last variance is then exactly 0.
    spanned = scaling.rows - (scaling.effects.count if scaling.effects else options.center)
    resolvable = found.values[: max(0, min(len(found.vectors), spanned))]
    if needs_refining(resolvable) and _is_refinable(problem):
        found = _refined(job, data.summary, scaling)
    return Solution(found, scaling, data)
