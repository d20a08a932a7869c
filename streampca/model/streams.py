"""Models of rows that arrive in batches, or in one small array."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError, GapError, OptionError
from ..formats.labels import Labels, numbered
from ..kernels import blocks
from ..kernels.blocks import Block
from ..kernels.workspace import Workspace, quiet
from ..options import ModelOptions, ReadOptions, RunOptions
from ..passes.budgets import COMPILED_WORK
from ..passes.machine import Machine, blas_threads
from ..passes.progress import Progress
from ..solvers import covariance, incremental
from ..solvers.job import BLAS_PRODUCT, Problem
from ..solvers.planning import check_width, choose_for_stream
from ..solvers.running import run_job
from ..solvers.scaling import Scaling, finite_factor
from ..sources.batches import Batches
from ..sources.features import Features
from ..sources.opening import PLAIN_ROUNDING, is_plain
from ..sources.scans import RowScan
from ..sources.side_columns import row_scan, with_weights
from ..sources.source import Source
from ..storage.arrays import ReadCounts
from ..storage.memory import MemoryArray
from ..storage.parts import Limits
from ..summaries.accumulator import Accumulator
from ..summaries.covariance import Covariance
from ..summaries.low_rank import LowRank
from ..summaries.moments import Variances
from .fitting import Fitted, detached
from .results import Model

BATCH_VALUES = 2**23  # a larger array is read like a file, a block at a time
SMALL_FIT_VALUES = 2**19
LARGEST_VALUE = 1e150

_DEFAULT_RUN = RunOptions()


def begin(source: Source, options: ModelOptions, run: RunOptions) -> Fitted:
    """An empty model for streams like `source`."""
    machine = Machine.of(run, portable=False)
    check_width(source.shape[1], machine)
    features = Features.of(source, options.features, options.feature_factor)
    count = options.count(features.width)
    if count > features.width:
        raise OptionError(f"n_components={count} is more than the {features.width} features")
    summary: Variances = Covariance()
    if choose_for_stream(options, features.width, machine)[0] == "incremental":
        size = incremental.sketch_size(options, features.width)
        if options.n_components == "auto" and count > size:
            raise OptionError(
                f'n_components="auto" is {count}, more than sketch_size={size}; give a count'
            )
        summary = LowRank(size=size, multiplier=finite_factor(features.factor))
    return Fitted(detached(features), 0.0, state=Accumulator(summary, options.missing))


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


def draft_of(fitted: Fitted | None, options: ModelOptions) -> Fitted | None:
    """A copy for the functions below to add rows to. If one of them fails, it is thrown away."""
    if fitted is None:
        return None
    state = continuable(fitted, options, "take more rows").draft()
    state.summary = state.summary.continuable()
    return Fitted(fitted.features, fitted.epsilon, fitted.model, state, fitted.absent_chunks)


def solver_settings(state: Accumulator) -> dict[str, Any]:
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
    single = isinstance(state.summary, Covariance) and (space.tiled or width <= 256)
    with blas_threads(1 if single else space.threads):
        state.update(block, space)


def takes_directly(data: Any, features: Features, options: ModelOptions) -> bool:
    """Whether a batch is a block as it stands."""
    untouched = features.chosen is None and not options.preprocess
    return untouched and is_plain(data, features.labels) and data.size <= BATCH_VALUES


def add_plain(fitted: Fitted, data: np.ndarray, options: ModelOptions, space: Workspace) -> None:
    """Add an array that it `takes_directly`, in place."""
    assert fitted.state is not None
    try:
        _add_block(fitted.state, Block(data, "the batch", range(len(data))), _DEFAULT_RUN, space)
    except GapError as error:
        raise _on_a_stream(error, options) from None
    fitted.model, fitted.epsilon = None, max(fitted.epsilon, PLAIN_ROUNDING[data.dtype])


def fit_directly(data: Any, options: ModelOptions) -> Fitted | None:
    """A small array's model, without the planning that would be most of its cost.

    None where that takes a full fit, which is also what words any error.
    """
    if not is_plain(data) or data.size > SMALL_FIT_VALUES or len(data) < data.shape[1]:
        return None
    stepwise = options.features is not None or options.feature_factor is not None
    if stepwise or options.preprocess or options.clip or options.solver != "auto":
        return None
    features = Features(Labels(data.shape[1:], (numbered(1),)))
    state = Accumulator(Covariance(), options.missing)
    fitted = Fitted(features, PLAIN_ROUNDING[data.dtype], state=state)
    with suppress(DataError, OptionError), quiet():
        state.update_once(Block(data, "the array", range(len(data))), Workspace())
        fitted.model = _model_of(state, fitted, options)
        if not covariance.needs_refining(fitted.model.explained_variance):
            return fitted
    return None


def _on_a_stream(error: GapError, options: ModelOptions) -> GapError:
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
        f"Mend the batch, or make the model with {remedy}"
    )


def _as_one_block(scan: RowScan, space: Workspace) -> Block | None:
    """A small batch in memory, which needs no planning."""
    source = scan.source
    held = len(source.parts) == 1 and all(isinstance(a, MemoryArray) for a in source.arrays)
    if not held or source.stored_values > BATCH_VALUES:
        return None
    rows = source.stored_rows
    block, *more = scan.blocks((0, rows), Limits(rows, rows), space, ReadCounts())
    whole = not more and (blocks.is_dense(block.data) or blocks.all_finite(block.data))
    return block if whole else None


def add_source(
    fitted: Fitted | None,
    source: Source,
    options: ModelOptions,
    reading: ReadOptions,
    run: RunOptions,
    space: Workspace,
) -> Fitted:
    """Add any data in place, or to a new model."""
    fitted = fitted or begin(source, options, run)
    state, features = continuable(fitted, options, "take more rows"), fitted.features
    steps = features.steps(source, options.preprocess, features.chosen)
    scan = row_scan(source, steps, reading, run.sample_weight, missing=options.missing)
    if source.shape[0] == 0:
        return fitted
    try:
        if run.checkpoint is None and (block := _as_one_block(scan, space)):
            with Progress(run.progress or False, len(block)) as progress:
                _add_block(state, block, run, space)
                fitted.model = None
                progress.advance(len(block))
        else:
            more, absent = _accumulate(state, features, scan, options, run)
            state.merge(more)
            fitted.model, fitted.absent_chunks = None, fitted.absent_chunks + absent
    except GapError as error:
        raise _on_a_stream(error, options) from None
    fitted.epsilon = max(fitted.epsilon, source.rounding)
    return fitted


def _accumulate(
    state: Accumulator, features: Features, scan: RowScan, options: ModelOptions, run: RunOptions
) -> tuple[Accumulator, int]:
    """A pass into a new state like `state`, and the number of absent chunks that it met."""
    summary, settings = state.summary, solver_settings(state)
    solver, size = settings["solver"], settings["sketch_size"]
    make: Any = Covariance
    if isinstance(summary, LowRank):
        make = partial(LowRank, size=summary.size, multiplier=summary.multiplier)
    # No result is computed yet, gaps cannot be filled, and the model's own state stays in memory.
    missing = "error" if options.missing == "mean" else options.missing
    planned = replace(options, n_components=1, sketch_size=size, missing=missing)
    machine = Machine.of(run, scan.source.portable)
    held = 2 * 8 * features.width * min(size or features.width, features.width) * bool(state.rows)
    problem = Problem(scan, features, planned, replace(machine, memory=machine.memory - held))
    more, job = run_job(problem, run, lambda job: job.accumulate("rows", make), solver)
    if not np.isfinite(more.summary.squares).all():
        raise DataError(f"the squares of {scan.source.name} overflow float64; rescale the data")
    return more, job.runner.tally.absent_chunks


def add_batches(
    fitted: Fitted | None,
    batches: Batches,
    options: ModelOptions,
    reading: ReadOptions,
    run: RunOptions,
    space: Workspace,
) -> Fitted:
    """Add all the batches in place, or to a new model."""
    if run.checkpoint is not None:
        raise OptionError(
            "an iterable cannot be resumed from a checkpoint; call partial_fit on each batch, "
            "and save the model from time to time"
        )
    with Progress(run.progress, None) as progress:
        for source, weights in with_weights(batches, reading, run.sample_weight):
            each = replace(run, progress=False, sample_weight=weights)
            fitted = add_source(fitted, source, options, reading, each, space)
            progress.advance(source.shape[0] or 0)
    assert fitted is not None  # an iterable without batches is refused as it is read
    return fitted


def solved(fitted: Fitted, options: ModelOptions) -> Model:
    """The results for the rows so far, which are kept until more arrive. The state is untouched."""
    if fitted.model is None:
        assert fitted.state is not None
        model = _model_of(fitted.state.finished(), fitted, options)
        fitted.model = model.after_reading(1.0, fitted.absent_chunks)
    return fitted.model


def _model_of(state: Accumulator, fitted: Fitted, options: ModelOptions) -> Model:
    scaling = Scaling.of(state, options, fitted.features.factor)
    scaling.check_finite()
    summary = state.summary.continuable()
    if isinstance(summary, LowRank):
        spectrum = incremental.spectrum(summary, scaling, options)
    else:
        assert isinstance(summary, Covariance)
        spectrum = covariance.spectrum(summary, scaling, options)
    return Model.of(spectrum, scaling, fitted.features, options, fitted.epsilon)
