"""Fitting data that can be read again: from a source and options to a model."""

from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from .errors import ConvergenceError, DataError, GapError
from .execution.checkpoint import Checkpoint, digest
from .execution.machine import Machine, blas_threads, usable_cores
from .execution.progress import Progress
from .execution.runner import Partial, Runner
from .execution.scans import RowScan
from .features import Features
from .io.atomic import check_target, local_path
from .io.lazy import LazySource
from .io.opening import Request, open_source
from .io.source import Source
from .kernels.eigen import Subspace
from .model import Model
from .options import ModelOptions, ReadOptions, RunOptions
from .planning import SOLVERS, Plan, check_width, choose, describe
from .preprocessing import Steps
from .scaling import check_size
from .solvers import gram, krylov
from .solvers.job import Estimate, Job, Problem, Solution
from .summaries.accumulator import Accumulator
from .summaries.audit import Audit
from .summaries.covariance import Covariance, RotatedCovariance
from .summaries.low_rank import LowRank
from .summaries.moments import Moments, Variances
from .summaries.product import Product
from .summaries.statistics import Statistics

STATE_KINDS = (Accumulator, Moments, Covariance, Audit, LowRank)
_CHECKPOINT_KINDS = (
    *STATE_KINDS, Partial, Variances, RotatedCovariance, Product, Statistics, Subspace, krylov.State, gram.Columns, gram.Presence,
)  # fmt: skip


def open_column(data: Any, reading: ReadOptions, name: str) -> Source:
    """Data that runs beside the samples, such as weights or targets."""
    options = ReadOptions(
        unwritten="error" if reading.unwritten == "error" else "fill",
        storage_options=reading.storage_options,
    )
    request = Request(options, column_allowed=True)
    source = open_source(data, request, name)
    if isinstance(source, LazySource) or source.order is not None:
        values = source.array.compute() if isinstance(source, LazySource) else None
        if values is None:
            raise DataError(f"{name} was opened with samples out of order; give it as an array")
        return open_source(values, request, name)
    return source


def row_scan(
    source: Source, steps: Steps, reading: ReadOptions, weights: Any, targets: Any = None
) -> RowScan:
    """A scan whose weights and targets are checked to be as long as the data."""
    if weights is None and targets is None:
        return RowScan(source, steps)
    source = source.counted() if isinstance(source, LazySource) else source
    if (
        np.ndim(weights) > 1 and np.shape(weights) == source.sample_labels[0].shape
        if hasattr(weights, "__array__")
        else False
    ):
        weights = np.ravel(weights)
    sides = [
        None if data is None else open_column(data, reading, name)
        for data, name in ((weights, "sample_weight"), (targets, "y"))
    ]
    for side, name in zip(sides, ("sample_weight", "y"), strict=True):
        if side and side.shape[0] != source.stored_rows:
            raise DataError(
                f"{name} has {side.shape[0]} rows, but {source.name} has {source.stored_rows}"
            )
    if sides[0] and sides[0].shape[1] != 1:
        raise DataError(
            f"sample_weight has shape {sides[0].shape}; it needs one number for each sample"
        )
    return RowScan(source, steps, *sides)


def pose(
    source: Source,
    options: ModelOptions,
    reading: ReadOptions,
    run: RunOptions,
    targets: Any = None,
) -> Problem:
    """Resolve the options against the data, and refuse what is already known to be impossible."""
    machine = Machine.of(run, source.portable)
    check_width(source.shape[1], machine)
    features = Features.of(source, options.features, options.feature_factor)
    scan = row_scan(
        source, Steps(options.preprocess, features.chosen), reading, run.sample_weight, targets
    )
    rows = scan.source.shape[0]
    known = np.inf if rows is None or scan.weights else rows
    check_size(options, features.width if rows is None else rows, known, features.width)
    return Problem(scan, features, options, machine, run.precision == "auto")


