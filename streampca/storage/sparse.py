"""CSR and CSC matrices whose three arrays may be anywhere."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..errors import ReadError
from ..kernels import sparse
from ..kernels.blocks import Matrix
from ..kernels.dense import row_slices
from ..sizes import ceil_div, round_up
from .arrays import ReadCounts, Session, StoredArray, cells, cut, largest_step
from .memory import MemoryArray
from .parts import Edges, Limits, Part, Rows, Wanted

SCAN_LINES, SCAN_ENTRIES = 2**16, 2**19
ROW_BINS = 2**16  # in which the entries of a CSC matrix are counted


class _Lines(NamedTuple):
    """Consecutive rows of a CSR matrix or columns of a CSC one. `indptr` begins at 0."""

    first: int
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray


class _Forward:
    """Reads rising ranges of a 1-D array, decoding each chunk once though ranges end mid-chunk.

    `on_absent` is given each absent chunk that is met.
    """

    def __init__(
        self, array: StoredArray, session: Session, on_absent: Callable[[StoredArray, slice], None]
    ) -> None:
        self.array, self.session, self.on_absent = array, session, on_absent
        self.start, self.held = 0, np.empty(0, array.dtype)

    def take(self, start: int, stop: int) -> np.ndarray:
        end = self.start + len(self.held)
        if start == stop:
            return self.held[:0]
        if stop > end or start < self.start:
            kept = self.held[start - self.start :] if self.start <= start < end else self.held[:0]
            boundaries, first = self.array.grid[0], start + len(kept)
            last = min(boundaries[cells(boundaries, slice(first, stop)).stop], self.array.shape[0])
            absent = self.session.tally.absent_chunks
            fresh = self.array.read((slice(first, last),), self.session)
            # A stored array's buffer is reused.
            copied = len(kept) or not isinstance(self.array, MemoryArray)
            self.start, self.held = start, np.concatenate([kept, fresh]) if copied else fresh
            if self.session.tally.absent_chunks > absent:
                for chunk in cut(self.array.chunk_grid[0], slice(first, last)):
                    if not self.array.written((chunk,), self.session):
                        self.on_absent(self.array, chunk)
        return self.held[start - self.start : stop - self.start]


@dataclass(frozen=True, eq=False)
class SparsePart(Part):
    """`by_rows` says that `indptr` runs along the rows. Nothing that the arrays hold is trusted.

    Unless `guarded`, every absent chunk is read as the fill value.
    """

    name: str
    shape: tuple[int, int]
    by_rows: bool
    data: StoredArray
    indices: StoredArray
    indptr: StoredArray
    guarded: bool = field(default=True, kw_only=True)
    sparse = True

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.data.dtype)
        data, indices, indptr = shapes = [array.shape for array in self.arrays]
        if len(data) != 1 or indices != data or indptr != (self._lines[0] + 1,):
            raise ReadError(
                f"{self.name}: data, indices and indptr have shapes {shapes}, "
                f"which do not make a sparse matrix of shape {self.shape}"
            )
        if not {self.indices.dtype.kind, self.indptr.dtype.kind} <= set("iu"):
            raise ReadError(f"{self.name}: indices and indptr are not integers")

    @property
    def arrays(self) -> Sequence[StoredArray]:
        return [self.data, self.indices, self.indptr]

    @property
    def _lines(self) -> tuple[int, int]:
        """The shape as stored: how many lines `indptr` delimits, and their length."""
        return self.shape if self.by_rows else (self.shape[1], self.shape[0])

    @property
    def edges(self) -> Edges:
        rows = max(1, self.shape[0])
        return Edges(range(0, rows + 1, 1 if self.by_rows else rows), 1, rows)

    def transposed(self, chosen: Rows | None = None) -> Part:
        return replace(self, shape=(self.shape[1], self.shape[0]), by_rows=not self.by_rows)

    def _entries(self, rows: int) -> int:
        """The most entries to hold in place of `rows` rows, which may be fuller than average."""
        average = rows * self.stored_values // max(1, self.shape[0])
        return min(self.stored_values, average + average // 4 + 1)

    def _may_be_zeros(self, array: StoredArray, chunk: slice) -> bool:
        """Whether an absent chunk is one that a whole matrix leaves out, for being all zeros.

        That takes empty lines at the start, or entries that are each the first of their line.
        """
        if array is self.data:
            return False
        with Session() as session:

            def bound(line: int) -> int:
                return int(self.indptr.read((slice(line, line + 1),), session)[0])

            lines = range(self.indptr.shape[0])
            first = bisect_left(lines, chunk.start if array is self.indices else 1, key=bound)
            if array is self.indices:
                last = bisect_left(lines, chunk.stop, key=bound)
                starts = self.indptr.read((slice(first, last),), session) if first < last else ()
                return len(np.unique(starts)) == chunk.stop - chunk.start
            if first == len(lines):
                return not self.stored_values
            if first < chunk.stop or bound(first) > min(self._lines[1], self.stored_values):
                return False
            # Lines whose bounds are lost run together, and so repeat their indices.
            line = self.indices.read((slice(0, bound(first)),), session)
            return len(np.unique(line)) == len(line)

    def _refuse_lost(self, array: StoredArray, chunk: slice) -> None:
        if self.guarded and not (array.omits_fill and self._may_be_zeros(array, chunk)):
            array.verify()  # a store that has gone is the better explanation
            raise ReadError(
                f"{array.name}: entries {chunk.start} to {chunk.stop - 1} have no stored chunk, so "
                "they are lost, or are all the fill value. Copy the file again, or pass "
                'unwritten="fill" to read them as the fill value'
            )

    def _stored_lines(
        self, lines: range, most_lines: int, most_entries: int, session: Session, wanted: Wanted
    ) -> Iterator[_Lines]:
        # Only `data` counts towards the passes made.
        tally = ReadCounts(checksums=session.tally.checksums)
        uncounted = session.keep(self, lambda: session.enter_context(Session(session.space, tally)))
        uncounted.tally.absent_chunks = 0
        data = _Forward(self.data, session, self._refuse_lost)
        indices, indptr = (_Forward(each, uncounted, self._refuse_lost) for each in self.arrays[1:])
        start, stop = lines.start, lines.stop
        while start < stop:
            bounds = indptr.take(start, min(start + most_lines, stop) + 1).astype(np.int64)
            wrong = (np.diff(bounds) < 0) | (bounds[:-1] < 0) | (bounds[1:] > self.stored_values)
            wrong[0] |= start == 0 and bounds[0] != 0
            if wrong.any():
                at = int(wrong.argmax())
                raise ReadError(
                    f"{self.name}: indptr goes from {bounds[at]} to {bounds[at + 1]} at position "
                    f"{start + at}; it must rise from 0 to at most {self.stored_values}"
                )
            count = max(1, int(bounds.searchsorted(bounds[0] + most_entries, "right")) - 1)
            if wanted(start, start + count):
                first, last = int(bounds[0]), int(bounds[count])
                values, positions = data.take(first, last), indices.take(first, last)
                yield _Lines(start, values, positions, bounds[: count + 1] - first)
            start += count
        session.tally.absent_chunks += uncounted.tally.absent_chunks

    def _place(self, lines: _Lines) -> str:
        kind, last = "rows" if self.by_rows else "columns", lines.first + len(lines.indptr) - 2
        return f"{self.name}, {kind} {lines.first} to {last}"

    def _checked(self, lines: _Lines) -> Matrix:
        length, place = self._lines[1], self._place(lines)
        return sparse.checked(lines.data, lines.indices, lines.indptr, length, place)

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        if self.by_rows:
            rows, entries = range(start, stop), self._entries(limits.block_rows)
            for lines in self._stored_lines(rows, limits.block_rows, entries, session, wanted):
                yield lines.first, self._checked(lines)
            return
        for first, last in self._bands(start, stop, self._entries(limits.band_rows), session):
            if wanted(first, last):
                band = self._gather(first, last, session)
                for piece in row_slices(last - first, limits.block_rows):
                    yield first + piece.start, band[piece]
                del band

    def _scan(self, session: Session) -> Iterator[_Lines]:
        """All of a CSC matrix."""
        columns = range(self.shape[1])
        return self._stored_lines(columns, SCAN_LINES, SCAN_ENTRIES, session, lambda *_: True)

    def _bands(
        self, start: int, stop: int, entries: int, session: Session
    ) -> Iterator[tuple[int, int]]:
        """Ranges of rows of a CSC matrix that hold about `entries` each, at the cost of a scan."""
        if self.stored_values <= entries:
            yield start, stop
            return
        width = ceil_div(self.shape[0], ROW_BINS)
        counts = np.zeros(ceil_div(self.shape[0], width), np.int64)
        for lines in self._scan(session):
            sparse.check_indices(lines.indices, self.shape[0], self._place(lines))
            counts += np.bincount(lines.indices.astype(np.intp) // width, minlength=len(counts))
        totals = np.concatenate([[0], counts.cumsum()])
        while start < stop:
            fitting = int(totals.searchsorted(totals[start // width] + entries, "right")) - 1
            end = min(stop, max(fitting, start // width + 1) * width)
            yield start, end
            start = end

    def _gather(self, first: int, last: int, session: Session) -> Matrix:
        """Rows of a CSC matrix, which takes a scan of all of it."""
        from scipy.sparse import vstack

        whole, scanned = last - first == self.shape[0], map(self._checked, self._scan(session))
        pieces = [columns if whole else columns[:, first:last] for columns in scanned]
        stacked = vstack(pieces, format="csr")
        del pieces
        return stacked.T.tocsr()

    def read_bytes(self, limits: Limits, threads: int) -> int:
        scanned = min(SCAN_ENTRIES, self.stored_values)
        entries = self._entries(limits.block_rows) if self.by_rows else scanned
        held = 16 * entries
        for array in (self.data, self.indices):
            step = largest_step(array.grid[0])
            size = round_up(entries, step) + step
            copies = 0 if isinstance(array, MemoryArray) else 2
            held += array.read_bytes([size], threads) + copies * size * array.dtype.itemsize
        if not self.by_rows:  # a band's pieces, their stack, and its transpose
            each = 4 + max(4, self.dtype.itemsize, 8 * (self.dtype.kind in "iu"))
            held += 3 * each * self._entries(limits.band_rows)
            held += 16 * min(limits.band_rows, self.shape[0])
        return held
