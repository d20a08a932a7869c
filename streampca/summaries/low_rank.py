"""The incremental SVD: a few rows F with scatter ≈ F.T @ F, and a bound on what was dropped."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..kernels import blocks, dense, wide
from ..kernels.blocks import Matrix
from ..kernels.dense import Groups
from ..kernels.workspace import Array, Workspace, aligned, quiet
from .covariance import Covariance
from .moments import Variances, unset


def stack_rows(size: int, width: int) -> int:
    """Rows held before truncating. Larger stacks lose less, and cost more for each row."""
    size = min(size, width)
    return size + max(2 * size, 256, min(16 * width, 2**20 // width)) + 8


@dataclass(eq=False)
class LowRank(Variances):
    """Keeps `size` directions of the centred rows times `multiplier`.

    Each truncation removes a positive semidefinite piece of the scatter, so `dropped`, the sum of
    those pieces' norms, bounds how far any eigenvalue falls short. Without a `size` it keeps
    everything, and stands for the `Covariance` of far fewer rows than features.
    """

    size: int | None = None
    multiplier: Array | None = None
    factor: Array = field(default_factory=unset)
    dropped: float = 0.0

    def __post_init__(self) -> None:
        self._stack = unset()  # `factor` is its leading rows, once there have been updates
        self._spare = unset()  # the stack before the last draft's, which the next one reuses
        self._borrowed = False  # whether the factor's rows are another summary's too
        self._space = Workspace()  # of the last update, for the truncations that it causes
        self.concealed = False  # whether the factor is known to be ΣVᵀ

    def batch_rows(self, width: int) -> int:
        return 64

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_stack": unset(), "_spare": unset(), "_borrowed": False}

    def draft(self) -> Self:
        """Rows are added below the shared ones, so those are copied only when they change."""
        draft = super().draft()
        draft._borrowed = True
        return draft

    def _put(self, rows: Array, room: int = 0) -> None:
        """Make these rows the factor, in a stack of its own. One that keeps all gets `room`."""
        held, width = rows.shape
        if self._borrowed:
            self._stack, self._spare, self._borrowed = self._spare, self._stack, False
        needed = stack_rows(self.size, width) if self.size else held + room
        if len(self._stack) < needed:
            self._stack = np.empty((needed, width))
        self._stack[:held] = rows
        self.factor = self._stack[:held]

    def _allocate(self, width: int) -> None:
        super()._allocate(width)
        self.factor = np.zeros((0, width))

    def _free(self, rows: int) -> int:
        """How many of so many further rows there is room for, once room has been made."""
        held = len(self.factor)
        if not len(self._stack) or (not self.size and held + rows > len(self._stack)):
            self._put(self.factor, rows + held + 8)
        free = len(self._stack) - held
        if self.size and free < rows and (free < 64 or held > self.size + 128):
            self._truncate()
        return min(rows, len(self._stack) - len(self.factor))

    def _room(self, rows: int) -> Array:
        """Space for up to `rows` more rows, which count as part of the factor from now on."""
        rows, held, self.concealed = self._free(rows), len(self.factor), False
        self.factor = self._stack[: held + rows]
        return self.factor[held:]

    def _truncate(self) -> None:
        rows, width = self.factor.shape
        if not self.size or rows <= min(self.size, width):
            return
        # A Gram matrix squares the condition number, which only a truncating sketch can afford.
        if self.size >= width:
            kept = np.asarray(np.linalg.qr(self.factor, "r"))
        else:
            factor, space = self.factor, self._space
            gram = wide.gram(factor, space) if rows <= width else factor.T @ factor
            values, vectors = np.linalg.eigh(gram)
            self.dropped += max(0.0, float(values[-self.size - 1]))
            leading = np.ascontiguousarray(vectors[:, -self.size :].T)
            lengths = np.sqrt(np.maximum(values[-self.size :, None], 0))
            kept = wide.combine(leading, factor, space) if rows <= width else lengths * leading
            self.concealed = True
        self._put(kept)

    def _append(self, rows: Array, multiplier: Array | None = None) -> None:
        while len(rows):
            room = self._room(len(rows))
            np.multiply(rows[: len(room)], 1 if multiplier is None else multiplier, out=room)
            rows = rows[len(room) :]

    def update(self, data: Matrix, weights: Array | None, space: Workspace) -> None:
        if not len(self.squares):
            self._allocate(data.shape[1])
        done, self._space = 0, space.inner
        while done < data.shape[0]:
            # Two more rows hold the scatter between these and the earlier ones.
            rows = slice(done, done := done + self._free(data.shape[0] - done + 2) - 2)
            super().update(
                blocks.to_dense(data[rows]), None if weights is None else weights[rows], space
            )

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        room, shift = self._room(len(data)), self.moments.shift
        return wide.centre(room, self.squares, data, weights, shift, self.multiplier, self._space)

    def _add_between(self, rows: Array) -> None:
        super()._add_between(rows)
        self._append(rows, self.multiplier)

    def finish(self, space: Workspace) -> None:
        if len(self.factor):
            self._truncate()
        if len(self._stack) and self.size:
            self.factor, self._stack, self._borrowed = self.factor.copy(), unset(), False
        self._spare, self._space = unset(), Workspace()

    def conceal(self) -> None:
        """Turn the rows into ΣVᵀ. A rotation from the left costs no feature its digits."""
        if not self.concealed and len(self.factor):
            with quiet():
                gram = self.factor @ self.factor.T
            if np.isfinite(gram).all():  # or else there will be no model
                self.factor, self._stack = np.linalg.eigh(gram)[1].T @ self.factor, unset()
                self.concealed = True

    def unscaled(self) -> Array:
        """The factor without `multiplier`, where that is not zero."""
        applied = np.ones(1) if self.multiplier is None else self.multiplier
        return self.factor / np.where(applied == 0, 1, applied)

    def continuable(self) -> Variances:
        if self.size:
            return self
        rows, scatter = self.draft(), aligned((len(self.squares), len(self.squares)))
        rows.conceal()  # so that a model and its file go on to the same bits
        dense.add_gram(scatter, rows.factor)
        dense.mirror(scatter)
        return Covariance(rows.moments, rows.squares, scatter)

    def _add_summary(self, other: Self) -> None:
        super()._add_summary(other)
        self.dropped += other.dropped
        self._append(other.factor)

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self._multiply(np.sqrt(factor))
        self.dropped *= factor

    def ignore(self, features: Array) -> None:
        self.multiplier = np.where(features, 0, 1.0 if self.multiplier is None else self.multiplier)
        self._multiply(~features)

    def _multiply(self, factors: float | Array) -> None:
        if len(self.factor):
            self.factor, self._stack = self.factor * factors, unset()
