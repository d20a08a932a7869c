"""The scatter of far fewer rows than features, kept as those rows until it has to be continued."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..kernels import blocks, dense
from ..kernels.blocks import Matrix
from ..kernels.dense import Groups
from ..kernels.workspace import Workspace, aligned
from .covariance import Covariance
from .moments import Variances

Array = np.ndarray


@dataclass(eq=False)
class CentredRows(Variances):
    """The `pieces` stack to a matrix Z whose Z.T @ Z is the scatter."""

    pieces: tuple[Array, ...] = ()

    def batch_rows(self, width: int) -> int:
        return 64

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        values, groups = dense.centre(blocks.to_dense(data), weights, self.moments.shift, space)
        self._add_between(values.copy())
        return groups

    def _add_between(self, rows: Array) -> None:
        super()._add_between(rows)
        self.pieces += (rows,)

    def _add_summary(self, other: Self) -> None:
        super()._add_summary(other)
        self.pieces += other.pieces

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self.pieces = tuple(piece * np.sqrt(factor) for piece in self.pieces)

    def continuable(self) -> Covariance:
        scatter = aligned((len(self.squares), len(self.squares)))
        dense.add_gram(scatter, np.concatenate(self.pieces))
        dense.mirror(scatter)
        return Covariance(self.moments, self.squares, scatter)
