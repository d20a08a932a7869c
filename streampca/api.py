"""The top-level functions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Unpack

import numpy as np

from .errors import DataError, OptionError
from .estimator import StreamingPCA
from .model.variability import choose_variable
from .options import (
    MEDIAN_TOTAL,
    AllKeywords,
    Components,
    Data,
    ModelOptions,
    PassKeywords,
    ReadKeywords,
    StatsKeywords,
    Step,
    documented,
    pick,
    split_call,
)
from .passes import by_variant
from .passes.machine import Machine
from .passes.medians import refuse_median, with_medians
from .passes.progress import Progress
from .passes.runner import Runner
from .solvers.job import Problem
from .solvers.planning import Plan, check_width, plan_of
from .solvers.running import define_problem
from .sources.batches import Batches
from .sources.building import Request, names_in
from .sources.designs import side_names
from .sources.features import Features
from .sources.opening import open_data, open_source
from .sources.side_columns import row_scan, with_weights
from .sources.source import Source
from .summaries.statistics import Statistics


@documented(ReadKeywords)
def open(data: Data, **options: Unpack[ReadKeywords]) -> Source | Batches:
    """Find the matrix in some data, reading no more than its description.

    Parameters
    ----------
    data : path, URL, glob, array, data frame, Dask collection, Source, list or iterable
        n samples of d features, dense or sparse. A list is stacked by samples, and an
        iterable of batches is read once.
    {options}

    Returns
    -------
    Source or Batches
        It has `shape`, `sample_shape`, `feature_shape` and `feature_names`, holds no file
        open, and goes wherever data goes.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> streampca.open(np.zeros((100, 8, 4)), sample_axes=0).shape
    (100, 32)
    """
    return open_data(data, Request(split_call(options, ReadKeywords)[0], column_allowed=True))


@documented(AllKeywords, "n_components")
def fit(
    data: Data, n_components: Components = "auto", **options: Unpack[AllKeywords]
) -> StreamingPCA:
    """The PCA of a file, array, Dask collection or iterable of batches, in bounded memory.

    Parameters
    ----------
    data : path, URL, glob, array, data frame, Dask collection, Source, list or iterable
        n samples of d features, dense or sparse. A list is stacked by samples, and an
        iterable of batches is read once.
    {options}

    Returns
    -------
    StreamingPCA
        The fitted model, with `components_` (k, d), `explained_variance_` (k,), `transform`
        and `save`. Its `info_` says how it was computed.

    Notes
    -----
    Data that can be read again gets an exact answer unless you ask for the incremental
    solver. The covariance solver usually makes one pass and holds d × d numbers, gram makes
    two and holds n × n, and krylov makes several and holds a multiple of k × d. A stream that
    is too wide for a covariance is truncated, within `info_.variance_error_bound`.
    `streampca.plan` gives the passes and memory beforehand, and a job that cannot stay under
    `memory` raises `MemoryLimitError`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> pca = streampca.fit(X, 3, memory="1GB")
    >>> pca.components_.shape, pca.transform(X).shape
    ((3, 20), (1000, 3))
    >>> np.allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[:-4:-1])
    True
    """
    reading, run = split_call(options, AllKeywords)
    own = pick(options, ModelOptions)
    for name in own.keys() & {"groups", "covariates"}:
        if not isinstance(own[name], str) and (name == "groups" or not names_in(own[name])):
            # Samples' values, which a model does not keep.
            del own[name]
    pca = StreamingPCA(n_components, **own)
    return pca._fit(open_data(data, Request(reading, sides=side_names(run))), reading, run)


@documented(AllKeywords, "n_components")
def plan(data: Data, n_components: Components = "auto", **options: Unpack[AllKeywords]) -> Plan:
    """What `fit` would do: its solver and why, its passes and its memory. Makes no pass.

    Parameters
    ----------
    data : path, URL, glob, array, data frame, Dask collection, Source, list or iterable
        n samples of d features, dense or sparse. A list is stacked by samples, and an
        iterable of batches is read once.
    {options}

    Returns
    -------
    Plan
        It prints as a table. Open an iterator with `streampca.open` first, so that it loses
        no batch.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> streampca.plan(X, 3).solver
    'covariance'
    """
    reading, run = split_call(options, AllKeywords)
    model = ModelOptions(n_components, **pick(options, ModelOptions))
    opened = open_data(data, Request(reading, sides=side_names(run)))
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
    """Each feature's statistics, over the values that are not missing.

    Attributes
    ----------
    mean, var : ndarray (d,)
        Weighted, and `var` follows `ddof`. NaN for a feature with too few values.
    min, max : ndarray (d,)
        NaN for a feature without values.
    n_nonzero, n_missing : ndarray (d,)
        Counts of rows, leaving out those of weight zero.
    n_samples : int
        The number of rows.
    feature_shape : tuple of int
        The axes that were flattened into d.
    feature_names : ndarray (d,) or None
        The names, if the data has any.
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


