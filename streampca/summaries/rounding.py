"""What rounding to 16-bit integers can cost the variances.

The rounded data is Z + N. Each entry of N has a mean of zero and is independent of the others,
because it is drawn so, and lies within an interval of one step. Hoeffding's inequality then treats
it as normal with a deviation of half a step, for any data. The scatter's error is E = ZᵀN + NᵀZ +
NᵀN, and an eigenvalue's is vᵀEv, plus (uᵀEv)² ÷ gap for every other eigenvector u.
"""

from dataclasses import dataclass

import numpy as np

from ..kernels.eigen import Eigenpairs
from ..kernels.workspace import Array

TOLERANCE = 1e-5
DEVIATIONS = 4  # of the bound, which are about five of the error itself


@dataclass(eq=False)
class RoundingAudit:
    """For each feature: the `largest` squared step of any slab, their `total` over the rows, and
    the `surplus` that rounding has left on the scatter's diagonal."""

    largest: Array
    total: Array
    surplus: Array

    def merged(self, other: RoundingAudit | None) -> RoundingAudit:
        if other is None:
            return self
        largest = np.maximum(self.largest, other.largest)
        return RoundingAudit(largest, self.total + other.total, self.surplus + other.surplus)

    def times(self, factor: float | Array, kept: Array | slice = slice(None)) -> RoundingAudit:
        """For weights times a number, or for features times the roots of an array."""
        return RoundingAudit(*((each * factor)[kept] for each in vars(self).values()))

    def error_bounds(self, found: Eigenpairs, trace: float, count: int) -> Array:
        """How far the first `count` eigenvalues may be from the truth.

        A bound is raised where need be, so that one within the tolerance also vouches for the
        component's residual.
        """
        every, squared = np.maximum(found.values, 1e-300), found.vectors**2
        each, values = squared @ self.largest / 4, every[:count]
        own, closest = each[:count], TOLERANCE * values
        coupling = np.outer(values, each) + np.outer(own, every)
        np.fill_diagonal(coupling, 0)
        # The eigenvectors that were not found are taken to lie as near as the nearest of them.
        rest = values * max(0, self.largest.sum() / 4 - each.sum())
        rest += own * max(0, trace - every.sum())
        gaps = np.maximum(np.abs(values[:, None] - every), closest[:, None])
        second = (coupling / gaps).sum(axis=1) + rest / np.maximum(values - found.beyond, closest)
        first = 2 * np.sqrt(values * own)
        residual = np.sqrt(first**2 + coupling.sum(axis=1) + rest)
        bounds = DEVIATIONS * (first + second) + squared[:count] @ self.total / 4
        return np.maximum(bounds, 2 * residual * values / values[0])
