"""Reading a box from chunks that we fetch and decode ourselves, for Zarr and HDF5 alike."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ..errors import ReadError
from ..kernels.workspace import CACHE_LINE, Workspace
from ..sizes import ceil_div
from . import codecs
from .arrays import Box, Fill, Session, StoredArray, cells, extent, largest_step
from .locations import Bytes, Location
from .remote import REQUESTS_IN_FLIGHT

SLICED_CHUNK_BYTES = 2**24  # larger uncompressed chunks are read in parts
GROUP_BYTES = 2**19  # of small chunks that are read, unshuffled and placed in one go
THREAD_BYTES = 2**20  # decoding that repays starting a thread


class Stored(NamedTuple):
    """Where a chunk's bytes are. A size of None means the whole file, which may not exist."""

    location: Location
    start: int
    size: int | None
    codecs: Sequence[str]

    def exists(self) -> bool:
        return self.size is not None or self.location.exists()


class LocatedChunks(StoredArray):
    """An array that can say where each of its chunks is stored."""

    location: Location

    @abstractmethod
    def locate(self, index: tuple[int, ...], session: Session) -> Stored | None: ...

    def written(self, box: Box, session: Session) -> bool:
        found = (self.locate(index, session) for index in self.chunks_in(box))
        return any(at.exists() for at in found if at)


def _one_run(found: Sequence[Stored | None], most: int) -> Stored | None:
    """A range of one file that holds all these chunks, if there is one of at most `most` bytes."""
    present = [at for at in found if at]
    if not present or any(at.size is None or at.location != present[0].location for at in present):
        return None
    first = min(at.start for at in present)
    size = max(at.start + (at.size or 0) for at in present) - first
    return Stored(present[0].location, first, size, ()) if size <= most else None


class _Piece(NamedTuple):
    """The overlap of a box and a group of like chunks; one entry per axis."""

    cells: tuple[range, ...]
    chunk_shape: tuple[int, ...]
    inside: Box  # of the group
    target: Box
    counted: tuple[int, ...]


Fetched = list[tuple[Bytes, Stored] | None]  # for each chunk of a piece, unless it is absent


