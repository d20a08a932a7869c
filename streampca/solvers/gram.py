"""The exact solver for few samples and very many features: the n × n Gram matrix, then loadings.

The Gram matrix is the second moment of the transposed data, so it is summed by the covariance's
own summary, audit included, over blocks of features.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from ..errors import GapError
from ..kernels.eigen import singular_rows
from ..options import ModelOptions
from ..sources.scans import FeatureScan, RowScan
from ..storage.parts import Limits
from ..summaries.accumulator import Accumulator
from ..summaries.audit import Float32Trial
from ..summaries.moments import Moments, Variances, mean_weight
from . import covariance
from .gram_folds import Columns, Presence, Standardiser, new_columns
from .gram_sizes import estimate as estimate
from .gram_sizes import transposed_source
from .job import Job, Solution
from .scaling import Scaling
from .spectrum import Spectrum

Array = np.ndarray

truncates = False


def solve(job: Job) -> Solution:
    try:
        return _solve(job, gaps=job.scan.steps.fill is not None)
    except GapError:
        return _solve(job, gaps=True)


def _samples_kept(job: Job, known: Scaling) -> Array:
    """Which samples a survey used, from a pass that counts each one's values."""
    budget = job.problem.survey_budget()
    counts = job.runner.fold(job.named("presence"), job.scan, Presence, budget).pieces
    least = known.used.sum() if job.options.missing == "drop_samples" else 1
    return np.flatnonzero(np.concatenate(counts) >= least)


def _solve(job: Job, gaps: bool) -> Solution:
    problem, options = job.problem, job.options
    weights, kept = job.scan.all_weights(), None
    # A survey also refuses bad weights, other than those of rows that are left out anyway.
    if weights is not None and not (np.isfinite(weights) & (weights >= 0)).all():
        gaps, weights = True, np.nan_to_num(weights)
    known = job.survey() if gaps else job.unclipped
    if known and (known.empty_rows or known.dropped_rows):
        kept = _samples_kept(job, known)
        weights = None if weights is None else weights[kept]
    rows = problem.rows if kept is None else len(kept)
    standardise = Standardiser(options, problem.factor, kept, weights, known)
    by_rows = RowScan(problem.source, replace(job.scan.steps, bounds=None))
    limits = Limits(*job.estimate.sizes)
    transposed = None if limits.block_rows else transposed_source(problem)
    scan = FeatureScan(by_rows, problem.width, transposed, limits)
    weight = float(rows if weights is None else weights.sum())

    def run(name: str, trial: Float32Trial | None, left: Array | None) -> tuple[Columns, Scaling]:
        make = partial(new_columns, standardise, trial, left)
        fold = job.runner.fold(job.named(f"{name} {gaps}"), scan, make, job.estimate.budget)
        shift, remainder, squares, present = np.hstack(fold.pieces)
        moments = Moments(shift, remainder, weight, mean_weight(weights))
        summary, ragged = Variances(moments, squares), np.zeros(len(shift), bool)
        scaling = job.scaling(Accumulator(summary, options.missing, present > 0, ragged, rows))
        if known:
            counts = ("empty_rows", "dropped_rows", "absent_features")
            scaling = replace(scaling, **{name: getattr(known, name) for name in counts})
        return fold, scaling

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


def _left_vectors(
    job: Job, rows: int, run: Callable[..., tuple[Columns, Scaling]]
) -> tuple[Array, str]:
    """The leading eigenvectors of the Gram matrix, as columns."""
    problem, options = job.problem, job.options
    count = min(rows, options.count(min(rows, problem.width)))
    plain = ModelOptions(options.share or count, center=False, ddof=0)
    single = problem.float32_allowed and job.estimate.budget.large
    found = covariance.audited(
        lambda name, trial: cast(Accumulator, run(name, trial, None)[0].gram),
        lambda data: Scaling.of(data, plain, None),
        Float32Trial(count, options.share, problem.width, False, None) if single else None,
        plain,
    ).spectrum
    vectors = found.vectors if len(found.vectors) else np.eye(1, rows)
    return np.ascontiguousarray(vectors.T), found.precision
