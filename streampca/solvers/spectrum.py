"""What a solver finds, and how much of it is wanted."""

from typing import NamedTuple

import numpy as np

from ..options import ModelOptions
from .scaling import Scaling

ONE_PASS_RESOLUTION = 1e-13  # of λ₁: below this, an eigenvalue of a float64 scatter is rounding


class Spectrum(NamedTuple):
    """A solver's answer: leading eigenpairs of the scatter in the scaled space."""

    values: np.ndarray  # largest first; may be more than are wanted
    vectors: np.ndarray  # rows, over the chosen features; at least those wanted, or all there are
    solver: str
    precision: str = "float64"
    bound: float = 0.0
    residuals: np.ndarray | None = None
    resolution: float = ONE_PASS_RESOLUTION


def wanted(values: np.ndarray, options: ModelOptions, scaling: Scaling) -> int:
    """How many components to return. More than len(values) if those do not reach the share."""
    most = options.count(scaling.available)
    if options.share is None:
        return most
    short_of_share = int(np.searchsorted(values.cumsum(), options.share * scaling.energy.sum()))
    return min(most, short_of_share + 1)
