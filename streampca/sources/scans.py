"""The ways to walk a source: by blocks of rows, or by blocks of features."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..errors import DataError
from ..kernels import blocks
from ..kernels.blocks import Block, Blocks
from ..kernels.dense import row_slices
from ..kernels.effects import Design
from ..kernels.workspace import Workspace
from ..storage.arrays import ReadCounts
from ..storage.parts import Limits
from .cursor import Cursor, values_of
from .source import Inputs, Source, Span
from .steps import Steps


def _dropped(block: Block, drops_samples: bool) -> np.ndarray:
    """The rows that their gaps leave out, whatever their weights and targets are."""
    gaps = [piece.gaps() for piece in block.dense_pieces()]
    return np.concatenate([g.any(axis=1) if drops_samples else g.all(axis=1) for g in gaps])


def _with_weights(block: Block, values: np.ndarray, drops_samples: bool) -> Block:
    values = values[:, 0]
    if not 0 <= values.min(initial=0) <= values.max(initial=0) < np.inf:
        values[np.isnan(values) & _dropped(block, drops_samples)] = 0
        if not (valid := np.isfinite(values) & (values >= 0)).all():
            row = int(valid.argmin())
            raise DataError(
                f"sample_weight is {values[row]} for {block.place(row)}; it must be finite and "
                "not negative"
            )
    return replace(block, sides={**block.sides, "sample_weight": values})


def _with_targets(block: Block, targets: np.ndarray, drops_samples: bool) -> Block:
    valid = np.isfinite(targets).all(axis=1)
    if not blocks.all_finite(block.data):
        valid |= _dropped(block, drops_samples)
        targets[np.isinf(targets) | _dropped(block, False)[:, None]] = np.nan
    if not valid.all():
        where = block.place(int(valid.argmin()))
        raise DataError(f"y is not finite for {where}; leave it out with `samples`")
    if block.data.dtype == np.float32 and (targets.astype(np.float32) == targets).all():
        targets = targets.astype(np.float32)  # so that X is not widened too
    return replace(block, data=blocks.side_by_side([block.data, targets]))


def _with_terms(name: str, block: Block, values: np.ndarray, drops_samples: bool) -> Block:
    """Groups, as their numbers, or covariates. Only a row that is left out anyway may lack them."""
    lacking = values[:, 0] < 0 if name == "groups" else ~np.isfinite(values).all(axis=1)
    if lacking.any():
        if (needed := lacking & ~_dropped(block, drops_samples)).any():
            raise DataError(
                f"{name} has no finite value for {block.place(int(needed.argmax()))}; "
                "leave it out with `samples`"
            )
        values[lacking] = 0
    column = values[:, 0].astype(np.intp) if name == "groups" else values
    return replace(block, sides={**block.sides, name: column})


# How each named side column joins a block, given whether a gap drops its sample.
SIDE_COLUMNS: dict[str, Callable[[Block, np.ndarray, bool], Block]] = {
    "sample_weight": _with_weights,
    "groups": partial(_with_terms, "groups"),
    "covariates": partial(_with_terms, "covariates"),
    "y": _with_targets,
}


@dataclass(eq=False)
class RowScan:
    """Blocks of rows that have been through `steps`, and have met their side columns."""

    source: Source
    steps: Steps = field(default_factory=Steps)
    sides: dict[str, Source] = field(default_factory=dict)
    drops_samples: bool = False
    design: Design | None = None
    levels: np.ndarray | None = None  # the labels of the groups

    @property
    def sources(self) -> list[Source]:
        return [self.source, *self.sides.values()]

    @property
    def walked(self) -> Source:
        """The source whose units the spans count."""
        return self.source

    def inputs(self, span: Span) -> list[Hashable]:
        return self.source.inputs(span)

    def all_of(self, name: str) -> np.ndarray | None:
        """A side column's row for each sample in use, in the order of reading; unchecked."""
        column = self.sides.get(name)
        return None if column is None else values_of(column, self.source.chosen)

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: ReadCounts, inputs: Inputs = ()
    ) -> Blocks:
        scan, columns = self, self.steps.columns
        if columns is not None and not self.steps.needs_whole_rows and (columns >= 0).all():
            needed, places = np.unique(columns, return_inverse=True)
            if narrow := self.source.narrowed(needed):  # which leaves the others' chunks unread
                scan = replace(self, source=narrow, steps=replace(self.steps, columns=places))
        stored = scan.source.blocks(span, limits, space, tally, inputs)
        return scan._prepared(stored, limits, space) if self.sides or self.steps else stored

    def _prepared(self, stored: Blocks, limits: Limits, space: Workspace) -> Blocks:
        with closing(stored), ExitStack() as stack:
            cursors = {
                name: stack.enter_context(closing(Cursor(side, limits)))
                for name, side in self.sides.items()
            }
            for block in stored:
                block = self.steps.first(block, space)
                for name, cursor in cursors.items():
                    block = SIDE_COLUMNS[name](block, cursor.beside(block), self.drops_samples)
                for piece in block.dense_pieces() if self.steps.effects else [block]:
                    yield self.steps.last(piece, space)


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

    def inputs(self, span: Span) -> list[Hashable]:
        return self.walked.inputs(span if self.transposed else self.walked.extent)

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: ReadCounts, inputs: Inputs = ()
    ) -> Blocks:
        source = self.rows.source
        if self.transposed:
            samples = None if source.chosen is None else np.asarray(source.chosen)
            steps = Steps(self.rows.steps.preprocess, samples, logged=source.logged)
            for block in self.transposed.blocks(span, limits, space, tally, inputs):
                block = steps(replace(block, transposed=True), space)
                yield from [block] if blocks.is_packed(block.data) else block.dense_pieces()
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
