"""The exact solver for few samples and very many features: the n × n Gram matrix, then loadings.

The Gram matrix is the second moment of the transposed data, so it is summed by the covariance's
own summary, audit included, over blocks of features.
"""

from typing import cast

import numpy as np

from ..options import ModelOptions
from ..storage.parts import Limits
from ..summaries.accumulator import Accumulator
from ..summaries.trial import Trial
from . import covariance
from .feature_passes import FeaturePasses, by_features
from .gram_sizes import estimate as estimate
from .gram_sizes import transposed_source
from .job import Job, Solution
from .scaling import Scaling
from .spectrum import Spectrum

truncates = False


def solve(job: Job) -> Solution:
    limits = Limits(*job.estimate.sizes)
    transposed = None if limits.block_rows else transposed_source(job.problem)
    return by_features(job, transposed, limits, _solve)


def _solve(passes: FeaturePasses) -> Solution:
    job = passes.job
    left, precision = job.runner.recall(job.named("left")), job.runner.recall("precision")
    if left is None or len(left) != passes.rows:  # or were found once samples were left out
        left, precision = _left_vectors(passes)
        job.runner.remember("precision", precision)
        job.runner.remember(job.named("left"), left)
    values, vectors, scaling = passes.components("loadings", left, np.float64)
    return Solution(Spectrum(values, vectors, "gram", precision), scaling)


def _left_vectors(passes: FeaturePasses) -> tuple[np.ndarray, str]:
    """The leading eigenvectors of the Gram matrix, as columns."""
    job, rows = passes.job, passes.rows
    problem, options = job.problem, job.options
    count = min(rows, options.count(min(rows, problem.width)))
    plain = ModelOptions(options.share or count, center=False, ddof=0)
    single = problem.float32_allowed and job.estimate.budget.large
    found = covariance.audited(
        lambda name, trial: cast(Accumulator, passes.run(name, trial, None)[0].gram),
        lambda data: Scaling.of(data, plain, None),
        Trial(count, options.share, problem.width, False, None) if single else None,
        plain,
    ).spectrum
    vectors = found.vectors if len(found.vectors) else np.eye(1, rows)
    return np.ascontiguousarray(vectors.T), found.precision
