"""The top-level functions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from .errors import DataError, OptionError
from .estimator import StreamingPCA
from .options import (
    AllKeywords,
    Components,
    ModelOptions,
    ReadKeywords,
    StatsKeywords,
    check_keywords,
    pick,
    split_call,
)
from .passes.machine import Machine
from .passes.progress import Progress
from .passes.runner import Runner
from .solvers.job import Problem
from .solvers.planning import Plan, check_width, plan_of
from .solvers.running import define_problem
from .sources.batches import Batches
from .sources.building import Request
from .sources.features import Features
from .sources.opening import open_data
from .sources.side_columns import row_scan, with_weights
from .sources.source import Source
from .summaries.statistics import Statistics


def open(data: Any, **options: Unpack[ReadKeywords]) -> Source | Batches:
    """Find the matrix in some data, reading no more than its description.

    The result has `shape`, `sample_shape`, `feature_shape` and `feature_names`, holds no file
    open, and goes wherever data goes.
    """
    return open_data(data, Request(split_call(options, ReadKeywords)[0], column_allowed=True))


def fit(
    data: Any, n_components: Components = "auto", **options: Unpack[AllKeywords]
) -> StreamingPCA:
    """The PCA of a file, array, Dask collection or iterable of batches, in bounded memory.

    Takes the options of the model, of the reading and of the run; see `StreamingPCA`.
    """
    check_keywords(options, AllKeywords)
    model = pick(options, ModelOptions)
    rest: dict[str, Any] = {name: value for name, value in options.items() if name not in model}
    return StreamingPCA(n_components, **model).fit(data, **rest)


def plan(data: Any, n_components: Components = "auto", **options: Unpack[AllKeywords]) -> Plan:
    """What `fit` would do: its solver and why, its passes and its memory. Makes no pass."""
    reading, run = split_call(options, AllKeywords)
    model = ModelOptions(n_components, **pick(options, ModelOptions))
    opened = open_data(data, Request(reading))
    if isinstance(opened, Source):
        return plan_of(define_problem(opened, model, reading, run))
    if isinstance(data, Iterator):
        raise OptionError(
            "planning looks at the first batch, which an iterator would then have lost; "
            "use batches = streampca.open(iterator), and give that to both plan and fit"
        )
    first = plan_of(define_problem(opened.head, model, reading, run, streamed=True))
    return replace(first, data="an iterable of batches", shape=opened.shape)


@dataclass(frozen=True, eq=False)
class Stats:
    """Arrays of shape (d,), over the values that are not missing; NaN for a feature without any.

    Weights apply to `mean` and `var`. The counts are of rows, leaving out those of weight zero.
    """

    mean: np.ndarray
    var: np.ndarray
    min: np.ndarray
    max: np.ndarray
    n_nonzero: np.ndarray
    n_missing: np.ndarray
    n_samples: int
    feature_shape: tuple[int, ...]
    feature_names: np.ndarray | None


def stats(data: Any, **options: Unpack[StatsKeywords]) -> Stats:
    """Each feature's mean, variance, range and counts after `preprocess`, in one pass."""
    reading, run = split_call(options, StatsKeywords)
    model = ModelOptions(**pick(options, ModelOptions))
    opened = open_data(data, Request(reading, column_allowed=True))
    first = opened.head if isinstance(opened, Batches) else opened
    check_width(first.shape[1], Machine.of(run, portable=False))
    features, total = Features.of(first, None, None), Statistics()
    pieces: Iterable[tuple[Source, Any]] = (
        with_weights(opened, reading, run.sample_weight)
        if isinstance(opened, Batches)
        else [(opened, run.sample_weight)]
    )
    with Progress(run.progress, opened.shape[0]) as progress:
        for source, weights in pieces:
            steps = features.steps(source, model.preprocess, None)
            scan = row_scan(source, steps, reading, "error", sample_weight=weights)
            machine = Machine.of(run, source.portable)
            budget = Problem(scan, features, model, machine).survey_budget(48)
            runner = Runner(machine, progress, single_pass=True)
            total.merge(runner.fold("stats", scan, Statistics, budget))
    if not len(total.low):
        raise DataError(f"{first.name} has no rows{' of positive weight' * bool(total.rows)}")
    moments = total.variances.moments
    spare = moments.divisor(model.ddof)
    return Stats(
        mean=np.where(np.greater(moments.weight, 0), moments.mean, np.nan),
        var=np.maximum(total.variances.squares, 0) / np.where(spare > 0, spare, np.nan),
        min=total.low,
        max=total.high,
        n_nonzero=total.nonzero,
        n_missing=total.missing,
        n_samples=total.rows,
        feature_shape=first.feature_shape,
        feature_names=features.names,
    )
