"""Models of rows that arrive in batches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from ..errors import DataError, GapError, OptionError
from ..kernels import blocks
from ..kernels.blocks import Block
from ..kernels.workspace import Workspace
from ..options import ModelOptions, ReadOptions, RunOptions
from ..passes.budgets import COMPILED_WORK
from ..passes.machine import Machine, blas_threads
from ..passes.progress import Progress
from ..solvers.covariance import SINGLE_THREAD_WIDTH
from ..solvers.job import BLAS_PRODUCT, Problem, StreamSolver, new_accumulator
from ..solvers.planning import SOLVERS, choose
from ..solvers.running import define_problem, run_job
from ..solvers.scaling import Scaling
from ..sources.batches import Batches
from ..sources.designs import DesignColumns
from ..sources.features import Features
from ..sources.scans import RowScan
from ..sources.side_columns import row_scan, with_weights
from ..sources.source import Source
from ..storage.arrays import ReadCounts
from ..storage.parts import Limits
from ..summaries.accumulator import Accumulator
from ..summaries.covariance import Covariance
from ..summaries.least_squares import LeastSquares
from ..summaries.low_rank import LowRank
from .fitting import Fitted, detached
from .results import Model

BATCH_VALUES = 2**23  # a larger array is read like a file, a block at a time
LARGEST_VALUE = 1e150


def _begin(source: Source, options: ModelOptions, reading: ReadOptions, run: RunOptions) -> Fitted:
    """An empty model for streams like `source`."""
    problem = define_problem(source, options, reading, run, streamed=True)
    summary = cast(StreamSolver, SOLVERS[choose(problem)[0].solver]).new_summary(problem)
    scan = problem.scan
    fit = LeastSquares() if scan.design else None
    state = new_accumulator(lambda: summary, options.missing, fit, scan.steps.poisson)
    return Fitted(detached(problem.features), 0.0, state=state, design=scan.design)


def continuable(fitted: Fitted, options: ModelOptions, action: str) -> Accumulator:
    """The model's state, or an error that says why it has none."""
    if fitted.state:
        return fitted.state
    assert fitted.model is not None
    solver = fitted.model.info.solver
    if solver in ("krylov", "gram"):
        reason = f'solver {solver} keeps no state. Fit with solver="covariance" or "incremental"'
    elif options.clip:
        reason = "clip depends on the mean and scale of all the rows"
    else:
        reason = "it was saved with state=False"
        if options.missing == "mean":
            reason += ", or its gaps were filled with means that more rows would change"
        if options.scale and solver == "incremental":
            reason += ", or its SVD was truncated under a scale that more rows would change"
    raise OptionError(f"this model cannot {action}, because {reason}")


def solver_settings(state: Accumulator) -> dict[str, str | int | None]:
    """The options that give a state of this kind."""
    if isinstance(state.summary, LowRank) and state.summary.size:
        return {"solver": "incremental", "sketch_size": state.summary.size}
    return {"solver": "covariance", "sketch_size": None}


def _refuse_overflow(block: Block) -> None:
    """A value whose square overflows would spoil the sums for good."""
    values = blocks.stored_values(block.data)
    flat = values.ravel("K")
    if np.vdot(flat, flat) < LARGEST_VALUE**2:
        return
    if (huge := np.isfinite(values) & (np.abs(values) > LARGEST_VALUE)).any():
        raise DataError(
            f"{block.place(*blocks.find(block.data, huge))} is {values[huge][0]}; the squares of "
            f"values beyond {LARGEST_VALUE:g} overflow float64, so rescale the data"
        )


def _add_block(state: Accumulator, block: Block, run: RunOptions, space: Workspace) -> None:
    """Add rows in place. `space` is set up anew each time, so no call affects a later one."""
    if block.data.dtype.char in "dg":
        _refuse_overflow(block)
    if state.collect(block):
        return
    if not state.will_multiply(block):
        state.update(block, space)
        return
    rows, width = block.data.shape
    space.threads = Machine.of(run, portable=False).cores
    # Numba repays its loading only on a run of large batches. On small ones it would also make
    # the memory of a long stream jump, late and for nothing.
    seconds_a_row = width * min(width, 1024) * BLAS_PRODUCT
    large = rows * seconds_a_row > COMPILED_WORK / 200
    space.compiled = large and (state.rows + rows) * seconds_a_row > COMPILED_WORK / 8
    # BLAS threads go on spinning after a product, on the cores that ours need next.
    narrow = isinstance(state.summary, Covariance) and width <= SINGLE_THREAD_WIDTH
    with blas_threads(1 if narrow or space.tiled else space.threads):
        state.update(block, space)


def _on_a_stream(error: GapError, options: ModelOptions, source: Source) -> GapError:
    """The same error, with the remedies that a stream allows."""
    place = str(error).rpartition(" is missing")[0]
    remedy = 'missing="drop_samples" or "drop_features"'
    if options.missing == "mean":
        return GapError(
            f'{place} is missing, and missing="mean" cannot be right on a stream: the mean is '
            f"known only at the end. Use fit on a file or array, or {remedy}"
        )
    return GapError(
        f"{place} is missing (NaN or masked), though other samples have that feature. "
        f"Mend the batch, or make the model with {remedy}{source.gap_note}"
    )


