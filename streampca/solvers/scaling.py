"""From accumulated moments to the centre and scale of the space in which PCA is done."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..errors import DataError, NotFittedError, OptionError, ReadError
from ..kernels.effects import Effects
from ..kernels.workspace import quiet
from ..options import ModelOptions
from ..summaries.accumulator import Accumulator

Array = np.ndarray

EXPLAINED = 1e-24  # residual squares below this share of the explained ones are only rounding


class TooFewRowsError(NotFittedError, DataError):
    """There are not enough rows for the variances or components asked for."""


def _checked_factor(factor: Array | None, used: Array) -> Array | float:
    if factor is None:
        return 1.0
    if (lacking := np.isnan(factor) & used).any():
        raise OptionError(
            f"feature_factor is NaN for {lacking.sum()} features that have values, first at "
            f"position {lacking.argmax()} of those selected; it must be finite there. Leave them "
            "out with `features`. For √cos(latitude), clip the cosine at 0: rounding makes it "
            "negative at the poles"
        )
    return np.nan_to_num(factor)


def feature_scale(kind: bool | str, mean: Array, var: Array) -> Array:
    """What each feature is divided by. A constant one gets 1."""
    if kind == "binomial":
        if len(outside := mean[(mean < 0) | (mean > 2)]):
            raise DataError(
                f'scale="binomial" needs allele counts from 0 to 2, but a feature has the mean '
                f"{outside[0]:.4g}. If a value such as -1 or 9 marks gaps, give missing_values"
            )
        var = np.where(var > 0, mean * (1 - mean / 2), 0)
    return np.sqrt(np.where(var > 0, var, 1)) if kind else np.ones(len(var))


def check_size(options: ModelOptions, rows: int, divisor: float, width: int) -> None:
    if not rows or not divisor > 0:
        counted = not rows or divisor == rows - options.ddof
        total = f"{rows} usable rows" if counted else f"too few rows of any weight among {rows}"
        raise TooFewRowsError(f"there are {total}; variances need more than ddof={options.ddof:g}")
    count = options.count(min(rows, width))
    if count > min(rows, width):
        error = OptionError if count > width else TooFewRowsError
        raise error(
            f"n_components={count} is more than the {min(rows, width)} that {rows} samples of "
            f"{width} usable features have; ask for fewer"
        )


@dataclass(eq=False)
class Scaling:
    """The scaled space is (x - shift - remainder) * multiplier, over the chosen features.

    `mean`, `var` and `scale` are from before clipping; the centre and `squares` from after.
    """

    rows: int
    weight: float
    divisor: float  # of the variances
    used: Array
    mean: Array
    var: Array
    scale: Array
    multiplier: Array
    shift: Array
    remainder: Array
    uncentred: Array  # a row to add to the scatter, which is zero unless `center` is off
    squares: Array
    empty_rows: int = 0
    dropped_rows: int = 0
    absent_features: int = 0
    bounds: Array | None = None
    effects: Effects | None = None  # that x is the residual of

    @classmethod
    def of(
        cls,
        data: Accumulator,
        options: ModelOptions,
        factor: Array | None,
        unclipped: Scaling | None = None,
        effects: Effects | None = None,
    ) -> Scaling:
        moments = data.summary.moments.recentred()
        used = data.used if data.rows else np.zeros(0, bool)
        weight, divisor = float(moments.weight), float(moments.divisor(options.ddof))
        if data.rows and not used.any():
            raise DataError(
                'every feature has gaps, so missing="drop_features" leaves none; try missing="mean"'
            )
        if not data.rows and data.dropped_rows:
            raise TooFewRowsError(
                'every sample has gaps, so missing="drop_samples" leaves none; try missing="mean"'
            )
        check_size(options, data.rows, divisor, int(np.count_nonzero(used)))
        squares = np.where(used, np.maximum(data.summary.squares, 0), 0)
        mean = np.where(used, moments.mean, 0)
        if effects := data.fit.effects() if data.fit else effects:
            varies = squares > EXPLAINED * effects.explained
            squares, mean = squares * varies, mean * varies
        var = squares / divisor
        if data.totals is None:
            scale = feature_scale(
                options.scale, mean + effects.shift * used if effects else mean, var
            )
        else:
            scale = np.sqrt(np.where(data.totals > 0, data.totals, 1))
        centred = used & options.center
        scaling = cls(
            rows=data.rows,
            weight=weight,
            divisor=divisor,
            used=used,
            mean=mean,
            var=var,
            scale=scale,
            multiplier=used / scale * _checked_factor(factor, used),
            shift=np.where(centred, moments.shift, 0),
            remainder=np.where(centred, moments.remainder, 0),
            uncentred=np.where(centred, 0, np.sqrt(weight) * mean),
            squares=squares,
            empty_rows=data.empty_rows,
            dropped_rows=data.dropped_rows,
            absent_features=len(used) - int(np.count_nonzero(data.present)),
            effects=effects,
        )
        if unclipped:
            kept = ("mean", "var", "scale", "multiplier", "bounds")
            return replace(scaling, **{name: getattr(unclipped, name) for name in kept})
        if options.clip:
            reach = np.where(used, options.clip * scale, np.inf) * np.array([[-1], [1]])
            return replace(scaling, bounds=scaling.shift + scaling.remainder + reach)
        return scaling

    @cached_property
    def available(self) -> int:
        """How many components there are."""
        return min(self.rows, int(np.count_nonzero(self.used)))

    @cached_property
    def energy(self) -> Array:
        """The diagonal of the scatter in the scaled space."""
        with quiet():
            return (self.squares + self.uncentred**2) * self.multiplier**2

    @cached_property
    def active(self) -> Array:
        """The features that can have a loading."""
        return self.energy > 0

    def check_finite(self) -> None:
        if not np.isfinite(self.energy.sum()):
            raise DataError(
                "the values are so large that their squares overflow float64; rescale the data"
            )

    def check_same_data(self, later: Scaling, name: str) -> None:
        """Two passes must have seen the same rows, whatever the files' time stamps say."""
        same = self.rows == later.rows and np.array_equal(self.used, later.used)
        if same and (self.bounds is None or later.bounds is None):
            moved = (self.shift - later.shift) + (self.remainder - later.remainder)
            moved += (self.uncentred - later.uncentred) / np.sqrt(self.weight)
            slack = 1e-6 * np.sqrt(self.squares / self.weight) + 1e-12 * np.abs(self.mean)
            same_mean = bool((np.abs(moved) <= slack + 1e-300).all())
            same = same_mean and np.allclose(self.squares, later.squares, 1e-3, 1e-30)
        if not same:
            raise ReadError(f"{name} changed between two passes over it; run the call again")
