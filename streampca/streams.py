"""Continuing a model: with more rows, or with other models."""

import copy
import math
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

import numpy as np

from .errors import DataError, GapError, OptionError
from .execution.budgets import COMPILED_WORK
from .execution.machine import Machine, blas_threads
from .execution.scans import RowScan
from .features import Features
from .fitting import Fitted, row_scan, run_job
from .io.arrays import MemoryArray, Tally
from .io.parts import DensePart, Limits
from .io.source import Source
from .kernels.blocks import Block
from .kernels.workspace import Workspace
from .model import Model
from .options import ModelOptions, ReadOptions, RunOptions
from .planning import check_width, choose_for_stream
from .preprocessing import Steps
from .scaling import Scaling
from .solvers import covariance, incremental
from .solvers.job import BLAS_PRODUCT, Problem
from .summaries.accumulator import Accumulator
from .summaries.covariance import Covariance
from .summaries.low_rank import LowRank
from .summaries.moments import Variances

BATCH_VALUES = 2**23  # a larger array is read like a file, a block at a time


def begin(source: Source, options: ModelOptions, run: RunOptions) -> Fitted:
    """An empty model for streams like `source`."""
    machine = Machine.of(run, portable=False)
    check_width(source.shape[1], machine)
    features = Features.of(source, options.features, options.feature_factor)
    if options.count(features.width) > features.width:
        raise OptionError(
            f"n_components={options.n_components} is more than the {features.width} features"
        )
    summary: Variances = Covariance()
    if choose_for_stream(options, features.width, machine)[0] == "incremental":
        summary = LowRank(
            size=incremental.sketch_size(options, features.width), multiplier=features.factor
        )
    return Fitted(features, 0.0, state=Accumulator(summary, options.missing))


def continuable(fitted: Fitted, options: ModelOptions, action: str) -> Accumulator:
    if fitted.state:
        return fitted.state
    assert fitted.model is not None
    solver = fitted.model.info.solver
    if solver in ("krylov", "gram"):
        reason = (
            f'the {solver} solver keeps no state. Fit with solver="covariance" or "incremental"'
        )
    elif options.clip:
        reason = "clip depends on the mean and scale of all the rows"
    else:
        reason = (
            "it has no state: it was saved with state=False, or its gaps were filled or its "
            "truncated SVD was scaled with moments that more rows would change"
        )
    raise OptionError(f"this model cannot {action}, because {reason}")


def _solver(state: Accumulator) -> str:
    return "incremental" if isinstance(state.summary, LowRank) else "covariance"


def _is_small_batch(source: Source) -> bool:
    part = source.parts[0] if len(source.parts) == 1 else None
    return (
        isinstance(part, DensePart)
        and isinstance(part.array, MemoryArray)
        and source.stored_values <= BATCH_VALUES
    )


def add_block(fitted: Fitted, block: Block, run: RunOptions, space: Workspace) -> None:
    """Add dense rows in place. The checks come before any change."""
    state = fitted.state
    assert state is not None
    rows, width = block.data.shape
    if state.will_multiply(rows, width):
        space.threads = Machine.of(run, portable=False).cores
        # A stream that has come this far is likely to go on for long enough to repay numba.
        space.compiled = (state.rows + rows) * width * min(
            width, 1024
        ) * BLAS_PRODUCT > COMPILED_WORK / 8
        blas = (
            1 if _solver(state) == "covariance" and (space.tiled or width <= 256) else space.threads
        )
        with blas_threads(blas):
            state.update(block, space)
    else:
        state.update(block, space)
    fitted.model = None


def add_source(
    fitted: Fitted,
    source: Source,
    options: ModelOptions,
    reading: ReadOptions,
    run: RunOptions,
    space: Workspace,
) -> None:
    """Add any data. If it is rejected, the model is as it was."""
    state, features = continuable(fitted, options, "take more rows"), fitted.features
    steps = Steps(options.preprocess, features.columns_in(source, features.chosen))
    scan = row_scan(source, steps, reading, run.sample_weight)
    try:
        if _is_small_batch(source) and run.checkpoint is None:
            rows = source.stored_rows
            # One block, and read to the end, before anything changes.
            for block in (
                list(scan.blocks((0, rows), Limits(rows, rows), Workspace(), Tally()))
                if rows
                else ()
            ):
                add_block(fitted, block, run, space)
        elif source.shape[0] != 0:
            more, absent = _accumulate(fitted, scan, options, run)
            state.merge(more)
            fitted.model, fitted.absent_chunks = None, fitted.absent_chunks + absent
    except GapError as error:
        if options.missing != "mean":
            raise
        raise GapError(
            f'{str(error).partition(" is missing")[0]} is missing, and missing="mean" cannot be right on a stream: the mean '
            'is known only at the end. Use fit on a file or array, or missing="drop_samples" or "drop_features"'
        ) from None
    fitted.epsilon = max(fitted.epsilon, source.rounding)


