"""Reading one source in step with another."""

from contextlib import closing

import numpy as np

from ..kernels.blocks import Block, Blocks, to_dense
from ..kernels.workspace import Workspace
from ..storage.arrays import ReadCounts
from ..storage.parts import Limits, count_before, index_from
from .source import Source


class Cursor:
    """Reads a second source, such as weights, in step with the blocks of the first."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self.source = source
        self.limits = Limits(limits.block_rows, max(limits.block_rows, source.band_rows))
        self._blocks: Blocks | None = None
        self._held: Block | None = None

    def beside(self, block: Block) -> np.ndarray:
        """The values for a block's rows, which must come after the last block's."""
        rows, offset = block.rows, block.offset
        if self._blocks is None:
            first, chosen = offset + int(rows[0]), self.source.chosen
            start = first if chosen is None else int(chosen[first])
            span = self.source.floor(start), self.source.extent[1]
            self._blocks = self.source.blocks(span, self.limits, Workspace(), ReadCounts())
        out, done = np.empty((len(rows), self.source.shape[1])), 0
        while done < len(rows):
            wanted = offset + rows[done]
            while self._held is None or self._held.position + len(self._held) <= wanted:
                self._held = next(self._blocks)
            start = self._held.position - offset
            stop = count_before(rows, start + len(self._held))
            out[done:stop] = to_dense(self._held.data[index_from(rows[done:stop], start)])
            done = stop
        return out

    def close(self) -> None:
        if self._blocks is not None:
            self._blocks.close()


def values_of(source: Source, rows: range | np.ndarray | None = None) -> np.ndarray:
    """Some rising rows of a side column in memory, or all of them in the order of an output."""
    wanted = range(source.shape[0]) if rows is None else rows
    if not len(wanted):
        return np.empty((0, source.shape[1]))
    with closing(Cursor(source, Limits(2**16, 2**16))) as cursor:
        values = cursor.beside(Block(None, source.name, wanted))
    return values if source.order is None else values[np.argsort(source.order)]
