"""Float32 products, and the measurement of what they cost in accuracy.

While the scatter S is summed in float32, its product with a few random vectors is summed in
float64, over every row. The difference is the rounding error E times those vectors: a measurement
that covers outliers, overflow and underflow alike.
"""

from dataclasses import dataclass

import numpy as np

from ..kernels.dense import PROBES
from ..kernels.workspace import Array

SAFETY = 4  # four probes underestimate a norm by this much less than once in a hundred times


def in_float32_range(spread: Array, scaled: bool) -> bool:
    """Whether features with these standard deviations have products that float32 can hold."""
    if not len(spread):
        return True
    return bool((spread.min() if scaled else spread.max()) > 1e-12 and spread.max() < 1e12)


@dataclass(eq=False)
class Audit:
    """`error` is probes @ E, for standard normal probes times `probe_scale`."""

    error: Array
    probe_scale: Array

    def merged(self, other: Audit | None) -> Audit:
        if other is None:
            return self
        return Audit(self.error + other.error, np.minimum(self.probe_scale, other.probe_scale))

    def in_range(self, diagonal: Array) -> bool:
        """Whether nothing overflowed."""
        return bool(np.isfinite(self.error).all() and np.isfinite(diagonal).all())

    def error_bounds(self, vectors: Array, multiplier: Array) -> Array:
        """How far the eigenvalue of each row of `vectors` may be from the truth.

        An eigenvalue of the exact matrix lies within ‖Ev‖ of it. The floor of a hundredth of ‖E‖
        guards against an eigenvalue that the error pushed out of the leading ones.
        """
        error = self.error * multiplier * (multiplier / self.probe_scale).max()
        along = np.linalg.norm(vectors @ error.T, axis=1)
        floor = np.linalg.norm(error) * max(0.01, error.shape[1] ** -0.5)
        return SAFETY * np.maximum(along, floor) / np.sqrt(PROBES)
