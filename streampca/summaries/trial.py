"""Choosing, from a task's first block, the cheapest products that are likely to pass an audit."""

from dataclasses import dataclass

import numpy as np

from ..kernels import blocks, dense
from ..kernels.blocks import Matrix
from ..kernels.dense import PROBES, SLAB_ROWS, Probes, Rounding, Shortcut
from ..kernels.eigen import Eigenpairs
from ..kernels.workspace import Array, Workspace, quiet
from .audit import SAFETY, in_float32_range
from .rounding import TOLERANCE, RoundingAudit

SLAB_ERROR = 2e-7  # measured float32 rounding of one slab's product, relative to its Frobenius norm
MOST_COMPONENTS = 256
AUDITED_WIDTH = 40  # in narrower products, an audit costs more than it saves
STEP_ALLOWANCES = (8, 4, 2, 1.5)  # how many times the sample's a slab's steps may be


@dataclass(eq=False)
class Trial:
    """For `count` components, or a `share` of the variance, of `rows` samples.

    Integers must also be good for `later` components, if more may be asked of the model.
    """

    count: int
    share: float | None
    rows: int
    scale: bool
    factor: Array | None
    later: int = 0

    def shortcut(self, data: Matrix, weights: Array | None, space: Workspace) -> Shortcut:
        too_many = self.count > MOST_COMPONENTS and not self.share
        if too_many or data.shape[1] < AUDITED_WIDTH or not blocks.is_dense(data):
            return None
        size = min(max(256, 3 * min(self.count, MOST_COMPONENTS)), len(data))
        with quiet():
            sample = data[:: len(data) // size][:size].astype(np.float64)
            sample -= sample[0].copy()
            sample -= sample.mean(axis=0)
            spread = np.sqrt(dense.squares(sample) / size)
        if not in_float32_range(spread[spread > 0], self.scale):
            return None
        scale = 1 / np.where(spread > 0, spread, 1) if self.scale else np.ones(len(spread))
        multiplier = scale * (1 if self.factor is None else self.factor)
        sample *= multiplier
        found, count = _eigenpairs(sample), self.count
        if self.share:
            count = int(np.searchsorted(found.values.cumsum(), self.share * found.values.sum())) + 1
        if count > len(found.values):
            return None
        if space.tiled and (limits := self._step_limits(sample, found, count)) is not None:
            with np.errstate(divide="ignore"):  # a feature with no multiplier does not count
                limits *= (spread > 0) | (not self.scale)
                limits = np.where(multiplier == 0, 1e100, limits / np.abs(multiplier))
            limits *= 1 if weights is None else np.sqrt(weights.mean())
            return Rounding(limits, np.random.default_rng(space.seed), np.zeros((3, len(limits))))
        if not self._float32_would_pass(found.values, count, len(spread)):
            return None
        normal = np.random.default_rng(0).standard_normal((PROBES, len(spread)))
        return Probes(normal * scale, np.zeros(normal.shape), scale)

    def _float32_would_pass(self, values: Array, count: int, width: int) -> bool:
        norm = np.sqrt((values**2).sum() + values.sum() ** 2 / SLAB_ROWS)
        expected = SAFETY * SLAB_ERROR * norm / np.sqrt(width * max(1, self.rows / SLAB_ROWS))
        return bool(1.5 * expected < TOLERANCE * values[count - 1])

    def _step_limits(self, sample: Array, found: Eigenpairs, count: int) -> Array | None:
        """The largest steps, in the scaled space, with which integers would still pass."""
        (size, width), values = sample.shape, found.values
        count = max(count, min(self.later, width // 2))
        if 2 * count > size or count > len(values) or values[count - 1] <= 1e-9 * values[0]:
            return None
        # A small sample adds its share of the other directions' variance to each eigenvalue.
        last, others = values[count - 1], values[count:].sum() * size / (size - count)
        least = max(max(0, last**0.5 - (others / size) ** 0.5) ** 2, others / width, 1e-9 * last)
        # Squared, as `rounding_loops` would choose them. Faint columns may pass the median's.
        lengths = dense.squares(sample) * SLAB_ROWS / size
        steps = np.maximum(lengths / 2**31, np.abs(sample).max(axis=0) ** 2 / 2**30)
        steps = np.maximum(steps, np.median(steps))
        whole = found._replace(values=values * (self.rows / size))
        for allowance in STEP_ALLOWANCES:
            audit = RoundingAudit(steps * allowance**2, steps * self.rows, 0 * steps).times(
                last / least
            )
            bounds = audit.error_bounds(whole, whole.values.sum(), count)
            if (bounds <= TOLERANCE * whole.values[:count]).all():
                return allowance * np.sqrt(steps)
        return None


def _eigenpairs(sample: Array) -> Eigenpairs:
    """Of sample.T @ sample, through the shorter side."""
    wide = len(sample) < sample.shape[1]
    values, vectors = np.linalg.eigh(sample @ sample.T if wide else sample.T @ sample)
    values, vectors = np.maximum(values[::-1], 0), vectors.T[::-1]
    if wide:
        vectors = vectors @ sample
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
    return Eigenpairs(values, vectors, 0.0)