@documented(StatsKeywords)
def stats(data: Data, **options: Unpack[StatsKeywords]) -> Stats:
    """Each feature's mean, variance, range and counts after `preprocess`, in one pass.

    Parameters
    ----------
    data : path, URL, glob, array, data frame, Dask collection, Source, list or iterable
        n samples of d features, dense or sparse. A list is stacked by samples, and an
        iterable of batches is read once.
    {options}

    Returns
    -------
    Stats
        Arrays of shape (d,). Missing values are skipped, and memory does not grow with n.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> np.allclose(streampca.stats(X).var, X.var(axis=0, ddof=1))
    True
    """
    reading, run = split_call(options, StatsKeywords)
    model = ModelOptions(**pick(options, ModelOptions))
    opened = open_data(data, Request(reading, column_allowed=True, sides=side_names(run)))
    first = opened.head if isinstance(opened, Batches) else opened
    check_width(first.shape[1], Machine.of(run, portable=False))
    if isinstance(opened, Batches):
        refuse_median(model.preprocess)
    features, total = Features.of(first, None, None), Statistics()
    pieces: Iterable[tuple[Source, Data]] = (
        with_weights(opened, reading, run.sample_weight)
        if isinstance(opened, Batches)
        else [(opened, run.sample_weight)]
    )
    with Progress(run.progress, opened.shape[0]) as progress:
        for source, weights in pieces:
            steps = features.steps(source, model, None)
            scan = row_scan(source, steps, reading, "error", sample_weight=weights)
            machine = Machine.of(run, source.portable)
            runner = Runner(machine, progress, single_pass=MEDIAN_TOTAL not in model.preprocess)
            steps.preprocess = with_medians(scan, runner)
            if not (found := by_variant.statistics(runner, scan)):
                budget = Problem(scan, features, model, machine).survey_budget(48)
                found = runner.fold("stats", scan, Statistics, budget)
            total.merge(found)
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


@documented(PassKeywords)
def variable_features(
    data: Data,
    n: int,
    flavor: Literal["seurat", "seurat_v3"] = "seurat",
    groups: Data = None,
    preprocess: Step | Sequence[Step] | None = None,
    **options: Unpack[PassKeywords],
) -> np.ndarray:
    """The genes that vary most for their abundance: scanpy's `highly_variable`, out of core.

    Parameters
    ----------
    data : anything that `streampca.fit` takes, except an iterator
        Cells × d genes, dense or sparse, with no negative or missing value.
    n : int
        How many to choose, as scanpy's `n_top_genes`.
    flavor : {"seurat", "seurat_v3"}, default "seurat"
        "seurat" takes data that is normalised and logged, or that `preprocess` makes so, in one
        pass. "seurat_v3" takes raw counts, in two passes, and needs scikit-misc.
    groups : 1-D data or the name of a column, optional
        Each cell's batch, as scanpy's `batch`. Genes are ranked within each batch.
    preprocess : step or list of steps, optional
        As for `fit`, such as [{"normalize_total": "median"}, "log1p"].
    {options}

    Returns
    -------
    ndarray of bool (d,)
        For `fit`'s `features`. As in scanpy, "seurat" without `groups` also takes the genes that
        tie with the last, and never one that is constant.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> rng = np.random.default_rng(0)
    >>> counts = rng.poisson(rng.lognormal(size=300), (1000, 300))
    >>> recipe = [{"normalize_total": "median"}, "log1p"]
    >>> genes = streampca.variable_features(counts, 50, preprocess=recipe)
    >>> int(streampca.fit(counts, 5, preprocess=recipe, features=genes).feature_mask_.sum())
    50
    """
    reading, run = split_call(options, PassKeywords)
    steps = ModelOptions(preprocess=preprocess).preprocess
    source = open_source(data, Request(reading))
    return choose_variable(source, n, flavor, groups, steps, reading, run)
