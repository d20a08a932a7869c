"""A sparse matrix in Matrix Market's text, which can only be read from its start."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from ..errors import ReadError, UnsupportedDataError
from ..kernels.blocks import Matrix
from ..kernels.dense import exact_float, row_slices
from .arrays import Box, Session, StoredArray
from .locations import LocalLocation
from .parts import Edges, Limits, Part, Rows, Wanted

TEXT_BYTES = 2**20  # parsed at a time


@contextmanager
def text_file(path: str) -> Iterator[BinaryIO]:
    try:
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            yield file  # type: ignore[misc]
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise ReadError(f"{path} is damaged or cannot be read: {error}") from None


def _header(file: BinaryIO) -> bytes:
    """The banner and the line of sizes."""
    return file.readline(256) + next((x for x in file if x.strip()[:1] not in b"%"), b"")


class Entries(StoredArray):
    """The file's entries. `by_columns` says that it begins as Cell Ranger's do, sorted that way."""

    seconds_per_byte = 2e-8

    def __init__(self, location: LocalLocation) -> None:
        from scipy.io import mminfo

        self.name = location.path
        self.watch(location)
        with text_file(self.name) as file:
            *self.size, count, layout, field, symmetry = mminfo(io.BytesIO(_header(file)))
        if (layout, symmetry) != ("coordinate", "general") or field not in ("integer", "real"):
            raise UnsupportedDataError(
                f"{self.name} is {layout} {field} {symmetry}; only coordinate, integer or real, "
                "general is read. Load it with scipy.io.mmread"
            )
        self.shape, self.dtype = (count,), np.dtype(int if field == "integer" else float)
        with closing(self.pieces(Session())) as pieces:
            first = next(iter(pieces), None)
        steps = np.diff(first.col) if first is not None else np.zeros(1)
        self.by_columns = bool((steps >= 0).all() and (steps == 0).any())

    def read(self, box: Box, session: Session) -> np.ndarray:
        raise UnsupportedDataError(f"{self.name} is text, so it is read only from its start")

    def pieces(self, session: Session) -> Matrix:
        """A generator of COO matrices of the full shape, whose sum is the matrix."""
        from scipy.io import mmread

        seen = 0
        with text_file(self.name) as file:
            banner = _header(file).partition(b"\n")[0]
            while text := file.read(TEXT_BYTES) + file.readline(TEXT_BYTES):
                if text := text.strip():
                    seen += (count := text.count(b"\n") + 1)
                    head = b"%s\n%d %d %d\n" % (banner, self.size[0], self.size[1], count)
                    session.tally.values += count
                    yield mmread(io.BytesIO(head + text + b"\n"), spmatrix=False)
            if seen != self.shape[0]:
                raise ValueError(f"it has {seen:,} entries, but declares {self.shape[0]:,}")


@dataclass(frozen=True, eq=False)
class MarketPart(Part):
    """With `by_rows`, the file's rows are the part's; else its columns are."""

    entries: Entries
    by_rows: bool = False
    sparse = True

    def __post_init__(self) -> None:
        shape = tuple(self.entries.size[:: 1 if self.by_rows else -1])
        vars(self).update(name=self.entries.name, shape=shape, dtype=self.entries.dtype)

    @property
    def arrays(self) -> Sequence[StoredArray]:
        return [self.entries]

    @property
    def edges(self) -> Edges:
        return Edges((0, max(1, self.shape[0])), 1, max(1, self.shape[0]))

    def transposed(self, chosen: Rows | None = None) -> Part:
        return replace(self, by_rows=not self.by_rows)

    @property
    def _streams(self) -> bool:
        return self.entries.by_columns and not self.by_rows

    def _pieces(self, session: Session) -> Iterator[tuple[np.ndarray, ...]]:
        for piece in session.enter_context(closing(self.entries.pieces(session))):
            yield *piece.coords[:: 1 if self.by_rows else -1], piece.data

    def _band(self, pieces: list[tuple[np.ndarray, ...]], first: int, last: int) -> Matrix:
        from scipy.sparse import csr_array

        rows, columns, values = map(np.concatenate, zip(*pieces, strict=True))
        values = values.astype(exact_float(self.dtype), copy=False)
        return csr_array((values, (rows - first, columns)), (last - first, self.shape[1]))

    def _streamed(self, session: Session) -> Iterator[tuple[int, Matrix]]:
        held: list[tuple[np.ndarray, ...]] = [(np.empty(0, np.int32),) * 3]
        first = 0
        for piece in self._pieces(session):
            if (np.diff(piece[0], prepend=first) < 0).any():
                raise ReadError(
                    f"{self.name} begins in the order of its cells, but leaves it after cell "
                    f"{first}; sort its entries by their second number"
                )
            last = int(piece[0][-1])  # which may go on in the next piece
            whole = int(piece[0].searchsorted(last))
            if last > first:
                yield first, self._band([*held, tuple(a[:whole] for a in piece)], first, last)
                first, held = last, []
            held.append(tuple(a[whole:] for a in piece))
        yield first, self._band(held, first, self.shape[0])

    def _entries(self, rows: int) -> int:
        return min(self.stored_values, 5 * rows * self.stored_values // (4 * self.shape[0]) + 1)

    def _gathered(
        self, start: int, stop: int, most: int, session: Session
    ) -> Iterator[tuple[int, Matrix]]:
        """Bands of about `most` entries, at a scan for each and one to count them."""
        totals = np.zeros(self.shape[0] + 1, int)
        for rows, _, _ in self._pieces(session) if most < self.stored_values else ():
            np.add.at(totals, rows + 1, 1)
        totals = totals.cumsum()
        while start < stop:
            end = min(
                stop, max(start + 1, int(totals.searchsorted(totals[start] + most, "right")) - 1)
            )
            kept = ((p, (p[0] >= start) & (p[0] < end)) for p in self._pieces(session))
            yield start, self._band([tuple(a[k] for a in p) for p, k in kept], start, end)
            start = end

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        if not wanted(start, stop):
            return
        gathered = self._gathered(start, stop, self._entries(limits.band_rows), session)
        # To the end of the file, where a late entry or a failed checksum would show.
        for first, band in self._streamed(session) if self._streams else gathered:
            low, high = max(start, first), min(stop, first + band.shape[0])
            for piece in row_slices(max(0, high - low), limits.block_rows):
                rows = range(low, high)[piece]
                yield rows.start, band[rows.start - first : rows.stop - first]

    def read_bytes(self, limits: Limits, threads: int) -> int:
        band = 0 if self._streams else 64 * self._entries(limits.band_rows)
        return min(24 * TEXT_BYTES, 200 * self.stored_values) + band + 24 * self.shape[0]
