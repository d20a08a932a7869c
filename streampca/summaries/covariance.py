"""The d × d scatter matrix: exact, and mergeable in any order."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..kernels import blocks, dense
from ..kernels.blocks import Matrix
from ..kernels.dense import Groups, Probes, Rounding, Shortcut
from ..kernels.ops import ops_for
from ..kernels.workspace import Array, Workspace, aligned, quiet
from .audit import Audit
from .moments import Variances, unset
from .rounding import RoundingAudit
from .trial import Trial

PENDING_ROWS = 384
COPIED_STRIP = 64
NARROW_WIDTH = 16  # up to which the tiles join rows, and cannot say where a gap is


def batch_rows(width: int) -> int:
    """Enough rows to outweigh a call's overhead and a walk over the matrix."""
    return int(max(dense.SLAB_ROWS, min(2e8 / width**2, 2**19 / width, 2**13)))


@dataclass(eq=False)
class Covariance(Variances):
    """The weighted scatter about the mean. With a `trial`, the products may be cheaper than
    float64: `audit` is then the error of those in float32, and `rounding` of those in integers."""

    scatter: Array = field(default_factory=unset)
    audit: Audit | None = None
    rounding: RoundingAudit | None = None
    trial: Trial | None = None

    def __post_init__(self) -> None:
        self._shortcut: Shortcut = None
        self._pending: list[Array] = []
        self._symmetric = True
        self._spare = unset()  # the matrix before the last draft, which the next one reuses

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spare": unset()}

    @property
    def is_float64(self) -> bool:
        return not (self.audit or self.rounding)

    def draft(self) -> Self:
        draft = super().draft()
        draft._pending = list(self._pending)
        if len(self.scatter):
            draft.scatter = self._spare if len(self._spare) else aligned(self.scatter.shape)
            draft._spare, draft._symmetric = self.scatter, False
            for first in range(0, len(self.scatter), COPIED_STRIP):  # the upper triangle
                strip = slice(first, first + COPIED_STRIP), slice(first, None)
                draft.scatter[strip] = self.scatter[strip]
        return draft

    def batch_rows(self, width: int) -> int:
        return batch_rows(width)

    def _allocate(self, width: int) -> None:
        super()._allocate(width)
        self.scatter = aligned((width, width))

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        if self.trial:
            self._shortcut, self.trial = self.trial.shortcut(data, weights, space), None
        self._symmetric = False
        ops, shift = ops_for(data, space), self.moments.shift
        return ops.add_scatter(self.scatter, data, weights, shift, self._shortcut, space)

    def take_finite(self, data: Matrix, space: Workspace) -> int:
        # The first rows settle the shift and precision. Only the tiles find gaps at no cost.
        ready = space.tiled and self.moments.weight and not self.trial
        if not (ready and blocks.is_dense(data) and data.shape[1] > NARROW_WIDTH):
            return 0
        from ..kernels import tiled

        shortcut, shift = self._shortcut, self.moments.shift
        groups = tiled.add_scatter(self.scatter, data, None, shift, shortcut, space, until_gap=True)
        if not len(groups.weights):
            return 0
        self._symmetric = False
        self._add_between(self.moments.pool(groups))
        return round(groups.weights.sum())

    def _add_between(self, rows: Array) -> None:
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= PENDING_ROWS:
            self._add_pending()

    def _add_pending(self) -> None:
        rows, self._pending = np.concatenate(self._pending), []
        with quiet():
            dense.add_gram(self.scatter, rows)
            if isinstance(self._shortcut, Probes):
                self._shortcut.probed[:] += (self._shortcut.vectors @ rows.T) @ rows
        self._symmetric = False

    def finish(self, space: Workspace) -> None:
        if self._pending:
            self._add_pending()
        if isinstance(self._shortcut, Rounding) and self._shortcut.record.any():
            self.rounding = RoundingAudit(*self._shortcut.record).merged(self.rounding)
        if not self._symmetric:
            dense.mirror(self.scatter)
            surplus = self.rounding.surplus if self.rounding else 0
            self.squares, self._symmetric = np.diag(self.scatter) - surplus, True
        if isinstance(self._shortcut, Probes):
            vectors, probed, scale = self._shortcut
            with quiet():
                self.audit = Audit(vectors @ self.scatter - probed, scale).merged(self.audit)
        self._shortcut = self.trial = None
        self._spare = unset()

    def _add_summary(self, other: Self) -> None:
        with quiet():
            self.scatter += other.scatter
            self.audit = other.audit.merged(self.audit) if other.audit else self.audit
            self.rounding = (
                other.rounding.merged(self.rounding) if other.rounding else self.rounding
            )

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self.scatter *= factor
        self.audit = replace(self.audit, error=self.audit.error * factor) if self.audit else None
        self.rounding = self.rounding.times(factor) if self.rounding else None


@dataclass(eq=False)
class RotatedCovariance(Variances):
    """The scatter of (x - centre) @ basis. In an eigenbasis, small variances keep their digits."""

    shift: Array = field(default_factory=unset)
    remainder: Array = field(default_factory=unset)
    basis: Array = field(default_factory=unset)  # padded
    rotated: Covariance = field(default_factory=Covariance)

    def batch_rows(self, width: int) -> int:
        return batch_rows(width)

    def update(self, data: Matrix, weights: Array | None, space: Workspace) -> None:
        rows, width = data.shape
        most = rows if blocks.is_dense(data) else blocks.DENSE_PIECE // width
        for at in dense.row_slices(rows, most):
            own = None if weights is None else weights[at]
            super().update(blocks.to_dense(data[at]), own, space)

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        ops, every = ops_for(data, space), np.arange(len(self.shift))
        turned = ops.project(data, self.shift, self.remainder, self.basis, every, space)
        self.rotated.update(turned, weights, space)
        return super()._add_within(data, weights, space)

    def add_spread(self, rows: Array, space: Workspace) -> None:
        super().add_spread(rows, space)
        self.rotated.add_spread(rows @ self.basis, space)

    def finish(self, space: Workspace) -> None:
        self.rotated.finish(space)

    def _add_summary(self, other: Self) -> None:
        super()._add_summary(other)
        self.rotated.merge(other.rotated)

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self.rotated.scale_weights(factor)