def _add_source(
    draft: Fitted, scan: RowScan, options: ModelOptions, run: RunOptions, space: Workspace
) -> None:
    """A batch in memory is added where it lies. Anything larger takes a planned pass."""
    source, state = scan.source, draft.state
    assert state is not None
    if source.shape[0] == 0:
        return
    if state.fit:
        state.fit.levels = scan.levels  # which begin with those that it has
    if source.in_memory and source.stored_values <= BATCH_VALUES and run.checkpoint is None:
        rows = source.stored_rows
        for block in scan.blocks((0, rows), Limits(rows, rows), space, ReadCounts()):
            _add_block(state, block, run, space)
        if run.progress:
            with Progress(run.progress, source.shape[0]) as progress:
                progress.advance(source.shape[0])
    else:
        more, absent = _accumulate(state, draft.features, scan, options, run)
        state.merge(more)
        draft.absent_chunks += absent
    draft.model, draft.epsilon = None, max(draft.epsilon, source.rounding)


def _accumulate(
    state: Accumulator, features: Features, scan: RowScan, options: ModelOptions, run: RunOptions
) -> tuple[Accumulator, int]:
    """A pass into a new state like `state`, and the number of absent chunks that it met."""
    summary, settings = state.summary, solver_settings(state)
    solver, size = str(settings["solver"]), settings["sketch_size"]
    make: Callable[[], Covariance | LowRank] = Covariance
    if isinstance(summary, LowRank):
        make = partial(LowRank, size=summary.size, multiplier=summary.multiplier)
    # No result is computed yet, gaps cannot be filled, and the model's own state stays in memory.
    missing = "error" if options.missing == "mean" else options.missing
    planned = replace(options, n_components=1, sketch_size=size, missing=missing)
    problem = Problem(scan, features, planned, Machine.of(run, scan.source.portable), streamed=True)
    more, job = run_job(problem, run, lambda job: job.accumulate("rows", make), solver)
    if not np.isfinite(more.summary.squares).all():
        raise DataError(f"the squares of {scan.source.name} overflow float64; rescale the data")
    return more, job.runner.tally.absent_chunks


def with_rows(
    fitted: Fitted | None,
    data: Source | Batches,
    options: ModelOptions,
    reading: ReadOptions,
    run: RunOptions,
    space: Workspace,
) -> Fitted:
    """A model with the data's rows added. `fitted` stays as it is, whatever happens."""
    first = data.head if isinstance(data, Batches) else data
    if fitted:
        state = continuable(fitted, options, "take more rows").draft()
        state.summary = state.summary.continuable()
        kept = fitted.absent_chunks, fitted.design
        draft = Fitted(fitted.features, fitted.epsilon, fitted.model, state, *kept)
    else:
        draft = _begin(first, options, reading, run)
    if reading.absent == "mean":
        raise OptionError(
            'absent="mean" cannot be right while the mean is being fitted; use "zero"'
        )
    features, columns = draft.features, None
    if draft.state and draft.state.fit:
        whole, levels = first is data, draft.state.fit.levels
        columns = DesignColumns(run, reading, first, whole, draft.design, levels)
    for source, own in _batches(data, reading, run):
        steps = features.steps(source, options, features.chosen, reading.absent)
        scan = row_scan(source, steps, reading, options.missing, sample_weight=own.sample_weight)
        scan = columns.attach(scan) if columns else scan
        try:
            _add_source(draft, scan, options, own, space)
        except GapError as error:
            raise _on_a_stream(error, options, source) from None
    if columns:
        columns.finish()
    return draft


def _batches(
    data: Source | Batches, reading: ReadOptions, run: RunOptions
) -> Iterator[tuple[Source, RunOptions]]:
    """Each batch, with its own part of the weights."""
    if not isinstance(data, Batches):
        yield data, run
        return
    if run.checkpoint is not None:
        raise OptionError(
            "an iterable cannot be resumed from a checkpoint; call partial_fit on each batch, "
            "and save the model from time to time"
        )
    silent = replace(run, progress=False, sample_weight=None)
    with Progress(run.progress, None) as progress:
        for source, weights in with_weights(data, reading, run.sample_weight):
            yield source, silent if weights is None else replace(silent, sample_weight=weights)
            progress.advance(source.shape[0] or 0)


def solved(fitted: Fitted, options: ModelOptions) -> Model:
    """The results for the rows so far, which are kept until more arrive. The state is untouched."""
    if fitted.model is None:
        assert fitted.state is not None
        state = fitted.state.finished()
        scaling = Scaling.of(state, options, fitted.features.factor)
        scaling.check_finite()
        solver = cast(StreamSolver, SOLVERS[str(solver_settings(state)["solver"])])
        spectrum = solver.spectrum(state.summary.continuable(), scaling, options)
        features, epsilon, absent = fitted.features, fitted.epsilon, fitted.absent_chunks
        fitted.model = Model.of(spectrum, scaling, features, options, epsilon, 1.0, absent)
    return fitted.model
