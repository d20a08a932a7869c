"""Each gene's sum and sum of squares in each group of cells, from which variable genes are chosen.

Counts are never far from zero beside their spread, so they need no centring, and their sums are
exact in any order.
"""

from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from ..errors import DataError
from ..kernels import blocks, sparse
from ..kernels.blocks import Block, Matrix
from ..kernels.workspace import Array, Workspace
from .moments import unset

LARGEST_LOG = 88  # whose exponential float32 can hold
NEEDS_LOGS = (
    'flavor="seurat" needs logarithms. For counts, pass '
    'preprocess=[{"normalize_total": "median"}, "log1p"], or flavor="seurat_v3"'
)


def _refuse(block: Block, wrong: Array, why: str) -> None:
    if wrong.any():
        value = blocks.stored_values(block.data)[wrong][0]
        raise DataError(f"{block.place(*blocks.find(block.data, wrong))} is {value:.6g}, and {why}")


@dataclass(eq=False)
class Expression:
    """`given` says what the blocks hold. Logarithms are undone, and values cut off at `limits`."""

    given: Literal["counts", "amounts", "logs"]
    group_count: int
    groups: Array | None = None  # of each stored row
    limits: Array | None = None  # (groups, d)
    log_unit: float = 1  # ln(base)
    sums: Array = field(default_factory=unset)  # (groups, d, 2): of the values and of their squares
    cells: Array = field(default_factory=unset)  # in each group
    fractions: bool = False  # whether any logarithm was other than a whole number

    def _unlogged(self, block: Block) -> Matrix:
        values = blocks.stored_values(block.data)
        largest = LARGEST_LOG / self.log_unit if self.given == "logs" else np.inf
        if not 0 <= values.min(initial=0) <= values.max(initial=0) < largest:
            _refuse(block, ~np.isfinite(values), "every value is needed; leave that sample out")
            scaled = 'counts are never negative. If the data is scaled, give dataset="raw/X" or '
            _refuse(block, values < 0, scaled + "the layer that holds the counts")
            _refuse(block, values >= largest, NEEDS_LOGS)
        if self.given == "counts" and self.limits is None and values.dtype.kind == "f":
            why = 'flavor="seurat_v3" needs whole counts. Give them, as with '
            _refuse(block, values != np.rint(values), why + 'dataset="layers/counts", unprocessed')
        if self.given != "logs":
            return block.data
        self.fractions = self.fractions or bool((values != np.rint(values)).any())
        return blocks.map_values(
            block.data, lambda logs: np.expm1(logs * np.float64(self.log_unit))
        )

    def update(self, block: Block, space: Workspace, factors: Array | None = None) -> None:
        """`factors` multiply the rows."""
        data, groups = self._unlogged(block), np.zeros(len(block), np.intp)
        if self.groups is not None:
            groups[:] = self.groups[block.offset + block.row_numbers]
        if not len(self.sums):
            self.sums = np.zeros((self.group_count, data.shape[1], 2))
            self.cells = np.zeros(self.group_count, np.int64)
        self.cells += np.bincount(groups, minlength=self.group_count)
        factors = np.ones(len(block)) if factors is None else factors
        if not blocks.is_dense(data):
            sparse.add_power_sums(self.sums, data, groups, factors, self.limits, space)
            return
        for group in np.unique(groups):
            values = data[groups == group] * factors[groups == group, None]
            if self.limits is not None:
                np.minimum(values, self.limits[group], out=values)
            self.sums[group, :, 0] += values.sum(axis=0)
            self.sums[group, :, 1] += np.einsum("ij,ij->j", values, values)

    def finish(self, space: Workspace) -> None:
        self.groups = self.limits = None  # which need not travel back from a worker

    def merge(self, other: Self) -> None:
        self.fractions |= other.fractions
        if not len(self.sums):
            self.sums, self.cells = other.sums.copy(), other.cells.copy()
        elif len(other.sums):
            self.sums += other.sums
            self.cells += other.cells

    def moments(self, group: int) -> tuple[Array, Array]:
        """Each gene's mean and variance. A variance within the rounding of the sums is zero."""
        (sums, squares), cells = self.sums[group].T, self.cells[group]
        spread = squares - sums**2 / cells
        return sums / cells, np.where(spread > 1e-11 * squares, spread, 0) / (cells - 1)