class ChunkedArray(LocatedChunks):
    """`order` lists the axes as a chunk stores them, slowest first."""

    stamped = True  # whether `stamps` change when a chunk does

    def describe(self, names: Sequence[str], fill: Fill, order: Sequence[int]) -> None:
        """Needs `chunk_grid`. `names` are the codecs, as they were applied."""
        self.codecs: Sequence[str] = tuple(names)
        self.fill, self.order, boundaries = fill, tuple(order), self.chunk_grid
        self.chunk_shape = tuple(map(largest_step, boundaries))
        self.chunk_bytes = math.prod(self.chunk_shape) * self.dtype.itemsize
        # No codec doubles its input, so anything larger is damage, and is not read whole.
        self._most_stored = 2 * self.chunk_bytes + 2**16
        self.seconds_per_byte += sum(codecs.COMPRESSORS.get(name, 1e-10) for name in names)
        large = self.chunk_bytes > SLICED_CHUNK_BYTES
        self.sliced = large and not names and self.order[0] == 0 and self.location.seekable
        self.grid = (range(self.shape[0] + 1), *boundaries[1:]) if self.sliced else boundaries
        self._back = tuple(map(self.order.index, range(len(boundaries))))
        self.regular = all(isinstance(along, range) for along in boundaries)
        # Requests for remote chunks must be separate to be in flight together.
        grouped = self.regular and not self.remote and not self.sliced
        self.group_size = max(1, GROUP_BYTES // self.chunk_bytes) if grouped else 1

    def locate_all(self, group: Sequence[range], session: Session) -> list[Stored | None]:
        return [self.locate(index, session) for index in itertools.product(*group)]

    def _pieces(self, box: Box) -> list[_Piece]:
        axes: list[list[tuple[range, int, slice, slice, int]]] = []
        room = self.group_size
        for axis in reversed(range(len(box))):
            boundaries, part, along = self.chunk_grid[axis], box[axis], []
            touched = cells(boundaries, part)
            for at in range(0, len(touched), room):
                some = touched[at : at + room]
                low, high = boundaries[some.start], boundaries[some.stop]
                first, last = max(low, part.start), min(high, part.stop)
                read = min(high, self.shape[axis]) - low
                if self.sliced and not axis:
                    read = last - first
                inside = slice(first - low, last - low)
                target = slice(first - part.start, last - part.start)
                along.append((some, (high - low) // len(some), inside, target, read))
            axes.insert(0, along)
            room = max(1, room // max(1, len(touched)))
        return [_Piece(*zip(*piece, strict=True)) for piece in itertools.product(*axes)]

    def _fetch_one(self, at: Stored | None, space: Workspace | None) -> tuple[Bytes, Stored] | None:
        if at is None:
            return None
        # From a server, a plain request is cheaper than a range.
        whole = None if self.remote else self._most_stored
        size = whole if at.size is None else min(at.size, self._most_stored)
        try:
            return at.location.read(at.start, size, space), at
        except FileNotFoundError:
            if at.size is None:
                return None
            raise

    def _fetch(self, piece: _Piece, session: Session, space: Workspace | None) -> Fetched:
        fetched = self._fetch_all(piece, session, space)
        if session.tally.checksums and (self.remote or not self.stamped):
            rows = (piece.inside[0].start, piece.inside[0].stop) if self.sliced else ()
            for cell, each in zip(itertools.product(*piece.cells), fetched, strict=True):
                session.tally.checksums.note((self.token, *cell, *rows), each[0] if each else None)
        return fetched

    def _fetch_all(self, piece: _Piece, session: Session, space: Workspace | None) -> Fetched:
        found = self.locate_all(piece.cells, session)
        if self.sliced and (at := found[0]):
            row, rows = math.prod(piece.chunk_shape[1:]) * self.dtype.itemsize, piece.inside[0]
            start, size = at.start + rows.start * row, (rows.stop - rows.start) * row
            part = at._replace(start=start, size=size)
            return [self._fetch_one(part, space) if at.exists() else None]
        if len(found) == 1:
            return [self._fetch_one(found[0], space)]
        if run := _one_run(found, 3 * GROUP_BYTES):
            data, first = run.location.read(run.start, run.size, space), run.start
            return [at and (data[at.start - first :][: at.size], at) for at in found]
        return [self._fetch_one(at, None) for at in found]

    def _undecodable(self, piece: _Piece, number: int, at: Stored, error: Exception) -> ReadError:
        cell = list(itertools.product(*piece.cells))[number]
        corner = tuple(along[index] for along, index in zip(self.chunk_grid, cell, strict=True))
        return ReadError(
            f"{self.name}: chunk {cell}, which starts at {corner} and is stored in "
            f"{at.location.name}, cannot be decoded: {error}"
        )

    def _decode_group(self, piece: _Piece, fetched: Fetched, space: Workspace) -> Bytes:
        """The chunks' bytes, one after another."""
        size, itemsize = self.chunk_bytes, self.dtype.itemsize
        stack = space.buffer("group", (len(fetched), size), np.uint8)
        shuffled = all(each and list(each[1].codecs[:1]) == ["shuffle"] for each in fetched)
        for number, (each, row) in enumerate(zip(fetched, stack, strict=True)):
            if each is None:
                row.view(self.dtype)[:] = self.fill
                continue
            data, at = each
            try:
                row[:] = codecs.decode(data, at.codecs[shuffled:], size, itemsize, space, row)
            except ValueError as error:
                raise self._undecodable(piece, number, at, error) from None
        if not shuffled:
            return stack
        out = space.buffer("unshuffled", stack.shape, np.uint8)
        return codecs.unshuffle(stack, itemsize, out, space)

    def _decode(
        self, piece: _Piece, fetched: Fetched, space: Workspace, target: np.ndarray | None = None
    ) -> np.ndarray:
        """The piece's values, which are put straight into `target` where that saves a copy."""
        shape, inside, axes = piece.chunk_shape, piece.inside, range(len(self.shape))
        if not any(fetched):
            return np.broadcast_to(np.array(self.fill, self.dtype), extent(inside))
        if self.sliced:
            shape, inside = (extent(inside)[0], *shape[1:]), (slice(None), *inside[1:])
        if len(fetched) == 1 and fetched[0]:
            (data, at), size, into = fetched[0], math.prod(shape) * self.dtype.itemsize, None
            if target is not None and target.nbytes == size:
                stored = target.transpose(self.order)
                into = stored.reshape(-1).view(np.uint8) if stored.flags.c_contiguous else None
            try:
                data = codecs.decode(data, at.codecs, size, self.dtype.itemsize, space, into)
            except ValueError as error:
                raise self._undecodable(piece, 0, at, error) from None
        else:
            data = self._decode_group(piece, fetched, space)
        counts = list(map(len, piece.cells))
        stored = np.ndarray([*counts, *(shape[axis] for axis in self.order)], self.dtype, data)
        side_by_side = stored.transpose([i for a in axes for i in (a, len(axes) + self._back[a])])
        if target is not None and target.size == stored.size:  # which spares a copy to join them
            np.copyto(target.reshape(side_by_side.shape), side_by_side)
            return target
        return side_by_side.reshape([counts[axis] * shape[axis] for axis in axes])[inside]

    def _band(self, size: tuple[int, ...], space: Workspace) -> np.ndarray:
        """A buffer laid out so that copying a chunk into it writes long runs."""
        order = list(self.order)
        last = order[-1]
        if self.chunk_shape[last] < min(size[last], CACHE_LINE // self.dtype.itemsize):
            order = [last, *order[:-1]]
        band = space.buffer("band", [size[axis] for axis in order], self.dtype)
        return band.transpose(np.argsort(order))

    def read(self, box: Box, session: Session) -> np.ndarray:
        pieces = self._pieces(box)
        session.tally.values += sum(math.prod(piece.counted) for piece in pieces)
        if len(pieces) == 1:
            fetched = self._fetch(pieces[0], session, session.space)
            session.tally.absent_chunks += sum(each is None for each in fetched)
            return self._decode(pieces[0], fetched, session.space)
        band = self._band(extent(box), session.space)
        ahead: list[Future[Fetched]] = []
        if self.remote:
            pool = session.keep(
                "requests", lambda: session.enter_context(ThreadPoolExecutor(REQUESTS_IN_FLIGHT))
            )
            ahead = [pool.submit(self._fetch, piece, session, None) for piece in pieces]

        def work(space: Workspace, member: int, members: int) -> int:
            absent = 0
            for at in range(member, len(pieces), members):
                piece = pieces[at]
                fetched = ahead[at].result() if ahead else self._fetch(piece, session, space)
                target = band[piece.target]  # NumPy skips the copy of an array onto itself
                target[...] = self._decode(piece, fetched, space, target)
                absent += sum(each is None for each in fetched)
            return absent

        repaid = len(pieces) * self.group_size * self.chunk_bytes // THREAD_BYTES
        try:
            session.tally.absent_chunks += sum(session.space.share(work, min(len(pieces), repaid)))
        finally:
            for request in ahead:
                request.cancel()
        return band

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        count = math.prod(map(ceil_div, size, self.chunk_shape, strict=True))
        chunk = self.chunk_bytes
        if self.sliced:
            chunk = chunk * min(size[0], self.chunk_shape[0]) // self.chunk_shape[0]
            count += 1
        stages = 1 + sum(name not in codecs.CHECKSUMS for name in self.codecs)
        single = count == 1 and self.regular
        group = min(count, self.group_size)
        held = stages * chunk if group == 1 else group * (5 * chunk + 600) + 3 * GROUP_BYTES
        band = super().read_bytes(size, threads) + 600 * ceil_div(count, group or 1)
        fetched_ahead = 2 * count * chunk if self.remote else 0
        return (0 if single else band) + min(threads, count) * held + fetched_ahead
