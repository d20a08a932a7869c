"""The scatter times a few vectors, without the scatter: one step of the Krylov solver."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..kernels.blocks import Matrix
from ..kernels.dense import Groups
from ..kernels.ops import ops_for
from ..kernels.workspace import Array, Workspace, aligned
from .moments import Variances, unset


@dataclass(eq=False)
class Product(Variances):
    """`product` is scatter @ basis[:, :count], in the precision of the padded `basis`."""

    basis: Array = field(default_factory=unset)
    count: int = 0
    product: Array = field(default_factory=unset)

    def __post_init__(self) -> None:
        self._pending: list[Array] = []

    def _allocate(self, width: int) -> None:
        super()._allocate(width)
        self.product = aligned((width, self.count))

    def _add_within(self, data: Matrix, weights: Array | None, space: Workspace) -> Groups:
        ops, shift = ops_for(data, space), self.moments.shift
        return ops.add_product(self.product, self.squares, data, weights, shift, self.basis, space)

    def _add_between(self, rows: Array) -> None:
        super()._add_between(rows)
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= self.count // 2:
            self.finish(Workspace())

    def finish(self, space: Workspace) -> None:
        if not self._pending:
            return
        rows, self._pending = np.concatenate(self._pending), []
        strips = [slice(first, first + 4096) for first in range(0, rows.shape[1], 4096)]
        scores = sum(rows[:, strip] @ self.basis[strip, : self.count] for strip in strips)
        for strip in strips:
            self.product[strip] += rows[:, strip].T @ scores

    def _add_summary(self, other: Self) -> None:
        super()._add_summary(other)
        self.product += other.product

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self.product *= factor
