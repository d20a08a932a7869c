"""Reading a box from chunks that we fetch and decode ourselves, for Zarr and HDF5 alike."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..errors import ReadError
from ..kernels.workspace import CACHE_LINE, Workspace
from ..sizes import ceil_div
from . import codecs
from .arrays import Array, Box, Session, Ticks, cells, extent, largest_step
from .locations import Bytes, Location
from .remote import REQUESTS_IN_FLIGHT

SLICED_CHUNK_BYTES = 2**24  # larger uncompressed chunks are read in parts
THREAD_BYTES = 2**20  # decoding that repays starting a thread


class Stored(NamedTuple):
    """Where a chunk's bytes are. A size of None means the whole file, which may not exist."""

    location: Location
    start: int
    size: int | None
    codecs: Sequence[str]


def is_present(at: Stored | None) -> bool:
    return at is not None and (at.size is not None or at.location.exists())


class _Piece(NamedTuple):
    """The overlap of a chunk and a box; one entry per axis."""

    cell: tuple[int, ...]
    shape: tuple[int, ...]
    inside: Box
    target: Box
    counted: tuple[int, ...]


class ChunkedArray(Array):
    """`order` lists the axes as a chunk stores them, slowest first."""

    location: Location
    ticks: tuple[Ticks, ...]
    codecs: Sequence[str]
    fill: Any
    order: tuple[int, ...]

    def describe(
        self, ticks: tuple[Ticks, ...], names: Sequence[str], fill: Any, order: Any
    ) -> None:
        self.ticks, self.codecs, self.fill, self.order = ticks, tuple(names), fill, tuple(order)
        self.chunk_shape = tuple(map(largest_step, ticks))
        self.chunk_bytes = math.prod(self.chunk_shape) * self.dtype.itemsize
        self.seconds_per_byte += sum(codecs.COMPRESSORS.get(name, 1e-10) for name in names)
        large = self.chunk_bytes > SLICED_CHUNK_BYTES
        self.sliced = large and not names and self.order[0] == 0 and self.location.seekable
        self._back = tuple(np.argsort(self.order).tolist())

    @abstractmethod
    def locate(self, index: tuple[int, ...], session: Session) -> Stored | None: ...

    @cached_property
    def grid(self) -> tuple[Ticks, ...]:
        return (range(self.shape[0] + 1), *self.ticks[1:]) if self.sliced else self.ticks

    @property
    def chunk_grid(self) -> tuple[Ticks, ...]:
        return self.ticks

    def written(self, box: Box, session: Session) -> bool:
        return any(is_present(self.locate(index, session)) for index in self.chunks_in(box))

    def _pieces(self, box: Box) -> list[_Piece]:
        axes = []
        for axis, (ticks, part, size) in enumerate(zip(self.ticks, box, self.shape, strict=True)):
            along = []
            for cell in cells(ticks, part):
                low, high = ticks[cell], ticks[cell + 1]
                first, last = max(low, part.start), min(high, part.stop)
                counted = last - first if self.sliced and not axis else min(high, size) - low
                target = slice(first - part.start, last - part.start)
                along.append((cell, high - low, slice(first - low, last - low), target, counted))
            axes.append(along)
        return [_Piece(*zip(*piece, strict=True)) for piece in itertools.product(*axes)]

    def _fetch(
        self, piece: _Piece, session: Session, space: Workspace | None
    ) -> tuple[Bytes, Any] | None:
        at = self.locate(piece.cell, session)
        if at is None:
            return None
        start, size = at.start, at.size
        if self.sliced:
            row = math.prod(piece.shape[1:]) * self.dtype.itemsize
            start, size = start + piece.inside[0].start * row, extent(piece.inside)[0] * row
        # No codec doubles its input, so anything larger is damage, and is not read whole.
        most = 2 * self.chunk_bytes + 2**16
        if size is not None:
            size = min(size, most)
        elif not self.remote:  # where a plain request is cheaper than a range
            size = most
        try:
            return at.location.read(start, size, space), at
        except FileNotFoundError:
            if at.size is None:
                return None
            raise

    def _decode(
        self,
        piece: _Piece,
        fetched: tuple[Bytes, Stored],
        space: Workspace,
        target: np.ndarray | None = None,
    ) -> np.ndarray:
        """The piece's values, decoded straight into `target` if it has the chunk's layout."""
        (data, at), shape, inside = fetched, piece.shape, piece.inside
        if self.sliced:
            shape, inside = (extent(inside)[0], *shape[1:]), (slice(None), *inside[1:])
        size = math.prod(shape) * self.dtype.itemsize
        into = None
        if target is not None and target.nbytes == size:
            target = target.transpose(self.order)
            into = target.reshape(-1).view(np.uint8) if target.flags.c_contiguous else None
        try:
            data = codecs.decode(data, at.codecs, size, self.dtype.itemsize, space, into)
        except ValueError as error:
            corner = tuple(ticks[cell] for ticks, cell in zip(self.ticks, piece.cell, strict=True))
            raise ReadError(
                f"{self.name}: chunk {piece.cell}, which starts at {corner} and is stored in "
                f"{at.location.name}, cannot be decoded: {error}"
            ) from None
        stored = np.ndarray([shape[axis] for axis in self.order], self.dtype, data)
        return stored.transpose(self._back)[inside]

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
            if fetched := self._fetch(pieces[0], session, session.space):
                return self._decode(pieces[0], fetched, session.space)
            session.tally.absent_chunks += 1
            return np.broadcast_to(np.array(self.fill, self.dtype), extent(box))
        band = self._band(extent(box), session.space)
        ahead: list[Any] = []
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
                target[...] = self._decode(piece, fetched, space, target) if fetched else self.fill
                absent += not fetched
            return absent

        try:
            members = min(len(pieces), len(pieces) * self.chunk_bytes // THREAD_BYTES)
            session.tally.absent_chunks += sum(session.space.share(work, members))
        finally:
            for request in ahead:
                request.cancel()
        return band

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        count = math.prod(map(ceil_div, size, self.chunk_shape))
        chunk = self.chunk_bytes
        if self.sliced:
            chunk = chunk * min(size[0], self.chunk_shape[0]) // self.chunk_shape[0]
            count += 1
        stages = 1 + sum(name not in codecs.CHECKSUMS for name in self.codecs)
        single = count == 1 and all(isinstance(ticks, range) for ticks in self.ticks)
        band = 0 if single else super().read_bytes(size, threads) + 600 * count
        fetched_ahead = 2 * count * chunk if self.remote else 0
        return band + min(threads, count) * stages * chunk + fetched_ahead
