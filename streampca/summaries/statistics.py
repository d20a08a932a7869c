"""Per-feature statistics that skip missing values."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..kernels import blocks, dense
from ..kernels.blocks import Block
from ..kernels.workspace import Array, Workspace
from .accumulator import weighted_rows
from .moments import Moments, Variances, unset


def _variances(values: Array, gaps: Array, weights: Array | None, shift: Array) -> Variances:
    """Of the values that are there, so with a weight for each feature. Overwrites `values`."""

    def subtract(row: Array) -> None:
        np.copyto(dense.with_each_row(np.subtract, values, row, values), 0, where=gaps)

    totals = dense.count_in_columns(~gaps).astype(float) if weights is None else weights @ ~gaps
    divisors, mean_weight = np.where(totals > 0, totals, 1), np.ones(len(totals))
    if weights is not None:
        largest = weights.max()  # squares of the weights themselves might underflow
        mean_weight = (weights * (weights / largest)) @ ~gaps / divisors * largest
    weights = dense.weights_or_ones(weights, len(values))
    subtract(shift)
    mean = weights @ values / divisors
    subtract(mean)
    moments = Moments(shift, mean, totals, mean_weight)
    return Variances(moments, weights @ np.square(values, out=values))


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
        self.low, self.high = low.astype(float), high.astype(float)
        self.nonzero, self.missing = nonzero, missing

    def update(self, block: Block, space: Workspace) -> None:
        self.rows += len(block)
        block = weighted_rows(block.with_data(blocks.widened(block.data, space)))
        if not len(block):
            return
        if blocks.all_finite(block.data):
            self.variances.update(block.data, block.weights, space)
            self._include(*blocks.extremes(block.data), np.zeros(block.data.shape[1], np.intp))
            return
        for piece in block.dense_pieces():
            gaps, values = piece.gaps(), blocks.in_float64(piece.data, "centred", space)
            low, high, nonzero = blocks.extremes(values)
            missing = dense.count_in_columns(gaps)
            self._include(low, high, nonzero - missing, missing)
            self.variances.merge(_variances(values, gaps, piece.weights, np.nan_to_num(low)))

    def finish(self, space: Workspace) -> None:
        pass

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        if len(other.low):
            self.variances.merge(other.variances)
            self._include(other.low, other.high, other.nonzero, other.missing)
