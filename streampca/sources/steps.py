"""What happens to each block between the file and a summary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..errors import DataError
from ..kernels import blocks
from ..kernels.blocks import Block
from ..kernels.effects import Effects
from ..kernels.workspace import Workspace
from ..options import Step


def _log1p(block: Block) -> Block:
    values = blocks.stored_values(block.data)
    if (outside := values <= -1).any():  # the NaN that this gives would pass for a missing value
        raise DataError(
            f"{block.place(*blocks.find(block.data, outside))} is {values[outside][0]}, "
            'and "log1p" needs values above -1. Has the data been scaled already?'
        )
    return replace(block, data=blocks.map_values(block.data, partial(np.log1p, dtype=np.float64)))


def _check_counts(block: Block) -> None:
    """scanpy's note of a log1p stays when the counts are put back, so the values decide."""
    values = blocks.stored_values(block.data)
    if (fractions := values % 1 > 0).any():
        raise DataError(
            f"{block.place(*blocks.find(block.data, fractions))} is {values[fractions][0]:.4g}, "
            'and uns["log1p"] says that the data has been logged, which preprocess would do again. '
            'Give the counts, as with dataset="layers/counts", or delete a stale uns["log1p"]'
        )


def _row_factors(block: Block, step: Step, space: Workspace) -> np.ndarray:
    """Rows of zeros stay as they are."""
    totals = blocks.row_totals(block.data, step == "l2", space)
    if isinstance(step, Mapping):
        wanted, found = step["normalize_total"], totals
    else:
        wanted, found = 1, np.sqrt(totals)
    return wanted / np.where(found == 0, wanted, found)


def _call(block: Block, step: Step) -> Block:
    assert callable(step)
    result = blocks.as_matrix(step(block.data.astype(np.float64)), "preprocess")  # on a copy
    if result.shape != block.data.shape:
        raise DataError(
            f"preprocess turned a block of shape {block.data.shape} into {result.shape}; it must "
            "keep the shape. Use `features` and `samples` to leave things out"
        )
    return replace(block, data=result)


def _take(block: Block, columns: np.ndarray | None, space: Workspace) -> Block:
    """A column of -1 is absent from the data, and becomes zeros."""
    if columns is None:
        return block
    numbers = columns if block.columns is None else block.columns[columns]
    data = blocks.take_columns(block.data, columns, space)
    if len(absent := np.flatnonzero(columns < 0)):
        data = blocks.with_columns(data, absent, np.zeros(len(absent)))
    return replace(block, data=data, columns=numbers)


def _poisson(block: Block, space: Workspace) -> Block:
    values = blocks.stored_values(block.data)
    if (negative := values < 0).any():
        raise DataError(
            f"{block.place(*blocks.find(block.data, negative))} is {values[negative][0]}, and "
            'scale="poisson" needs counts, which are not negative'
        )
    data = blocks.in_float64(block.data, "counts", space)
    totals = blocks.row_totals(data, False, space)
    return replace(block, data=blocks.scale_rows(data, np.where(totals > 0, totals, 1) ** -0.5))


@dataclass(eq=False)
class Steps:
    """Each field is a step, in this order. Those from `effects` on come after the side columns."""

    preprocess: tuple[Step, ...] = ()
    columns: np.ndarray | None = None
    poisson: bool = False  # whether each row is divided by the root of its sum
    effects: Effects | None = None  # to subtract
    stand_ins: tuple[np.ndarray, np.ndarray] | None = None  # absent columns, and their values
    fill: np.ndarray | None = None  # for gaps
    bounds: np.ndarray | None = None  # to clip to
    order: np.ndarray | None = None  # that columns are put in first, for a callable's sake
    flipped: np.ndarray | None = None  # stored columns that count the other allele; undone first
    logged: float = 0  # not zero if the data says that it has been through log1p

    def __bool__(self) -> bool:
        return self.changes_values or self.columns is not None

    @property
    def needs_whole_rows(self) -> bool:
        if self.poisson or self.effects or self.fill is not None:
            return True
        return any(step != "log1p" for step in self.preprocess)

    @property
    def changes_values(self) -> bool:
        scaled = bool(self.preprocess or self.poisson or self.effects or self.stand_ins)
        scaled |= self.flipped is not None
        return scaled or self.fill is not None or self.bounds is not None

    @property
    def bytes_per_value(self) -> int:
        """Of the copies that may exist at once."""
        copies = len(self.preprocess) + (self.fill is not None) + (self.bounds is not None)
        copies += self.poisson + bool(self.effects) + bool(self.stand_ins)
        copies += self.flipped is not None
        takes_columns = self.columns is not None or self.order is not None
        return 8 * (min(copies, 2) + bool(copies) + takes_columns)

    def __call__(self, block: Block, space: Workspace) -> Block:
        return self.last(self.first(block, space), space)

    def first(self, block: Block, space: Workspace) -> Block:
        if self:
            block = block.with_data(blocks.widened(block.data, space))
        if self.logged and "log1p" in self.preprocess:
            _check_counts(block)
        if self.flipped is not None:
            counts = blocks.to_dense(block.data).astype(np.float64)
            counts[:, self.flipped] = 2 - counts[:, self.flipped]
            block = replace(block, data=counts)
        block = _take(block, self.order, space)
        # Columns are chosen as soon as no step needs the others, so that less is computed.
        last = max((at for at, step in enumerate(self.preprocess) if step != "log1p"), default=-1)
        if last < 0:
            block = _take(block, self.columns, space)
        for at, step in enumerate(self.preprocess):
            columns = self.columns if at == last else None
            if step == "log1p":
                block = _log1p(block)
            elif callable(step):
                block = _take(_call(block, step), columns, space)
            else:
                block = block.with_data(blocks.in_float64(block.data, "normalised", space))
                factors, block = _row_factors(block, step, space), _take(block, columns, space)
                block = replace(block, data=blocks.scale_rows(block.data, factors))
        return _poisson(block, space) if self.poisson else block

    def last(self, block: Block, space: Workspace) -> Block:
        """With `effects`, the block must be dense."""
        if self.effects:
            block = replace(block, data=self.effects.residuals(block, space))
        if self.stand_ins:
            block = replace(block, data=blocks.with_columns(block.data, *self.stand_ins))
        if self.fill is not None and not blocks.all_finite(block.data):
            block = replace(block, data=blocks.fill_gaps(block.data, self.fill))
        if self.bounds is not None:
            if not blocks.all_finite(block.data):
                block.refuse_infinity()  # which clipping would hide
            block = replace(block, data=blocks.clip(block.data, *self.bounds))
        return block
