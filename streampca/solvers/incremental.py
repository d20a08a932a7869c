"""The one-pass solver for wide streams: a truncated SVD that is updated as rows arrive."""

from functools import partial

import numpy as np

from ..errors import OptionError
from ..kernels.eigen import singular_rows
from ..options import AUTO_COMPONENTS, ModelOptions
from ..passes.budgets import Demand, decodings
from ..sizes import format_size
from ..summaries.low_rank import LowRank, stack_rows
from . import job as costs
from .covariance import REFINED_RESOLUTION
from .job import GUESSED_COMPONENTS, Estimate, Job, Problem, Solution
from .scaling import Scaling
from .spectrum import ONE_PASS_RESOLUTION, Spectrum, wanted

truncates = True


def sketch_size(options: ModelOptions, width: int) -> int:
    if options.sketch_size:
        return options.sketch_size
    count = GUESSED_COMPONENTS if options.share else options.count(width)
    return min(width, max(3 * count, count + AUTO_COMPONENTS))


def estimate(problem: Problem) -> Estimate:
    width, size = problem.width, sketch_size(problem.options, problem.width)
    surveys = _needs_survey(problem.options, size, width)
    if surveys and problem.streamed:
        raise OptionError(
            f"scale cannot be right on a stream that is truncated to sketch_size={size} of "
            f"{width} features: the scale is known only at the end, and a truncated SVD cannot be "
            "rescaled. Fit a file, or pass feature_factor=1/std from streampca.stats, or allow "
            f"the covariance solver {format_size(48 * width**2)} of memory"
        )
    held, kept = stack_rows(size, width), 8 * min(size, width) * width
    seconds = problem.rows * width * (2 * min(held, width) * costs.BLAS_PRODUCT + 4 * costs.SWEEP)
    solve = max(7 * kept, kept + problem.model_bytes)
    # The stack, the centred rows on their way into it, the held rows and the truncated factor.
    stacks = 5 if size >= width / 3 else 2  # QR, or a Gram matrix as large, takes copies
    stack = 8 * width * (stacks * held + 64)
    stream_bytes = 3 * stack // 2 * problem.streamed  # the state, and its draft
    demand = Demand(
        seconds, kept, stack, 0, shared=stream_bytes, solve=solve + stream_bytes, rows=64
    )
    budget = problem.budget(demand, "incremental")
    steps = 1 + surveys
    passes = steps * decodings(problem.scan, budget)
    seconds += passes * problem.source.seconds_per_pass
    return Estimate("incremental", budget, passes, seconds, demand.peak(budget), (size,), steps)


def new_summary(problem: Problem) -> LowRank:
    size, count = sketch_size(problem.options, problem.width), problem.count
    if problem.options.n_components == "auto" and count > size:
        raise OptionError(
            f'n_components="auto" is {count}, more than sketch_size={size}; give a count'
        )
    return LowRank(size=size, multiplier=problem.factor)


def _needs_survey(options: ModelOptions, size: int, width: int) -> bool:
    """A truncated factor cannot be rescaled afterwards, so the scale must be known beforehand."""
    return bool(options.scale) and not options.clip and size < width


def spectrum(summary: LowRank, scaling: Scaling, options: ModelOptions) -> Spectrum:
    rows = summary.unscaled() * scaling.multiplier
    if scaling.uncentred.any():
        rows = np.vstack([rows, scaling.uncentred * scaling.multiplier])
    singular, vectors = singular_rows(rows)
    assert summary.size is not None
    values, truncates = singular**2, summary.size < len(scaling.used)
    if truncates and wanted(values, options, scaling) > summary.size:
        raise OptionError(
            f"n_components={options.n_components} takes more than the sketch_size={summary.size} "
            "directions that were kept; fit again with a larger one"
        )
    resolution = ONE_PASS_RESOLUTION if truncates else REFINED_RESOLUTION
    return Spectrum(values, vectors, "incremental", bound=summary.dropped, resolution=resolution)


def solve(job: Job) -> Solution:
    (size,), options, width = job.estimate.sizes, job.options, job.problem.width
    known = job.unclipped or (job.survey() if _needs_survey(options, size, width) else None)
    multiplier = known.multiplier if known else job.problem.factor
    data = job.accumulate("factor", partial(LowRank, size=size, multiplier=multiplier))
    assert isinstance(data.summary, LowRank)
    scaling = job.scaling(data)
    data.summary.conceal()  # so that a model and its file go on to the same bits
    return Solution(spectrum(data.summary, scaling, options), scaling, None if known else data)
