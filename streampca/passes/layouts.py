"""Which way a source's values lie in its storage, and what reading along features must track."""

import numpy as np

from ..formats.genotypes.arrays import CallPart
from ..kernels import blocks, dense
from ..kernels.blocks import Block
from ..sources.source import Source
from ..storage.arrays import Reversed, StoredArray, largest_step
from ..storage.parts import DensePart, Part


def _stored_parts(source: Source) -> list[Part]:
    """As they are stored, of a source whose features can be read as rows."""
    if len(source.parts) != 1 or source.sparse:
        return []
    turned = source.transposed().parts
    return [getattr(part, "stored", part) for part in turned]


def has_packed_calls(source: Source) -> bool:
    parts = _stored_parts(source)
    return bool(parts) and all(isinstance(part, CallPart) and part.packed for part in parts)


def _strides(array: StoredArray) -> tuple[int, ...]:
    if isinstance(array, Reversed):
        return _strides(array.array)[::-1]
    return getattr(getattr(array, "values", array), "strides", ())


def _lies_by_rows(part: Part) -> bool:
    """Whether a chunk spans more of a row than of a column, or else rows are runs of bytes."""
    if not isinstance(part, DensePart) or not (part.row_axes and part.column_axes):
        return False
    array, down, across = part.array, part.row_axes, part.column_axes
    if isinstance(part, CallPart):
        return part.packed
    if strides := _strides(array):
        return min(abs(strides[a]) for a in across) < min(abs(strides[a]) for a in down)
    chunked = any(largest_step(boundaries) > 1 for boundaries in array.grid)
    turned = part.transposed()
    return chunked and part.edges.step * turned.shape[0] < turned.edges.step * part.shape[0]


def is_feature_major(source: Source) -> bool:
    parts = _stored_parts(source)
    return bool(parts) and all(map(_lies_by_rows, parts))


def without_values(block: Block, unseen: np.ndarray | None) -> np.ndarray:
    """Which of the `unseen` samples (None for all) have no value in a block of features."""
    unseen = np.arange(block.data.shape[1]) if unseen is None else unseen
    for rows in dense.row_slices(len(block), 2**16 // max(1, len(unseen))) if len(unseen) else ():
        values = blocks.to_dense(blocks.take_columns(block.data[rows], unseen))
        if not len(unseen := unseen[np.isnan(values).all(axis=0)]):
            break
    return unseen
