"""Fitting data that can be read again: from a source and options to a model."""

from dataclasses import dataclass, replace

from ..errors import ConvergenceError
from ..kernels.dense import read_only
from ..kernels.effects import Design
from ..options import ModelOptions, ReadOptions, RunOptions
from ..solvers.running import define_problem, run_job, solve_as_planned
from ..sources.features import Features
from ..sources.source import Source
from ..summaries.accumulator import Accumulator
from .results import Model


@dataclass(eq=False)
class Fitted:
    """What a fit leaves. `state` is None if it cannot be continued; `model`, until it is read."""

    features: Features
    epsilon: float
    model: Model | None = None
    state: Accumulator | None = None
    absent_chunks: int = 0
    design: Design | None = None


def detached(features: Features) -> Features:
    """With coordinates that neither the caller's data nor a labelled result can change."""
    labels = features.labels
    coords = tuple(replace(each, values=read_only(each.values.copy())) for each in labels.coords)
    return replace(features, labels=replace(labels, coords=coords)) if coords else features


def fit_source(
    source: Source, options: ModelOptions, reading: ReadOptions, run: RunOptions
) -> tuple[Fitted, ConvergenceError | None]:
    problem = define_problem(source, options, reading, run)
    solution, job = run_job(problem, run, solve_as_planned)
    (spectrum, scaling, state, converged), features = solution, problem.features
    absent, passes = job.runner.tally.absent_chunks, job.runner.passes(problem.source.stored_values)
    model = Model.of(spectrum, scaling, features, options, source.rounding, passes, absent)
    if job.scan.steps.bounds is not None or job.scan.steps.fill is not None:
        state = None  # clipped or filled values depend on moments that more rows would change
    fitted = Fitted(detached(features), source.rounding, model, state, absent, problem.scan.design)
    if converged:
        return fitted, None
    return fitted, ConvergenceError(
        f"krylov did not converge in max_passes={options.max_passes}: the variances may be off by "
        f"{model.info.variance_error_bound:.3g}, where the largest is "
        f"{model.explained_variance[0]:.3g}. Raise max_passes or memory, or loosen tol. "
        "The best model so far is this error's `model`"
    )
