"""The ways to walk a source: by blocks of rows, or by blocks of features."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import DataError
from ..io.arrays import Tally
from ..io.cursor import Cursor
from ..io.parts import Limits
from ..io.source import Source, Span
from ..kernels import blocks
from ..kernels.blocks import Block
from ..kernels.dense import row_slices
from ..kernels.workspace import Workspace
from ..preprocessing import Steps


def checked_weights(values: np.ndarray, block: Block) -> np.ndarray:
    if not 0 <= values.min(initial=0) <= values.max(initial=0) < np.inf:
        row = int(np.argmin(np.isfinite(values) & (values >= 0)))
        raise DataError(
            f"sample_weight is {values[row]} for {block.place(row)}; it must be finite and "
            "not negative"
        )
    return values


def _with_targets(block: Block, targets: np.ndarray) -> Block:
    if not (finite := np.isfinite(targets).all(axis=1)).all():
        where = block.place(int(finite.argmin()))
        raise DataError(f"y is not finite for {where}; leave it out with `samples`")
    if block.data.dtype == np.float32 and (targets.astype(np.float32) == targets).all():
        targets = targets.astype(np.float32)  # so that X is not widened too
    return replace(block, data=blocks.side_by_side([block.data, targets]))


@dataclass(frozen=True, eq=False)
class RowScan:
    """Prepared blocks of rows, with their `weights`, and with `targets` as further columns."""

    source: Source
    steps: Steps = field(default_factory=Steps)
    weights: Source | None = None
    targets: Source | None = None

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.source, self.weights, self.targets) if source]

    @property
    def walked(self) -> Source:
        """The source whose units the spans count."""
        return self.source

    def inputs(self, span: Span) -> list[Any]:
        return self.source.inputs(span)

    def all_weights(self) -> np.ndarray | None:
        """The weight of each sample in use, in the order in which they are read."""
        if self.weights is None:
            return None
        chosen = self.source.chosen
        rows = Block(
            None, self.source.name, range(self.source.stored_rows) if chosen is None else chosen
        )
        with closing(Cursor(self.weights, Limits(2**16, 2**16))) as cursor:
            return checked_weights(cursor.beside(rows)[:, 0], rows)

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: Tally, inputs: Sequence[Any] = ()
    ) -> Iterator[Block]:
        stored: Any = self.source.blocks(span, limits, space, tally, inputs)
        with closing(stored), ExitStack() as stack:
            weights, targets = (
                side and stack.enter_context(closing(Cursor(side, limits)))
                for side in (self.weights, self.targets)
            )
            for block in stored:
                block = self.steps(block, space)
                if weights:
                    values = checked_weights(weights.beside(block)[:, 0], block)
                    block = replace(block, weights=values)
                yield _with_targets(block, targets.beside(block)) if targets else block


@dataclass(frozen=True, eq=False)
class FeatureScan:
    """Blocks whose rows are chosen features and whose columns are the samples in use.

    With `transposed`, features are read directly. Without, each band of them is gathered by reading
    every row, `row_limits` at a time, and the spans count chosen features.
    """

    rows: RowScan
    width: int
    transposed: Source | None
    row_limits: Limits

    @property
    def sources(self) -> list[Source]:
        return self.rows.sources

    @property
    def walked(self) -> Source:
        return self.transposed or self.rows.source

    def inputs(self, span: Span) -> list[Any]:
        return self.walked.inputs(span if self.transposed else self.walked.extent)

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: Tally, inputs: Sequence[Any] = ()
    ) -> Iterator[Block]:
        source = self.rows.source
        if self.transposed:
            samples = None if source.chosen is None else np.asarray(source.chosen)
            steps = Steps(self.rows.steps.preprocess, samples)
            for block in self.transposed.blocks(span, limits, space, tally, inputs):
                yield from steps(replace(block, transposed=True), space).dense_pieces()
            return
        dtype = np.float64 if self.rows.steps.changes_values else source.dtype
        for band in row_slices(span[1] - span[0], limits.band_rows):
            first, last = span[0] + band.start, span[0] + band.stop
            values = space.buffer("features", (source.shape[0], last - first), dtype)
            for block in self.rows.blocks(source.extent, self.row_limits, space, tally, inputs):
                at = slice(block.position, block.position + len(block))
                values[at] = blocks.to_dense(block.data[:, first:last])
            for piece in row_slices(last - first, limits.block_rows):
                rows = range(first + piece.start, first + piece.stop)
                yield Block(values[:, piece].T, source.name, rows, rows.start, transposed=True)
