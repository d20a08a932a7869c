"""Least squares, from one pass of the covariance accumulator over [X, y]."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from .errors import OptionError
from .features import Features
from .fitting import pose, run_job
from .io.opening import Request, open_data, open_source
from .io.source import Source
from .kernels.eigen import leading_eigenpairs
from .mapping import Output, RowFunction, map_rows
from .model import ONE_PASS_RESOLUTION, Projection, rounding_variance, wanted
from .options import (
    AllKeywords,
    Components,
    FitKeywords,
    ModelOptions,
    PassKeywords,
    PathLike,
    ReadOptions,
    RunOptions,
    check_keywords,
    pick,
    split_call,
)
from .preprocessing import Steps
from .scaling import Scaling
from .solvers import covariance
from .summaries.accumulator import Accumulator
from .summaries.covariance import Covariance
from .summaries.moments import Moments

Array = np.ndarray

_MODEL_OPTIONS = ("center", "scale", "features", "preprocess", "missing")


@dataclass(frozen=True, eq=False, repr=False)
class Regression:
    """A linear model.

    Attributes
    ----------
    coef_ : (d,), or (targets, d) for a 2-D y; zero in unused features
    intercept_, r2_ : a float, or (targets,) for a 2-D y
    rank_ : how many directions of X the fit uses
    """

    coef_: Array
    intercept_: Any
    r2_: Any
    rank_: int
    n_samples_seen_: int
    _features: Features
    _options: ModelOptions
    _scaling: Scaling
    _level: Array  # the prediction at the centre of X

    def __repr__(self) -> str:
        return f"<streampca.Regression: {self.n_samples_seen_:,} samples, rank {self.rank_}, R² {np.round(self.r2_, 6)}>"

    def predict(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Any:
        """(n,) or (n, targets) predictions. Takes and returns what `StreamingPCA.transform` does."""
        reading, run = split_call(options, PassKeywords)
        features, scaling = self._features, self._scaling
        mask, used = features.widen(scaling.used, False), scaling.used
        basis = np.atleast_2d(self.coef_)[:, mask].T
        function = Projection(
            scaling.shift[used],
            scaling.remainder[used],
            scaling.var[used],
            basis,
            self._options.missing,
            self._level,
        )

        def steps_for(source: Source) -> Steps:
            columns = features.columns_in(source, None if mask.all() else np.flatnonzero(mask))
            return Steps(
                self._options.preprocess,
                columns,
                scaling.mean[used] if self._options.missing == "mean" else None,
            )

        opened = open_data(
            data, Request(reading, features.labels, column_allowed=features.total == 1)
        )
        rows = RowFunction(
            function, basis.shape[1], steps_for, "prediction", basis.size, self.coef_.ndim == 1
        )
        return map_rows(rows, opened, run, Output.of(out, overwrite, opened))


def _restricted(data: Accumulator, columns: slice) -> Accumulator:
    whole = data.summary
    assert isinstance(whole, Covariance)
    moments = Moments(
        whole.moments.shift[columns], whole.moments.remainder[columns], whole.moments.weight
    )
    summary = Covariance(moments, whole.squares[columns], whole.scatter[columns, columns])
    return replace(
        data, summary=summary, present=data.present[columns], ragged=data.ragged[columns]
    )


def _directions(
    data: Accumulator, scaling: Scaling, options: ModelOptions, epsilon: float
) -> tuple[Array, Array, Array]:
    """Eigenvalues, their directions in the features' own units (rows), and the directions left out as null."""
    assert isinstance(data.summary, Covariance)
    if options.n_components is None:
        # Rank is judged on unit-length columns, so that a feature's units do not decide it.
        lengths = np.sqrt(scaling.squares + scaling.uncentred**2)
        scaling = replace(scaling, multiplier=scaling.active / np.where(lengths > 0, lengths, 1))
    active = scaling.active
    count = (
        int(active.sum())
        if options.n_components is None or options.share
        else wanted(np.zeros(0), options, scaling)
    )
    values, vectors = leading_eigenpairs(
        covariance.scaled_scatter(data.summary, scaling, active), min(count, active.sum())
    )
    vectors = covariance.spread(vectors, active)
    floor = np.maximum(
        vectors**2 @ rounding_variance(scaling, epsilon) * scaling.weight,
        ONE_PASS_RESOLUTION * values[:1],
    )
    real = values > floor
    if options.n_components is not None:
        real[wanted(values, options, scaling) :] = False
    directions = vectors * scaling.multiplier
    return values[real], directions[real], directions[~real & (options.n_components is None)]


def regress(
    X: Any, y: Any, n_components: Components = None, **options: Unpack[AllKeywords]
) -> Regression:
    """Least squares of y on X with an intercept, in one pass and (d + targets)² memory.

    With `n_components`, y is regressed on X's leading components. Collinear features get the
    minimum-norm coefficients. Reading options apply to X; open y with `streampca.open` to give its own.
    Of the model's options it takes `center`, `scale`, `features`, `preprocess` and `missing`.
    """
    check_keywords(options, FitKeywords, *_MODEL_OPTIONS)
    model = ModelOptions(n_components, ddof=0, **pick(options, ModelOptions))
    if model.missing == "mean":
        raise OptionError('regress takes missing="drop_samples" or "drop_features", not "mean"')
    reading, run = (
        ReadOptions(**pick(options, ReadOptions)),
        RunOptions(**pick(options, RunOptions)),
    )
    source = open_source(X, Request(reading, column_allowed=True), "X")
    problem = pose(source, model, reading, run, y)
    targets, features = problem.scan.targets, problem.features
    assert targets is not None
    data, _ = run_job(problem, run, lambda job: job.accumulate("scatter", Covariance), "covariance")
    inputs, outputs = (
        _restricted(data, slice(features.width)),
        _restricted(data, slice(features.width, None)),
    )
    scaling, of_y = (
        Scaling.of(inputs, model, None),
        Scaling.of(outputs, ModelOptions(None, center=model.center, ddof=0), None),
    )
    scaling.check_finite()
    cross = data.summary.scatter[: features.width, features.width :] + np.outer(
        scaling.uncentred, of_y.uncentred
    )
    values, directions, null = _directions(inputs, scaling, model, source.rounding)
    along = directions @ cross
    coef = directions.T @ (along / values[:, None])
    if len(null):
        basis = np.linalg.qr(null.T)[0]
        coef -= basis @ (basis.T @ coef)
    left = np.maximum(
        of_y.squares + of_y.uncentred**2 - (along**2 / values[:, None]).sum(axis=0), 0
    )
    r2 = 1 - left / np.where(of_y.squares > 0, of_y.squares, 1)
    level = of_y.shift + of_y.remainder
    intercept, coef = level - (scaling.shift + scaling.remainder) @ coef, features.widen(coef.T, 0)
    if not targets.feature_shape:
        coef, intercept, r2 = coef[0], float(intercept[0]), float(r2[0])
    return Regression(
        coef, intercept, r2, len(values), scaling.rows, features, model, scaling, level
    )
