"""What a fitted model can still tell without another read."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..errors import OptionError
from ..options import Data, ModelOptions
from ..solvers.covariance import scaled_scatter
from ..solvers.scaling import Scaling
from ..solvers.spectrum import ONE_PASS_RESOLUTION
from ..summaries.accumulator import Accumulator
from ..summaries.covariance import Covariance
from ..summaries.low_rank import LowRank
from .fitting import Fitted
from .results import Model
from .streams import solved

Array = np.ndarray

FLOAT32_RESOLUTION = 1e-7  # of λ₁


def _is_exact(state: Accumulator | None) -> bool:
    """Whether a state holds the whole scatter of the unscaled data."""
    if state is None or not isinstance(summary := state.summary, LowRank):
        return state is not None
    keeps_all = not summary.size or summary.size >= len(summary.squares)
    return keeps_all and (summary.multiplier is None or bool(summary.multiplier[state.used].all()))


def _count_within(model: Model, options: ModelOptions) -> int | None:
    """How many components the options ask for, if the model has that many."""
    most = options.count(model.available)
    if options.share:
        most = min(
            most, int(model.explained_variance_ratio.cumsum().searchsorted(options.share)) + 1
        )
    return most if most <= len(model.components) else None


def with_options(
    fitted: Fitted, old: ModelOptions, changes: Mapping[str, Data]
) -> tuple[Fitted, ModelOptions]:
    """`fitted.state`, if any, must be a finished copy."""
    new, state = replace(old, **changes), fitted.state
    pairs = ((name, getattr(old, name), getattr(new, name)) for name in changes)
    changed = {name for name, a, b in pairs if not np.array_equal(a, b)} - {
        "n_components",
        "whiten",
    }
    if fitted.model and not changed and (count := _count_within(fitted.model, new)):
        model = fitted.model.leading(count, new.whiten, fitted.epsilon)
        return replace(fitted, model=model), new
    rescalable = _is_exact(state) and (old.scale == "poisson") == (new.scale == "poisson")
    if state is None or changed - ({"scale", "ddof", "feature_factor"} if rescalable else set()):
        what = min(changed, default=f"n_components={new.n_components!r}")
        raise OptionError(
            f"this model does not hold what {what} needs, so a new fit is needed. A model that "
            "has the exact state of the covariance solver can change n_components, whiten, scale, "
            'ddof and feature_factor (but not to or from scale="poisson"); any other can drop '
            "components and change whiten"
        )
    features = fitted.features
    if "feature_factor" in changed:
        features = features.with_factor(new.feature_factor)
    again = replace(fitted, features=features, model=None)
    model = solved(again, new)
    passes = fitted.model.info.passes if fitted.model else model.info.passes
    again.model = replace(model, info=replace(model.info, passes=passes))
    return again, new


def _known_noise_threshold(ratio: float) -> float:
    """λ*(β)² of Gavish and Donoho (2014), in units of the longer side × the noise's variance."""
    return 2 * (ratio + 1) + 8 * ratio / (ratio + 1 + np.sqrt(ratio**2 + 14 * ratio + 1))


def _marchenko_pastur_median(ratio: float) -> float:
    angles = (np.arange(20_000) + 0.5) * (np.pi / 20_000)
    values = 1 + ratio - 2 * np.sqrt(ratio) * np.cos(angles)
    density = np.sin(angles) ** 2 / values
    return float(np.interp(density.sum() / 2, density.cumsum() - density / 2, values))


def _all_squares(state: Accumulator, scaling: Scaling) -> Array:
    """Every squared singular value, largest first."""
    summary = state.summary
    if isinstance(summary, Covariance):
        return np.linalg.eigvalsh(scaled_scatter(summary, scaling, scaling.active))[::-1]
    assert isinstance(summary, LowRank)
    rows = np.vstack([summary.unscaled(), scaling.uncentred]) * scaling.multiplier
    return np.linalg.svd(rows, compute_uv=False) ** 2


def estimate_rank(fitted: Fitted, options: ModelOptions) -> int:
    model, state = solved(fitted, options), fitted.state
    energy = (model.var + (not options.center) * model.mean**2) * model.multiplier**2
    rows = model.n_samples_seen - max(options.center, model.effects.count if model.effects else 0)
    short, long = sorted((rows, int(np.count_nonzero(energy > 0))))
    squares = model.singular_values**2
    if short < 1 or not squares[0]:
        return 0
    single = model.info.precision == "float32"
    floor = (FLOAT32_RESOLUTION if single else ONE_PASS_RESOLUTION) * squares[0]
    threshold = _known_noise_threshold(short / long)
    if state and _is_exact(state) and len(squares) < short:
        squares = _all_squares(state, Scaling.of(state, options, fitted.features.factor))
    if len(squares) >= short:
        noise = np.median(squares[:short]) / _marchenko_pastur_median(short / long)
        return int((squares > max(threshold * noise, floor)).sum())
    # The median is unknown, so the noise is what each number of components leaves.
    ranks = np.arange(1, len(squares) + 1)
    left = squares[0] / model.explained_variance_ratio[0] - squares.cumsum()
    noise = long * left / ((short - ranks) * (long - ranks))
    above = squares > np.maximum(threshold * noise, floor)
    if above[-1] and left[-1] > floor:
        raise OptionError(
            f"all {len(squares)} components stand above the noise, so the rank may be higher; "
            "fit more of them"
        )
    return int(ranks[above].max(initial=0))
