"""Means and variances, and the mean-shift merge on which every other summary rests."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..kernels import blocks
from ..kernels.blocks import Matrix
from ..kernels.dense import Groups, squares
from ..kernels.workspace import Workspace

Array = np.ndarray


def unset() -> Array:
    return np.zeros(0)


@dataclass(eq=False)
class Moments:
    """A mean, kept as a fixed `shift` (a row of the data) plus a `remainder`.

    A plain running mean would lose the digits that a large offset takes up. `weight` is one number,
    or one for each feature.
    """

    shift: Array = field(default_factory=unset)
    remainder: Array = field(default_factory=unset)
    weight: float | Array = 0.0

    @property
    def mean(self) -> Array:
        return self.shift + self.remainder

    def anchor(self, row: Array) -> None:
        """Take the shift from `row` wherever nothing has been seen yet."""
        if not len(self.shift):
            self.shift, self.remainder = row.copy(), np.zeros(len(row))
        else:
            self.shift = np.where(np.equal(self.weight, 0), row, self.shift)

    def pool(self, groups: Groups) -> Array:
        """Take in groups of rows. Returns rows whose Gram matrix is the scatter between them."""
        weights = groups.weights.reshape(len(groups.means), -1)
        total = self.weight + weights.sum(axis=0)
        offsets = groups.means - self.remainder
        step = (weights * offsets).sum(axis=0) / np.where(total > 0, total, 1)
        own = np.sqrt(self.weight) * step[None]
        spread = np.concatenate([own, np.sqrt(weights) * (offsets - step)])
        self.remainder = self.remainder + step
        self.weight = total if np.ndim(self.weight) or len(total) > 1 else float(total[0])
        return spread

    def pool_with(self, other: "Moments") -> Array:
        self.anchor(other.shift)
        mean = (other.shift - self.shift) + other.remainder
        return self.pool(Groups(np.array([other.weight]), mean[None]))


@dataclass(eq=False)
class Variances:
    """Each feature's mean and its sum of weighted squares about that mean.

    The other summaries extend this one. They are built empty, and sized by their first block.
    """

    moments: Moments = field(default_factory=Moments)
    squares: Array = field(default_factory=unset)

    def batch_rows(self, width: int) -> int:
        """Smaller blocks than this are collected before they are passed on."""
        return 0

    def update(self, data: Matrix, weights: Array | None, space: Workspace) -> None:
        """Add finite rows of positive weight."""
        if not len(self.squares):
            self._allocate(data.shape[1])
        if not np.all(self.moments.weight):
            self.moments.anchor(blocks.first_row(data))
        self._add_between(self.moments.pool(self._add_within(data, weights, space)))

    def take_finite(self, data: Matrix, space: Workspace) -> int:
        """Add leading rows that have not been checked, if that is safe. Returns how many."""
        return 0

    def finish(self, space: Workspace) -> None:
        """Complete deferred work. Needed before reading or merging; updates may follow."""

    def merge(self, other: Self) -> None:
        if not len(other.squares):
            return
        if not len(self.squares):
            self._allocate(len(other.squares))
        self._add_summary(other)
        self._add_between(self.moments.pool_with(other.moments))
        self.finish(Workspace())

    def scale_weights(self, factor: float) -> None:
        self.moments.weight = self.moments.weight * factor
        self.squares *= factor
        if not factor:
            self.moments.remainder[:] = 0

    def ignore(self, features: Array) -> None:
        """These features will not be used, whatever they hold."""

    def continuable(self) -> "Variances":
        """This summary in the form that takes any number of further rows, and is saved."""
        return self

    def _allocate(self, width: int) -> None:
        self.squares = np.zeros(width)

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        return blocks.add_squares(self.squares, data, weights, self.moments.shift, space)

    def _add_between(self, rows: Array) -> None:
        self.squares += squares(rows)

    def _add_summary(self, other: Self) -> None:
        self.squares += other.squares