def _checkpoint(problem: Problem, run: RunOptions) -> Checkpoint | None:
    if run.checkpoint is None:
        return None
    path = local_path(run.checkpoint, "checkpoint")
    check_target(path, True, [name for source in problem.scan.sources for name in source.paths()])
    resolved = {
        "features": problem.features.chosen,
        "feature_factor": problem.features.factor,
        "max_passes": None,
    }
    options = [
        resolved.get(field.name, getattr(problem.options, field.name))
        for field in fields(ModelOptions)
    ]
    identity = {
        "data": digest(item for source in problem.scan.sources for item in source.fingerprint()),
        "options": digest([*options, problem.float32_allowed]),
    }
    return Checkpoint(path, identity, _CHECKPOINT_KINDS)


def plan_of(problem: Problem) -> Plan:
    return describe(problem, *choose(problem))


def solve_with_gaps(job: Job, solve: Any) -> Any:
    """Filling gaps takes a pass for the means, which is made only once a gap is met."""

    def attempt() -> Any:
        if job.options.clip:
            job.start_clipping()
        return solve(job)

    if not job.runner.recall("means"):
        try:
            return attempt()
        except GapError:
            if job.options.missing != "mean":
                raise
    job.start_filling()
    return attempt()


def run_job(
    problem: Problem, run: RunOptions, solve: Any = None, solver: str | None = None
) -> tuple[Any, Job]:
    """Plan, and make the passes. A resumed fit keeps the solver that it began with."""
    checkpoint = _checkpoint(problem, run)
    estimate: Estimate
    estimate, reason = choose(problem, solver or (checkpoint and checkpoint.entries.get("solver")))  # type: ignore[arg-type]
    rows = problem.source.shape[0]
    passes = (
        describe(problem, estimate, reason).passes
        if estimate.solver == "krylov"
        else 1 + (estimate.solver == "gram")
    )
    limit = (
        blas_threads(problem.machine.cores)
        if problem.machine.cores < usable_cores()
        else nullcontext()
    )
    with Progress(run.progress, None if rows is None else rows * passes) as progress, limit:
        job = Job(problem, estimate, Runner(problem.machine, progress, checkpoint))
        if checkpoint:
            checkpoint.entries["solver"] = estimate.solver
        result = solve_with_gaps(job, solve or SOLVERS[estimate.solver].solve)
    job.runner.release_cache()
    if checkpoint and getattr(result, "converged", True):
        checkpoint.remove()
    return result, job


@dataclass(eq=False)
class Fitted:
    """What a fit leaves. `state` is None if it cannot be continued, and `model` until it is read."""

    features: Features
    epsilon: float
    model: Model | None = None
    state: Accumulator | None = None
    absent_chunks: int = 0
    plain_dtype: Any = "V1"  # of arrays that need no preparing; at first, one that no data has


def fit_source(
    source: Source, options: ModelOptions, reading: ReadOptions, run: RunOptions
) -> tuple[Fitted, ConvergenceError | None]:
    problem = pose(source, options, reading, run)
    solution: Solution
    solution, job = run_job(problem, run)
    absent = job.runner.tally.absent_chunks
    model = Model.of(
        solution.spectrum, solution.scaling, problem.features, options, source.rounding
    )
    model = model.after_reading(job.runner.passes(problem.source.stored_values), absent)
    # Clipped or filled values depend on moments that more rows would change.
    final = job.scan.steps.bounds is not None or job.scan.steps.fill is not None
    fitted = Fitted(
        problem.features, source.rounding, model, None if final else solution.state, absent
    )
    if solution.converged:
        return fitted, None
    return fitted, ConvergenceError(
        f"krylov did not converge in max_passes={options.max_passes}: the variances may be off by "
        f"{model.info.variance_error_bound:.3g}, where the largest is {model.explained_variance[0]:.3g}. Raise "
        "max_passes or memory, or loosen tol. The best model so far is this error's `model`"
    )
