"""Means and variances, and the mean-shift merge on which every other summary rests."""

import copy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..kernels import blocks
from ..kernels.blocks import Matrix
from ..kernels.dense import Groups, squares
from ..kernels.ops import ops_for
from ..kernels.workspace import Array, Workspace, quiet


def unset() -> Array:
    return np.zeros(0)


def mean_weight(weights: Array | None) -> float:
    """Σw² / Σw, without the squares, which would underflow."""
    total = 0 if weights is None else weights.sum()
    return float(weights @ (weights / total)) if total and weights is not None else 1.0


def exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b as it is rounded, and what the rounding lost (Knuth's two-sum)."""
    with quiet():
        total = a + b
        from_b = total - a
        return total, (a - (total - from_b)) + (b - from_b)


@dataclass(eq=False)
class Moments:
    """A mean, kept as a fixed `shift` (at first a row of the data) plus a `remainder`.

    A plain running mean would lose the digits that a large offset takes up. `weight` is Σw and
    `mean_weight` Σw² / Σw, or NaN if that is unknown: each one number, or one for each feature.
    The arrays are replaced, never changed.
    """

    shift: Array = field(default_factory=unset)
    remainder: Array = field(default_factory=unset)
    weight: float | Array = 0.0
    mean_weight: float | Array = 1.0

    @property
    def mean(self) -> Array:
        return self.shift + self.remainder

    def divisor(self, ddof: float) -> float | Array:
        """Of a variance: W - ddof for weights that are counts, and NumPy's rule for shares."""
        return self.weight - ddof * np.fmin(1, self.mean_weight)

    def recentred(self) -> Moments:
        """The same mean, with a shift that is no longer anyone's sample."""
        shift, remainder = exact_sum(self.shift, self.remainder)
        return Moments(shift, remainder, self.weight, self.mean_weight)

    def anchor(self, row: Array) -> None:
        """Take the shift from `row` wherever nothing has been seen yet."""
        if not len(self.shift):
            self.shift, self.remainder = row.copy(), np.zeros(len(row))
        else:
            self.shift = np.where(np.equal(self.weight, 0), row, self.shift)

    def pool(self, groups: Groups, mean_weight: float | Array = 1.0) -> Array:
        """Take in groups of rows. Returns rows whose Gram matrix is the scatter between them."""
        weights = groups.weights.reshape(len(groups.means), -1)
        added = weights.sum(axis=0)
        total = self.weight + added
        divisor = np.where(total > 0, total, 1)
        offsets = groups.means - self.remainder
        step = (weights * offsets).sum(axis=0) / divisor
        own = np.sqrt(self.weight) * step[None]
        spread = np.concatenate([own, np.sqrt(weights) * (offsets - step)])
        self.remainder = self.remainder + step
        if np.count_nonzero(self.mean_weight != mean_weight):  # which spares most fits the rounding
            pooled = self.mean_weight * (self.weight / divisor) + mean_weight * (added / divisor)
            self.mean_weight = pooled if len(pooled) > 1 else float(pooled[0])
        self.weight = total if len(total) > 1 or np.asarray(self.weight).ndim else float(total[0])
        return spread

    def pool_with(self, other: Moments) -> Array:
        self.anchor(other.shift)
        mean = (other.shift - self.shift) + other.remainder
        return self.pool(Groups(np.array([other.weight]), mean[None]), other.mean_weight)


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
        if not np.asarray(self.moments.weight).all():
            self.moments.anchor(blocks.first_row(data))
        groups = self._add_within(data, weights, space)
        self._add_between(self.moments.pool(groups, mean_weight(weights)))

    def add_spread(self, rows: Array, space: Workspace) -> None:
        """Add the Gram matrix of some rows to the scatter, and nothing to the mean or weight."""
        self._add_between(rows)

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
        moments = self.moments
        moments.weight, moments.mean_weight = moments.weight * factor, moments.mean_weight * factor
        self.squares *= factor
        if not factor:
            self.moments = Moments(np.zeros_like(moments.shift), np.zeros_like(moments.shift))

    def ignore(self, features: Array) -> None:
        """These features will not be used, whatever they hold."""

    def continuable(self) -> Variances:
        """This summary in the form that takes any number of further rows."""
        return self

    def draft(self) -> Self:
        """A copy to change while this one stays as it is. It may use this one's spare memory."""
        draft = copy.copy(self)
        vars(draft).update(vars(self), moments=replace(self.moments), squares=self.squares.copy())
        return draft

    def conceal(self) -> None:
        """Once finished, take a form from which the rows cannot be read."""

    def _allocate(self, width: int) -> None:
        self.squares = np.zeros(width)

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        ops = ops_for(data, space)
        return ops.add_squares(self.squares, data, weights, self.moments.shift, space)

    def _add_between(self, rows: Array) -> None:
        self.squares += squares(rows)

    def _add_summary(self, other: Self) -> None:
        self.squares += other.squares