def _accumulate(
    fitted: Fitted, scan: RowScan, options: ModelOptions, run: RunOptions
) -> tuple[Accumulator, int]:
    state = fitted.state
    assert state is not None
    summary = state.summary
    make = (
        partial(LowRank, size=summary.size, multiplier=summary.multiplier)
        if isinstance(summary, LowRank)
        else Covariance
    )
    machine = Machine.of(run, scan.source.portable)
    held = (
        8
        * fitted.features.width
        * (summary.size if isinstance(summary, LowRank) else fitted.features.width)
    )
    # No result is computed yet, gaps cannot be filled, and the model's own state stays in memory.
    planned = replace(
        options,
        n_components=1,
        sketch_size=getattr(summary, "size", None),
        missing="error" if options.missing == "mean" else options.missing,
    )
    problem = Problem(
        scan,
        fitted.features,
        planned,
        replace(machine, memory=machine.memory - held * bool(state.rows)),
    )
    more, job = run_job(problem, run, lambda job: job.accumulate("rows", make), _solver(state))
    return more, job.runner.tally.absent_chunks


def solve(fitted: Fitted, options: ModelOptions, space: Workspace) -> Model:
    assert fitted.state is not None
    state = fitted.state.finished(space)
    scaling = Scaling.of(state, options, fitted.features.factor)
    scaling.check_finite()
    if isinstance(state.summary, LowRank):
        spectrum = incremental.spectrum(state.summary, scaling, options)
    else:
        assert isinstance(state.summary, Covariance)
        spectrum = covariance.spectrum(state.summary, scaling, options)
    return Model.of(spectrum, scaling, fitted.features, options, fitted.epsilon).after_reading(
        1.0, fitted.absent_chunks
    )


_IRRELEVANT = (
    "features",
    "feature_factor",
    "solver",
    "tol",
    "max_passes",
    "random_state",
    "sketch_size",
)


def merge(models: Sequence[tuple[Fitted, ModelOptions]], weights: Sequence[float]) -> Fitted:
    (first, options), merged = models[0], None
    for number, ((fitted, theirs), weight) in enumerate(zip(models, weights, strict=True)):
        state = continuable(fitted, theirs, "be merged")
        for field in fields(ModelOptions):
            mine, other = getattr(options, field.name), getattr(theirs, field.name)
            if field.name not in _IRRELEVANT and mine != other:
                raise OptionError(
                    f"models 0 and {number} differ in {field.name}: {mine!r} and {other!r}"
                )
        if difference := first.features.difference(fitted.features):
            raise DataError(f"models 0 and {number} differ in {difference}")
        state = state.finished(Workspace())
        state.summary.scale_weights(weight)
        if merged is None:
            merged = state
            continue
        kinds = [(_solver(each), getattr(each.summary, "size", None)) for each in (merged, state)]
        for name, mine, other in zip(("solver", "sketch_size"), *kinds, strict=True):
            if mine != other:
                raise OptionError(f"models 0 and {number} differ in {name}: {mine!r} and {other!r}")
        merged.merge(state)
    epsilon, absent = max(f.epsilon for f, _ in models), sum(f.absent_chunks for f, _ in models)
    return Fitted(copy.deepcopy(first.features), epsilon, None, merged, absent)


def checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    values = [1.0] * count if weights is None else [float(weight) for weight in np.ravel(weights)]
    if (
        len(values) != count
        or not all(math.isfinite(v) and v >= 0 for v in values)
        or not any(values)
    ):
        raise OptionError(
            f"weights={weights!r} must be {count} finite numbers, none negative and not all zero"
        )
    return values
