"""Components in the data's units: each feature against each score of unit variance."""

import numpy as np

from ..errors import OptionError
from ..kernels.workspace import quiet
from ..model.results import Model
from ..options import ModelOptions

SCALINGS = ("covariance", "correlation")
FARTHEST_MEAN = 100  # standard deviations; beyond it, taking the mean out leaves too few digits
DOUBT = 0.02  # of a correlation, beyond which an entry is left blank
FAINTEST = 1e-11  # of the first score's spread; a feature with less is lost in rounding


def _check(scaling: object, options: ModelOptions) -> None:
    if not isinstance(scaling, str) or scaling not in SCALINGS:
        raise OptionError(f'scaling={scaling!r} must be None, "covariance" or "correlation"')
    for option, used in (("clip", options.clip), ('scale="poisson"', options.scale == "poisson")):
        if used:
            raise OptionError(
                f"a model with {option} does not hold the {scaling} of the data with its scores; "
                "fit without it, or leave `scaling` out"
            )


def _mean_row(model: Model) -> np.ndarray:
    """Without centring, the model is of the covariance plus this row's outer product."""
    mean = np.nan_to_num(model.mean) * model.multiplier
    centred = np.nansum(model.var * model.multiplier**2)
    ratio = model.explained_variance_ratio[0]
    added = max(0.0, model.explained_variance[0] / ratio - centred) if ratio else 0.0
    if added > FARTHEST_MEAN**2 * centred:
        raise OptionError(
            f"with center=False and a mean over {FARTHEST_MEAN} standard deviations from zero, "
            "the model does not resolve covariances; fit with center=True"
        )
    return mean * np.sqrt(added / (mean @ mean or 1))


def _unresolved(model: Model) -> np.ndarray:
    """The entries of features that weigh too little in the fit for their loadings to be known.

    An iterative solver's residual is spread over all the features, however faint they are.
    """
    spreads, sizes = np.sqrt(model.var) * abs(model.multiplier), np.sqrt(model.explained_variance)
    faint = spreads < FAINTEST * sizes[0]
    if (residuals := model.info.residuals) is not None:
        largest_entry = 4 * residuals / np.sqrt(np.count_nonzero(model.feature_mask))
        faint = faint | (largest_entry[:, None] > DOUBT * np.outer(sizes, spreads))
    return (model.multiplier == 0) | (faint & (model.var > 0))


def against_scores(model: Model, options: ModelOptions, scaling: str) -> np.ndarray:
    """(k, d). NaN where the model does not know a feature: unused, or with a factor near zero.

    With C v = λ v, the scaled features' covariance with the score is λ v.
    """
    _check(scaling, options)
    variance = score_variance = model.explained_variance[:, None]
    covariance = model.components * variance
    if not options.center:
        row = _mean_row(model)
        along = (model.components @ row)[:, None]
        covariance -= along * row
        score_variance = np.maximum(variance - along**2, 0)
    with quiet():
        covariance /= np.where(_unresolved(model), np.nan, model.multiplier)
        if scaling == "covariance":  # eofs divides by √λ, also where the data is not centred
            return covariance / np.sqrt(np.where(variance > 0, variance, np.inf))
        spreads = np.sqrt(score_variance * model.var)
        return np.clip(covariance / np.where(spreads > 0, spreads, np.nan), -1, 1)
