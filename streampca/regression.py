"""Least squares, from one pass of the covariance accumulator over [X, y]."""

from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np

from .errors import DataError, OptionError
from .kernels.dense import read_only
from .kernels.eigen import leading_eigenpairs
from .model.projections import Projection
from .model.results import rounding_variance
from .options import (
    AllKeywords,
    Components,
    Data,
    ModelOptions,
    PassKeywords,
    PathLike,
    RegressKeywords,
    documented,
    pick,
    split_call,
)
from .outputs.mapping import RowFunction, apply
from .solvers import covariance
from .solvers.running import define_problem, run_job
from .solvers.scaling import Scaling
from .solvers.spectrum import ONE_PASS_RESOLUTION, wanted
from .sources.building import Request
from .sources.designs import side_names
from .sources.features import Features
from .sources.opening import open_source
from .sources.scans import RowScan
from .sources.source import Source
from .summaries.accumulator import Accumulator
from .summaries.covariance import Covariance

Array = np.ndarray

_MODEL_OPTIONS = ("center", "scale", "features", "preprocess", "missing")


@dataclass(frozen=True, eq=False, repr=False)
class Regression:
    """A linear model, as `streampca.regress` returns it.

    Attributes
    ----------
    coef_ : ndarray (d,), or (targets, d) for a 2-D y
        Zero in unused features.
    intercept_, r2_ : float, or ndarray (targets,) for a 2-D y
        The intercept, and R² on the fitted data.
    rank_ : int
        How many directions of X the fit uses.
    n_samples_seen_ : int
        The rows used.
    """

    coef_: Array
    intercept_: float | Array
    r2_: float | Array
    rank_: int
    n_samples_seen_: int
    _features: Features
    _options: ModelOptions
    _scaling: Scaling
    _level: Array  # the prediction at the centre of X

    def __repr__(self) -> str:
        r2 = f"{'mean ' * (np.size(self.r2_) > 1)}R² {np.mean(self.r2_):.6g}"
        return f"<streampca.Regression: {self.n_samples_seen_:,} samples, rank {self.rank_}, {r2}>"

    @documented(PassKeywords)
    def predict(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Data:
        """Predict y, in one pass.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        out : path, optional
            A .zarr, .h5, .npy, .nc, .parquet or .csv file to stream the result to, so that it need
            not fit in memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        {options}

        Returns
        -------
        ndarray, Dask array or Path
            The (n,) or (n, targets) predictions. A Dask input gives a lazy Dask array, and
            `out` gives its path.
        """
        features, scaling = self._features, self._scaling
        mask, used = features.widen(scaling.used, False), scaling.used
        basis = np.atleast_2d(self.coef_)[:, mask].T
        moments = scaling.shift[used], scaling.remainder[used], scaling.var[used]
        function = Projection(*moments, basis, self._options.missing, self._level)

        reading = split_call(options, PassKeywords)[0]

        def scan_for(source: Source) -> RowScan:
            needed = None if mask.all() else np.flatnonzero(mask)
            steps = features.steps(source, self._options, needed, reading.absent)
            if reading.absent == "mean" and len(absent := features.absent_in(source, needed)):
                steps.stand_ins = absent, scaling.mean[used][absent]
            return RowScan(source, steps)

        flat = self.coef_.ndim == 1
        rows = RowFunction(function, function.width, scan_for, "prediction", basis.size, flat)
        return apply(rows, data, features.labels, out, overwrite, options, features.total == 1)


def _restricted(data: Accumulator, columns: slice) -> Accumulator:
    whole = data.summary
    assert isinstance(whole, Covariance)
    shift, remainder = whole.moments.shift[columns], whole.moments.remainder[columns]
    moments = replace(whole.moments, shift=shift, remainder=remainder)
    summary = Covariance(moments, whole.squares[columns], whole.scatter[columns, columns])
    present, ragged = data.present[columns], data.ragged[columns]
    return replace(data, summary=summary, present=present, ragged=ragged)


def _shortest(coef: Array, null: Array, multiplier: Array, noise: float) -> Array:
    """`coef` less its part along `null`, whose rows are orthonormal in the scaled space.

    In the features' own units, the rounding in `null` would tie together features that are
    unrelated and of very different sizes. The reduced echelon form has true zeros there instead.
    """
    from scipy.linalg import qr, solve_triangular

    triangle, order = qr(null, mode="r", pivoting=True, overwrite_a=True)
    relations = solve_triangular(triangle[:, : len(null)], triangle)
    relations[np.abs(relations) < noise] = 0
    relations *= multiplier[order]
    basis = qr(relations.T, mode="economic", overwrite_a=True)[0]
    coef[order] -= basis @ (basis.T @ coef[order])
    return coef


def _solve(
    data: Accumulator, scaling: Scaling, cross: Array, options: ModelOptions, epsilon: float
) -> tuple[Array, Array, int]:
    """The (d, targets) coefficients, the sums of squares that they explain, and the rank."""
    assert isinstance(data.summary, Covariance)
    count, active = options.n_components, scaling.active
    size = int(active.sum())
    if count is None:
        # Rank is judged on unit-length columns, so that a feature's units do not decide it.
        lengths = np.sqrt(scaling.squares + scaling.uncentred**2)
        scaling = replace(scaling, multiplier=active / np.where(active, lengths, 1))
    elif not options.share:
        size = min(size, options.count(scaling.available))
    matrix = covariance.scaled_scatter(data.summary, scaling, active)
    values, vectors, _ = leading_eigenpairs(matrix, size)
    del matrix
    vectors = covariance.spread(vectors, active)
    rounding = vectors**2 @ rounding_variance(scaling, epsilon) * scaling.weight
    real = values > np.maximum(rounding, ONE_PASS_RESOLUTION * values[:1])
    if count is not None:
        real[wanted(values, options, scaling) :] = False
    values, directions, null = values[real], vectors[real] * scaling.multiplier, vectors[~real]
    del vectors
    along = directions @ cross
    steps = along / values[:, None]
    coef = directions.T @ steps
    if count is None and len(null) and len(values):
        noise = min(1e-14 * values[0] / values[-1], 1e-8)
        coef = _shortest(coef, null, scaling.multiplier, noise)
    return coef, (along * steps).sum(axis=0), len(values)


@documented(RegressKeywords, *_MODEL_OPTIONS)
def regress(
    X: Data, y: Data, n_components: Components = None, **options: Unpack[AllKeywords]
) -> Regression:
    """Least squares of y on X with an intercept, in one pass and (d + targets)² memory.

    Parameters
    ----------
    X : anything that `streampca.fit` takes, except an iterator
        n samples of d features. The options of reading apply to X.
    y : array, path or Source
        (n,) or (n, targets). Open it with `streampca.open` to give it options of its own.
    n_components : int, float or None, default None
        Regress on X's leading components: a count, or a share of the variance.
    {options}

    Returns
    -------
    Regression
        Collinear features get the minimum-norm coefficients.

    Notes
    -----
    `missing="mean"` is refused.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> model = streampca.regress(X, 2 * X[:, 0] + 1)
    >>> np.allclose([model.coef_[0], model.intercept_], [2, 1])
    True
    """
    reading, run = split_call(options, RegressKeywords, *_MODEL_OPTIONS)
    model = ModelOptions(n_components, ddof=0, **pick(options, ModelOptions))
    if model.missing == "mean":
        raise OptionError('regress takes missing="drop_samples" or "drop_features", not "mean"')
    if isinstance(model.scale, str):
        raise OptionError(f"regress takes scale=True or False, not {model.scale!r}")
    source = open_source(X, Request(reading, column_allowed=True, sides=side_names(run, y)), "X")
    problem = define_problem(source, model, reading, run, y=y)
    targets, features, width = problem.scan.sides.get("y"), problem.features, problem.features.width
    if targets is None:
        raise DataError("regress needs y: one or more targets for each sample of X")
    data, _ = run_job(problem, run, lambda job: job.accumulate("scatter", Covariance), "covariance")
    inputs, outputs = _restricted(data, slice(width)), _restricted(data, slice(width, None))
    of_x = Scaling.of(inputs, model, None)
    of_y = Scaling.of(outputs, ModelOptions(None, center=model.center, ddof=0), None)
    of_x.check_finite()
    of_y.check_finite()
    assert isinstance(data.summary, Covariance)
    cross = data.summary.scatter[:width, width:] + np.outer(of_x.uncentred, of_y.uncentred)
    coef, explained, rank = _solve(inputs, of_x, cross, model, source.rounding)
    unexplained = np.maximum(of_y.energy - explained, 0)
    # A constant target scores 1 if it is met and 0 if not, as in scikit-learn.
    r2 = 1 - np.divide(unexplained, of_y.squares, out=np.sign(unexplained), where=of_y.squares > 0)
    level = of_y.shift + of_y.remainder
    intercept = level - (of_x.shift + of_x.remainder) @ coef
    coef = read_only(features.widen(coef.T, 0))
    if not targets.feature_shape:
        coef, intercept, r2 = coef[0], float(intercept[0]), float(r2[0])
    return Regression(coef, intercept, r2, rank, of_x.rows, features, model, of_x, level)
