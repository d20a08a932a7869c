"""Stored N-dimensional arrays: small picklable descriptions from which boxes are read."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from ..errors import NotFoundError, ReadError
from ..kernels.workspace import Workspace
from ..sizes import round_up
from .checksums import Checksums
from .locations import Location, Stamp

Box = tuple[slice, ...]
Fill = float | np.generic  # the value that an absent chunk reads as
Boundaries = Sequence[int]  # the chunk boundaries along one axis, from 0 to the size or beyond
# From a file and its size to a copy of an array that reads it, or None if it is no twin.
TwinFinder = Callable[[Location, int], "StoredArray | None"]
MOST_OTHER_BYTES = 2**16  # than the values, in a file whose twins are looked for


@dataclass
class ReadCounts:
    """What a pass read."""

    values: int = 0
    absent_chunks: int = 0
    checksums: Checksums | None = None  # unless the pass is compared with no other

    def add(self, other: ReadCounts) -> None:
        self.values += other.values
        self.absent_chunks += other.absent_chunks
        if self.checksums and other.checksums:
            self.checksums.add(other.checksums)


class Session(ExitStack):
    """One reader's buffers, counts and open handles. The handles close with it."""

    def __init__(self, space: Workspace | None = None, tally: ReadCounts | None = None) -> None:
        super().__init__()
        self.space = space or Workspace()
        self.tally = tally or ReadCounts()
        self._kept: dict[object, object] = {}

    def keep[T](self, key: object, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])


def regular_grid(shape: Sequence[int], chunks: Sequence[int]) -> tuple[Boundaries, ...]:
    return tuple(range(0, round_up(n, c) + 1, c) for n, c in zip(shape, chunks, strict=True))


def largest_step(boundaries: Boundaries) -> int:
    if isinstance(boundaries, range):
        return boundaries.step
    return int(np.diff(boundaries).max(initial=1))


def cells(boundaries: Boundaries, part: slice) -> range:
    """The chunks along one axis that a slice touches."""
    return range(bisect_right(boundaries, part.start) - 1, bisect_left(boundaries, part.stop))


def cut(boundaries: Boundaries, part: slice) -> Iterator[slice]:
    """A slice in pieces that each lie in one chunk."""
    for cell in cells(boundaries, part):
        yield slice(max(boundaries[cell], part.start), min(boundaries[cell + 1], part.stop))


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def box_text(box: Box) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in box) + "]"


