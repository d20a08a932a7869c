"""Per-feature statistics that skip missing values."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..kernels import blocks, dense
from ..kernels.blocks import Block
from ..kernels.dense import Groups
from ..kernels.workspace import Workspace
from .accumulator import weighted_rows
from .moments import Variances, unset

Array = np.ndarray


@dataclass(eq=False)
class Statistics:
    variances: Variances = field(default_factory=Variances)
    low: Array = field(default_factory=unset)
    high: Array = field(default_factory=unset)
    nonzero: Array = field(default_factory=unset)
    missing: Array = field(default_factory=unset)
    rows: int = 0

    def _include(self, low: Array, high: Array, nonzero: Array, missing: Array) -> None:
        if len(self.low):
            low, high = np.fmin(self.low, low), np.fmax(self.high, high)
            nonzero, missing = self.nonzero + nonzero, self.missing + missing
        self.low, self.high, self.nonzero, self.missing = (
            low.astype(float),
            high.astype(float),
            nonzero,
            missing,
        )

    def update(self, block: Block, space: Workspace) -> None:
        self.rows += len(block)
        block = weighted_rows(block)
        if not len(block):
            return
        if blocks.all_finite(block.data):
            self.variances.update(block.data, block.weights, space)
            self._include(*blocks.extremes(block.data), np.zeros(block.data.shape[1], np.intp))
            return
        for piece in block.dense_pieces():
            gaps, values = piece.gaps(), piece.data.astype(np.float64)
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            self._include(
                low, high, np.count_nonzero(values, axis=0) - gaps.sum(axis=0), gaps.sum(axis=0)
            )
            weights = ~gaps * (1.0 if piece.weights is None else piece.weights[:, None])
            seen = Variances(squares=np.zeros(len(low)))
            seen.moments.anchor(np.nan_to_num(low))
            # Each value is a group of its own, with a weight for each feature.
            spread = seen.moments.pool(Groups(weights, np.where(gaps, 0, values - low)))
            seen.squares += dense.squares(spread)
            self.variances.merge(seen)

    def finish(self, space: Workspace) -> None:
        pass

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        if len(other.low):
            self.variances.merge(other.variances)
            self._include(other.low, other.high, other.nonzero, other.missing)
