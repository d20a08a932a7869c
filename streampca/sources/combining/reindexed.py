"""Some of a part's rows and columns, in any order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...kernels import sparse
from ...kernels.blocks import Matrix, is_dense, take_columns
from ...kernels.dense import row_slices
from ...storage.arrays import Session
from ...storage.memory import with_room_for_gaps
from ...storage.parts import Edges, Limits, Part, Rows, Wanted
from ..decoded import DecodedPart


@dataclass(frozen=True, eq=False)
class ReindexedPart(Part):
    """None stands for all. A column of -1 is absent, and reads as `fill`: 0 or NaN."""

    stored: Part
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    fill: float = 0.0

    def __post_init__(self) -> None:
        picks, dtype = (self.rows, self.columns), self.stored.dtype
        sizes = zip(self.stored.shape, picks, strict=True)
        vars(self).update(
            name=self.stored.name,
            shape=tuple(size if some is None else len(some) for size, some in sizes),
            dtype=with_room_for_gaps(dtype) if self.fill else dtype,
            sparse=self.stored.sparse,
        )

    @property
    def inner(self) -> Sequence[Part]:
        return [self.stored]

    def arrangement(self) -> Iterator[object]:
        yield self.rows, self.columns, self.fill

    @cached_property
    def _in_order(self) -> bool:
        return self.rows is None or bool((np.diff(self.rows) > 0).all())

    @cached_property
    def edges(self) -> Edges:
        if self.rows is None:
            return self.stored.edges
        count, stored = max(1, self.shape[0]), self.stored.edges
        if not self._in_order:  # each band is gathered from all over the part
            return Edges((0, count), 1, count)
        if stored.step == 1:
            return Edges(range(count + 1), 1, count)
        starts = [first for first, _ in stored.bands(0, self.stored.shape[0], stored.step)]
        return Edges(sorted({0, *self.rows.searchsorted(starts).tolist(), count}), 1, count)

    def transposed(self, chosen: Rows | None = None) -> Part:
        rows = self.columns
        if isinstance(self.stored, DecodedPart) and (own := self.stored.columns) is not None:
            rows = own if rows is None else own[rows]
        if self.rows is not None:
            chosen = np.sort(self.rows if chosen is None else self.rows[np.asarray(chosen, int)])
        return ReindexedPart(self.stored.transposed(chosen), rows, self.rows)

    def _across(self, data: Matrix) -> Matrix:
        if self.columns is None:
            return data
        if not (absent := self.columns < 0).any():
            return take_columns(data, self.columns)
        if not is_dense(data):  # whose absent columns come from an empty one at its end
            wider = sparse.csr(data.data, data.indices, data.indptr, data.shape[1] + 1)
            return take_columns(wider, self.columns)
        data = take_columns(data, self.columns).astype(self.dtype, copy=False)
        data[:, absent] = self.fill
        return data

    def _read(
        self, rows: np.ndarray, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        """Blocks of some rising stored rows. Both `wanted` and the blocks count among those."""

        def in_use(first: int, last: int) -> int:
            low, high = rows.searchsorted([first, last]).tolist()
            return wanted(low, high) if low < high else 0

        start, stop = int(rows[0]), int(rows[-1]) + 1
        for first, data in self.stored.blocks(start, stop, limits, session, in_use):
            low, high = rows.searchsorted([first, first + data.shape[0]]).tolist()
            if low < high:
                whole = high - low == data.shape[0]
                yield low, self._across(data if whole else data[rows[low:high] - first])

    def _gather(self, rows: np.ndarray, limits: Limits, session: Session) -> Matrix:
        from scipy.sparse import vstack

        rising, places = np.unique(rows, return_inverse=True)
        blocks = self._read(rising, limits, session, lambda first, last: last - first)
        pieces = [data.copy() for _, data in blocks]
        return (vstack(pieces, format="csr") if self.sparse else np.vstack(pieces))[places]

    def _stored_limits(self, limits: Limits) -> Limits:
        """A band here may stand for a whole chunk there, which is then decoded only once."""
        if self.rows is None:
            return limits
        step = self.stored.edges.step
        return Limits(
            limits.block_rows, max(limits.block_rows, step * limits.band_rows // self.edges.step)
        )

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        inner = self._stored_limits(limits)
        if self.rows is None:
            for first, data in self.stored.blocks(start, stop, inner, session, wanted):
                yield first, self._across(data)
        elif self._in_order and start < stop:
            rows = self.rows[start:stop]
            blocks = self._read(rows, inner, session, lambda a, b: wanted(start + a, start + b))
            yield from ((start + first, data) for first, data in blocks)
        else:
            for first, last in self.edges.bands(start, stop, limits.band_rows):
                if wanted(first, last):
                    band = self._gather(self.rows[first:last], inner, session)
                    for piece in row_slices(last - first, limits.block_rows):
                        yield first + piece.start, band[piece]

    def read_bytes(self, limits: Limits, threads: int) -> int:
        rows = min(limits.block_rows, self.stored.shape[0])
        rows += 0 if self._in_order else 2 * min(limits.band_rows, self.shape[0])
        row_bytes = 24 * max(self.shape[1], self.stored.shape[1])
        if self.sparse:
            row_bytes = 40 * (1 + self.stored_values // max(1, self.stored.shape[0]))
        return self.stored.read_bytes(self._stored_limits(limits), threads) + rows * row_bytes

    def written_rows(self) -> np.ndarray | None:
        written = self.stored.written_rows()
        return written if written is None or self.rows is None else written[self.rows]
