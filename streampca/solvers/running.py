"""From a source and options to a problem, and from a problem to its passes."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import fields

import numpy as np

from ..errors import GapError, OptionError
from ..options import MEDIAN_TOTAL, Data, ModelOptions, ReadOptions, RunOptions
from ..passes.checkpoint import Checkpoint
from ..passes.identity import described, digest
from ..passes.machine import Machine, blas_threads, usable_cores
from ..passes.medians import refuse_median, with_medians
from ..passes.progress import Progress
from ..passes.runner import Runner
from ..sources.designs import DesignColumns
from ..sources.features import Features
from ..sources.lazy import counted
from ..sources.side_columns import row_scan
from ..sources.source import Source
from ..sources.steps import Steps
from ..storage.atomic import check_target, local_path
from . import format_1
from .job import Job, Problem, RivalIsFaster, Solution
from .planning import SOLVERS, check_width, choose, rival_of
from .scaling import check_size
from .schema import SCHEMA


def define_problem(
    source: Source,
    options: ModelOptions,
    reading: ReadOptions,
    run: RunOptions,
    streamed: bool = False,
    **sides: Data,
) -> Problem:
    """Resolve the options against the data, and refuse what is already known to be impossible."""
    if streamed:
        refuse_median(options.preprocess)
    machine = Machine.of(run, source.portable and not streamed)
    check_width(source.shape[1], machine)
    features = Features.of(source, options.features, options.feature_factor)
    steps = Steps(
        options.preprocess, features.chosen, options.scale == "poisson", logged=source.logged
    )
    source = counted(source) if options.solver == "gram" else source
    weights = None if streamed else run.sample_weight
    scan = row_scan(source, steps, reading, options.missing, sample_weight=weights, **sides)
    if run.groups is not None or run.covariates is not None:
        if steps.poisson:
            raise OptionError(
                'scale="poisson" needs counts, which groups or covariates do not leave'
            )
        scan = DesignColumns(run, reading, scan.source, whole=not streamed).attach(scan)
    rows = None if streamed else scan.source.shape[0]
    divisor = np.inf if rows is None or weights is not None else rows - options.ddof
    check_size(options, features.width if rows is None else rows, divisor, features.width)
    return Problem(scan, features, options, machine, run.precision == "auto", streamed)


def _checkpoint(problem: Problem, run: RunOptions) -> Checkpoint | None:
    if run.checkpoint is None:
        return None
    path = local_path(run.checkpoint, "checkpoint")
    check_target(path, True, [name for source in problem.scan.sources for name in source.paths()])
    given = {
        **vars(problem.options),
        "features": problem.features.chosen,
        "feature_factor": problem.features.factor,
        "groups": None if problem.scan.levels is None else problem.scan.levels.tolist(),
        "covariates": "covariates" in problem.scan.sides or None,
        "float32_allowed": problem.float32_allowed,
    }
    del given["max_passes"]  # a fit that ran out of passes may go on
    # By keyword and without defaults, so that a new option orphans no checkpoint.
    defaults: dict[str, object] = {each.name: each.default for each in fields(ModelOptions)}
    defaults["float32_allowed"] = True
    changed = {
        name: value
        for name, value in sorted(given.items())
        if isinstance(value, np.ndarray) or value != defaults[name]
    }
    steps = [described(step) if callable(step) else step for step in problem.options.preprocess]
    data = [item for source in problem.scan.sources for item in source.fingerprint()]
    arrays = (array for source in problem.scan.sources for array in source.arrays)
    identity = {
        "data": digest([*data, *(stamp for array in arrays for _, stamp in array.linked)]),
        "options": digest([changed | {"preprocess": steps} if steps else changed]),
    }
    as_given = changed | {"ddof": given["ddof"]}  # format 1 told 1.0 from 1
    return Checkpoint(path, identity, lambda: format_1.identity(data, as_given), SCHEMA)


def solve_as_planned(job: Job) -> Solution:
    job.rival = rival = rival_of(job.problem, job.estimate)
    with suppress(RivalIsFaster):
        return SOLVERS[job.estimate.solver].solve(job)
    assert rival is not None
    job.estimate, job.rival = rival, None
    job.runner.release_cache()
    job.runner.remember("solver", rival.solver)
    return SOLVERS[rival.solver].solve(job)


def _solve_with_gaps[T](job: Job, solve: Callable[[Job], T]) -> T:
    """Filling gaps takes a pass for the means, which is made only once a gap is met."""

    def attempt() -> T:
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


def run_job[T](
    problem: Problem, run: RunOptions, solve: Callable[[Job], T], solver: str | None = None
) -> tuple[T, Job]:
    """Plan, and make the passes. A resumed fit keeps the solver that it began with."""
    machine, rows, checkpoint = problem.machine, problem.source.shape[0], _checkpoint(problem, run)
    begun_with = checkpoint.read("solver") if checkpoint else None
    estimate, _ = choose(problem, solver or begun_with)
    steps = problem.scan.steps
    passes = estimate.steps + bool(problem.options.clip) + steps.preprocess.count(MEDIAN_TOTAL)
    single_pass = passes == 1 and problem.options.missing != "mean"
    with (
        Progress(run.progress, None if rows is None else rows * passes) as progress,
        blas_threads(machine.cores) if machine.cores < usable_cores() else nullcontext(),
    ):
        job = Job(problem, estimate, Runner(machine, progress, checkpoint, single_pass))
        job.runner.remember("solver", estimate.solver)
        if MEDIAN_TOTAL in steps.preprocess:
            steps.preprocess = problem.features.preprocess = with_medians(problem.scan, job.runner)
        try:
            result = _solve_with_gaps(job, solve)
        except GapError as error:
            raise GapError(f"{error}{problem.source.gap_note}") from None
    job.runner.release_cache()
    if checkpoint and getattr(result, "converged", True):
        checkpoint.remove()
    return result, job
