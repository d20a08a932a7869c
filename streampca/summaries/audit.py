"""Float32 products, and the measurement of what they cost in accuracy.

While the scatter S is summed in float32, its product with a few random vectors is summed in
float64, over every row. The difference is the rounding error E times those vectors: a measurement
that covers outliers, overflow and underflow alike.
"""

from dataclasses import dataclass

import numpy as np

from ..kernels import blocks
from ..kernels.blocks import Matrix
from ..kernels.dense import PROBES, SLAB_ROWS, Probes, squares
from ..kernels.workspace import Array, quiet

TOLERANCE = 1e-5
SAFETY = 4  # four probes underestimate a norm by this much less than once in a hundred times
SLAB_ERROR = 2e-7  # measured rounding of one slab's product, relative to its Frobenius norm
MOST_COMPONENTS = 256
AUDITED_WIDTH = 40  # in narrower products, the probes cost more than float32 saves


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

    def merged(self, other: "Audit | None") -> "Audit":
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


@dataclass(eq=False)
class Float32Trial:
    """What decides, from a first block, whether float32 is likely to pass its audit."""

    count: int
    share: float | None
    rows: int
    scale: bool
    factor: Array | None

    def probes(self, data: Matrix) -> tuple[Probes, Array] | None:
        """Probes and their scale if float32 is worth trying."""
        too_many = self.count > MOST_COMPONENTS and not self.share
        if too_many or data.shape[1] < AUDITED_WIDTH or not blocks.is_dense(data):
            return None
        size = min(max(256, 3 * min(self.count, MOST_COMPONENTS)), len(data))
        with quiet():
            sample = data[:: len(data) // size][:size].astype(np.float64)
            sample -= sample[0].copy()
            sample -= sample.mean(axis=0)
            spread = np.sqrt(squares(sample) / size)
        if not in_float32_range(spread[spread > 0], self.scale):
            return None
        probe_scale = 1 / np.where(spread > 0, spread, 1) if self.scale else np.ones(len(spread))
        sample *= probe_scale * (1 if self.factor is None else self.factor)
        if not self._would_pass(sample):
            return None
        normal = np.random.default_rng(0).standard_normal((PROBES, len(spread)))
        return Probes(normal * probe_scale, np.zeros(normal.shape)), probe_scale

    def _would_pass(self, sample: Array) -> bool:
        short = min(sample, sample.T, key=len)
        values = np.linalg.eigvalsh(short @ short.T)[::-1]
        count = self.count
        if self.share:
            count = int(np.searchsorted(values.cumsum(), self.share * values.sum())) + 1
        norm = np.sqrt((values**2).sum() + values.sum() ** 2 / SLAB_ROWS)
        terms = sample.shape[1] * max(1, self.rows / SLAB_ROWS)
        expected = SAFETY * SLAB_ERROR * norm / np.sqrt(terms)
        return count <= len(values) and bool(1.5 * expected < TOLERANCE * values[count - 1])