class StoredArray(ABC):
    """`grid` gives the boundaries on which reading is cheap; an axis of step 1 has none."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stamps: Sequence[tuple[Location, Stamp]] = ()
    # Files that are watched like those of `stamps`, but that format 1 of checkpoints did not hash.
    linked: Sequence[tuple[Location, Stamp]] = ()
    token = 0  # tells this array's checksums from those of any other
    remote = False
    portable = True  # whether a worker process can read it
    complete = True  # whether every chunk is known to exist
    omits_fill = False  # whether chunks that equal the fill value are left out when written
    sequential = False  # whether a chunk's rows can be read in pieces, in order, at no extra cost
    seconds_per_byte = 2e-10  # a rough cost of reading and decoding, for the planner
    index_bytes = 0  # held in this description

    def twin_finder(self, size: int) -> TwinFinder | None:
        """What recognises files that differ from this one, of `size` bytes, in the values alone."""
        return None

    @cached_property
    def grid(self) -> tuple[Boundaries, ...]:
        return tuple(range(size + 1) for size in self.shape)

    @cached_property
    def chunk_grid(self) -> tuple[Boundaries, ...]:
        """The units that are written, or not, as a whole."""
        return tuple((0, size) for size in self.shape)

    @property
    def everything(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)

    @property
    def stored_values(self) -> int:
        """The size of the data, against which passes are counted."""
        return math.prod(self.shape)

    def watch(self, location: Location, stamp: Stamp | None = None) -> None:
        """Tie this array to a file: reading fails once that file is changed or gone."""
        self.stamps = [(location, stamp or location.stamp())]
        self.remote, self.portable = location.remote, location.portable
        self.token = int.from_bytes(os.urandom(7))

    def inherit_from(self, arrays: Sequence[StoredArray]) -> None:
        """Take over the properties of the arrays that this one is made from."""
        self.stamps = [*self.stamps, *(stamp for array in arrays for stamp in array.stamps)]
        self.linked = [*self.linked, *(stamp for array in arrays for stamp in array.linked)]
        self.complete = all(array.complete for array in arrays)
        self.remote = any(array.remote for array in arrays)
        self.portable = all(array.portable for array in arrays)
        self.seconds_per_byte = max(array.seconds_per_byte for array in arrays)
        self.index_bytes = sum(array.index_bytes for array in arrays)

    @abstractmethod
    def read(self, box: Box, session: Session) -> np.ndarray:
        """The values in a box, in any memory layout, valid until the session's next read."""

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        """The most memory that reading a box of this size, on the grid, takes."""
        return math.prod(size) * self.dtype.itemsize

    def written(self, box: Box, session: Session) -> bool:
        """Whether any chunk that the box touches exists."""
        return True

    def touched(self, box: Box) -> int:
        """How many values lie in the cells of `grid` that a box touches."""
        along = map(cells, self.grid, box, strict=True)
        return math.prod(
            min(boundaries[touched.stop], size) - boundaries[touched.start]
            for boundaries, touched, size in zip(self.grid, along, self.shape, strict=True)
        )

    def chunks_in(self, box: Box) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(cells, self.chunk_grid, box, strict=True))

    def fingerprint(self) -> Iterator[object]:
        """What changes when the values do."""
        yield self.name, self.shape, self.dtype.str, [stamp for _, stamp in self.stamps]

    def verify(self) -> None:
        """Without this, a store that is not there would read as its fill value."""
        for location, stamp in (*self.stamps, *self.linked):
            try:
                changed = location.stamp() != stamp
            except FileNotFoundError:
                raise NotFoundError(
                    f"{self.name} is not there: {location.name} was found when the data was "
                    "opened, but cannot be seen now, or from here"
                ) from None
            if changed:
                raise ReadError(f"{self.name} changed while it was being read; run the call again")

    def read_all(self) -> np.ndarray:
        with Session() as session:
            return np.array(self.read(self.everything, session))


class Reversed(StoredArray):
    """An array with its axes in the opposite order."""

    def __init__(self, array: StoredArray) -> None:
        self.array, self.name, self.dtype = array, array.name, array.dtype
        self.shape = array.shape[::-1]
        self.grid, self.chunk_grid = array.grid[::-1], array.chunk_grid[::-1]
        self.inherit_from([array])

    def read(self, box: Box, session: Session) -> np.ndarray:
        return self.array.read(box[::-1], session).T

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        return self.array.read_bytes(size[::-1], threads)

    def written(self, box: Box, session: Session) -> bool:
        return self.array.written(box[::-1], session)


class Columns(StoredArray):
    """A matrix whose columns come from several arrays, or from fields of compound ones.

    Each of `groups` is an array, a field of it or None, and the columns that it supplies.
    """

    def __init__(
        self, name: str, groups: Sequence[tuple[StoredArray, str | None, Sequence[int]]]
    ) -> None:
        self.name, self.groups = name, groups
        self.arrays = list({id(array): array for array, _, _ in groups}.values())
        self.shape = (self.arrays[0].shape[0], sum(len(columns) for _, _, columns in groups))
        self.dtype = np.result_type(*((a.dtype[f] if f else a.dtype).base for a, f, _ in groups))
        self.grid = (self.arrays[0].grid[0], (0, self.shape[1]))
        self.inherit_from(self.arrays)
        self.complete = True  # the rows of a table are appended, so none is left out

    def read(self, box: Box, session: Session) -> np.ndarray:
        rows = extent(box)[0]
        out = session.space.buffer("columns", (rows, self.shape[1]), self.dtype)
        counted = session.tally.values + out.size
        for array in self.arrays:
            values = array.read((box[0], *array.everything[1:]), session)
            for _, member, columns in (group for group in self.groups if group[0] is array):
                out[:, columns] = (values[member] if member else values).reshape(rows, -1)
        session.tally.values = counted
        return out[:, box[1]]

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        inner = max(array.read_bytes((size[0], *array.shape[1:]), threads) for array in self.arrays)
        return 2 * inner + size[0] * self.shape[1] * self.dtype.itemsize
