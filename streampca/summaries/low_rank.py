"""The incremental SVD: a few rows F with scatter ≈ F.T @ F, and a bound on what was dropped."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..kernels import blocks, dense
from ..kernels.blocks import Matrix
from ..kernels.dense import Groups
from ..kernels.workspace import Workspace
from .moments import Variances, unset

Array = np.ndarray


def stack_rows(size: int, width: int) -> int:
    """Rows held before truncating. Larger stacks lose less, and cost more for each row."""
    size = min(size, width)
    return size + max(2 * size, 256, min(16 * width, 2**20 // width)) + 8


@dataclass(eq=False)
class LowRank(Variances):
    """Keeps `size` directions of the centred rows times `multiplier`.

    Each truncation removes a positive semidefinite piece of the scatter, so `dropped`, the sum of
    those pieces' norms, bounds how far any eigenvalue falls short.
    """

    size: int = 0
    multiplier: Array | None = None
    factor: Array = field(default_factory=unset)
    dropped: float = 0.0

    def __post_init__(self) -> None:
        self._stack = unset()  # `factor` is its leading rows, once there have been updates

    def batch_rows(self, width: int) -> int:
        return 64

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_stack": unset()}

    def _allocate(self, width: int) -> None:
        super()._allocate(width)
        self.factor = np.zeros((0, width))

    def _room(self, rows: int) -> Array:
        """Space for up to `rows` more rows, which count as part of the factor from now on."""
        held, width = self.factor.shape
        if not len(self._stack):
            self._stack = np.empty((stack_rows(self.size, width), width))
            self._stack[:held] = self.factor
        free = len(self._stack) - held
        if free < rows and (free < 64 or held > self.size + 128):
            self._truncate()
            held = len(self.factor)
        self.factor = self._stack[: held + rows]
        return self.factor[held:]

    def _truncate(self) -> None:
        rows, width = self.factor.shape
        if rows <= min(self.size, width):
            return
        # A Gram matrix squares the condition number, which only a truncating sketch can afford.
        if self.size >= width:
            kept = np.asarray(np.linalg.qr(self.factor, "r"))
        else:
            short = self.factor if rows <= width else self.factor.T
            values, vectors = np.linalg.eigh(short @ short.T)
            self.dropped += max(0.0, float(values[-self.size - 1]))
            leading = np.ascontiguousarray(vectors[:, -self.size :].T)
            lengths = np.sqrt(np.maximum(values[-self.size :, None], 0))
            kept = leading @ self.factor if rows <= width else lengths * leading
        self._stack[: len(kept)] = kept
        self.factor = self._stack[: len(kept)]

    def _append(self, rows: Array, multiplier: Array | None = None) -> None:
        while len(rows):
            room = self._room(len(rows))
            np.multiply(rows[: len(room)], 1 if multiplier is None else multiplier, out=room)
            rows = rows[len(room) :]

    def update(self, data: Matrix, weights: Array | None, space: Workspace) -> None:
        most = stack_rows(self.size, data.shape[1]) - min(self.size, data.shape[1]) - 8
        for rows in dense.row_slices(data.shape[0], most):
            super().update(
                blocks.to_dense(data[rows]), None if weights is None else weights[rows], space
            )

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        values, groups = dense.centre(data, weights, self.moments.shift, space)
        self.squares += dense.squares(values)
        self._append(values, self.multiplier)
        return groups

    def _add_between(self, rows: Array) -> None:
        super()._add_between(rows)
        self._append(rows, self.multiplier)

    def finish(self, space: Workspace) -> None:
        if len(self.factor):
            self._room(0)
            self._truncate()
            self.factor, self._stack = self.factor.copy(), unset()

    def _add_summary(self, other: Self) -> None:
        super()._add_summary(other)
        self.dropped += other.dropped
        self._append(other.factor)

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self.factor *= np.sqrt(factor)
        self.dropped *= factor

    def ignore(self, features: Array) -> None:
        self.multiplier = np.where(features, 0, 1.0 if self.multiplier is None else self.multiplier)
        if self.factor.ndim == 2:
            self.factor[:, features] = 0
