"""One file's or array's share of the matrix of samples × features."""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import DataError, MemoryLimitError
from ..kernels.blocks import Matrix
from ..kernels.dense import row_slices
from ..sizes import ceil_div, format_size
from .arrays import Boundaries, Box, Session, StoredArray, cut, extent, largest_step

Wanted = Callable[[int, int], int]  # how many rows of a range are in use
Rows = range | np.ndarray  # rising
# A read is split to skip chunks, but into more than a few only where each split spares enough.
FEW_READS, SKIPPED_BYTES = 32, 2**15
SELECTION_BYTES = 32  # for each row, while a mask is turned into chosen rows


class Limits(NamedTuple):
    """A *band* is the rows decoded together; it is handed on in blocks."""

    block_rows: int
    band_rows: int


@dataclass(frozen=True)
class Edges:
    """The rows at which chunks begin: `stride` times each tick, repeating every `period` rows."""

    boundaries: Boundaries
    stride: int
    period: int
    sequential: bool = False

    @property
    def step(self) -> int:
        """How many rows must be decoded together."""
        if self.sequential:
            return 1
        return max(1, min(largest_step(self.boundaries) * self.stride, self.period))

    def floor(self, row: int) -> int:
        inside = row % self.period
        tick = self.boundaries[bisect_right(self.boundaries, inside // self.stride) - 1]
        return row - inside + tick * self.stride

    def after(self, row: int) -> int:
        inside = row % self.period
        tick = self.boundaries[bisect_left(self.boundaries, inside // self.stride + 1)]
        return row - inside + min(tick * self.stride, self.period)

    def bands(self, start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
        """Ranges of at most `most` rows that end on edges, or else split a chunk evenly."""
        while start < stop:
            end = stop if stop - start <= most else self.floor(start + most)
            if end <= start:
                left = min(self.after(start), stop) - start
                end = start + ceil_div(left, ceil_div(left, most))
            yield start, end
            start = end


class Part(ABC):
    name: str
    shape: tuple[int, int]
    dtype: np.dtype
    sparse = False

    @property
    def inner(self) -> Sequence[Part]:
        """The parts that this one is made from. One that has none says what its `arrays` are."""
        return ()

    def layers(self) -> Iterator[Part]:
        """This part and all those within it."""
        yield self
        for part in self.inner:
            yield from part.layers()

    @property
    def arrays(self) -> Sequence[StoredArray]:
        """The stored arrays, with one that holds values first."""
        return [array for part in self.inner for array in part.arrays]

    @property
    def orientation(self) -> tuple[object, object]:
        """Which way the innermost part lies, for a checkpoint's identity."""
        if self.inner:
            return self.inner[0].orientation
        return getattr(self, "row_axes", None), getattr(self, "by_rows", None)

    def arrangement(self) -> Iterator[object]:
        """How it is made from its `inner` parts, for a checkpoint's identity."""
        yield from ()

    @property
    @abstractmethod
    def edges(self) -> Edges: ...

    @abstractmethod
    def transposed(self, chosen: Rows | None = None) -> Part:
        """`chosen` are the rows in use, which become columns."""

    @abstractmethod
    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        """Each block's first row and its values, which are valid until the next block."""

    @abstractmethod
    def read_bytes(self, limits: Limits, threads: int) -> int:
        """The most memory that `blocks` takes."""

    @property
    def stored_values(self) -> int:
        return sum(part.stored_values for part in self.inner) or self.arrays[0].stored_values

    def written_rows(self) -> np.ndarray | None:
        """A mask of the samples that have at least one chunk, or None if all have."""
        return None


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The boxes, in order, that make up positions start:stop of `shape` flattened."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
    if head or first == last:
        end = tail if first == last else inner
        yield from ((slice(first, first + 1), *box) for box in boxes(shape[1:], head, end))
        first += 1
    if first < last:
        yield (slice(first, last), *(slice(0, size) for size in shape[1:]))
    if first <= last:
        yield from ((slice(last, last + 1), *box) for box in boxes(shape[1:], 0, tail))


def count_before(rows: Rows, row: int) -> int:
    return bisect_left(rows, row)  # type: ignore[arg-type]


def index_from(rows: Rows, start: int) -> slice | np.ndarray:
    """What picks these rows from a block that begins at the row `start`."""
    if isinstance(rows, range):
        return slice(rows.start - start, rows.stop - start, rows.step)
    return rows - start


def _runs(shape: Sequence[int], box: Box) -> Iterator[tuple[int, int]]:
    """The ranges that a box makes up once `shape` is flattened."""
    if not box:
        yield 0, 1
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(box) - 1)]
    for index in itertools.product(*(range(part.start, part.stop) for part in box[:-1])):
        offset = sum(map(operator.mul, index, strides, strict=True))
        yield offset + box[-1].start, offset + box[-1].stop


@dataclass(frozen=True, eq=False)
class DensePart(Part):
    """`guarded_axes` index the samples that must have been written; None accepts fill values.

    `chosen_columns` are the samples in use, in a part that was transposed.
    """

    array: StoredArray
    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    guarded_axes: tuple[int, ...] | None = None
    chosen_columns: Rows | None = None

    def __post_init__(self) -> None:
        size = self.array.shape.__getitem__
        shape = math.prod(map(size, self.row_axes)), math.prod(map(size, self.column_axes))
        vars(self).update(name=self.array.name, shape=shape, dtype=self.array.dtype)

    @property
    def arrays(self) -> Sequence[StoredArray]:
        return [self.array]

    @property
    def _row_shape(self) -> list[int]:
        return [self.array.shape[axis] for axis in self.row_axes]

    @cached_property
    def edges(self) -> Edges:
        for position, axis in enumerate(self.row_axes):
            boundaries, size = self.array.grid[axis], self.array.shape[axis]
            if size > 1 and largest_step(boundaries) > 1:
                stride = math.prod(self._row_shape[position + 1 :])
                return Edges(boundaries, stride, size * stride, self.array.sequential and not axis)
        return Edges(range(self.shape[0] + 1), 1, max(1, self.shape[0]))

    def transposed(self, chosen: Rows | None = None) -> Part:
        rows, columns = self.column_axes, self.row_axes
        return replace(self, row_axes=rows, column_axes=columns, chosen_columns=chosen)

    def _across(self, axes: Sequence[int], parts: Sequence[slice]) -> Box:
        """The box that has these slices on these axes, and everything on the others."""
        chosen = dict(zip(axes, parts, strict=True))
        return tuple(chosen.get(axis, whole) for axis, whole in enumerate(self.array.everything))

    def _in_use(self, start: int, stop: int, wanted: Wanted) -> list[tuple[int, int]]:
        """A band without its chunks that hold no row in use."""
        count, step, runs = wanted(start, stop), self.edges.step, [(start, start)]
        chunked = step > 1 or any(len(self.array.chunk_grid[a]) > 2 for a in self.row_axes)
        if not chunked or count in (0, stop - start):
            return [(start, stop)] if count else []
        small = step * self.shape[1] * self.dtype.itemsize < SKIPPED_BYTES
        for first, last in self.edges.bands(start, stop, step):
            if wanted(first, last):
                runs.append((runs.pop()[0] if runs[-1][1] == first else first, last))
            if small and len(runs) > FEW_READS:
                return [(start, stop)]
        return [(first, last) for first, last in runs if first < last]

    def blocks(
        self, start: int, stop: int, limits: Limits, session: Session, wanted: Wanted
    ) -> Iterator[tuple[int, Matrix]]:
        bands = self.edges.bands(start, stop, limits.band_rows)
        for first, last in (run for band in bands for run in self._in_use(*band, wanted)):
            for rows in boxes(self._row_shape, first, last):
                box, absent = self._across(self.row_axes, rows), session.tally.absent_chunks
                values = self.array.read(box, session)
                if session.tally.absent_chunks > absent and self.guarded_axes is not None:
                    self._refuse_unwritten(box, self.guarded_axes, session, wanted)
                band = values.transpose(self.row_axes + self.column_axes).reshape(-1, self.shape[1])
                for piece in row_slices(len(band), limits.block_rows):
                    yield first + piece.start, band[piece]
                first += len(band)

    def _unwritten(self, box: Box, axes: Sequence[int], session: Session) -> Iterator[Box]:
        """The boxes of samples, within `box`, none of whose chunks exist."""
        along = (cut(self.array.chunk_grid[axis], box[axis]) for axis in axes)
        for samples in itertools.product(*along):
            if not self.array.written(self._across(axes, samples), session):
                yield samples

    def _column_wanted(self, first: int, last: int) -> bool:
        chosen = self.chosen_columns
        return chosen is None or count_before(chosen, first) < count_before(chosen, last)

    def _refuse_unwritten(
        self, box: Box, axes: Sequence[int], session: Session, wanted: Wanted
    ) -> None:
        shape = [self.array.shape[axis] for axis in axes]
        in_use = wanted if axes == self.row_axes else self._column_wanted
        for samples in self._unwritten(box, axes, session):
            for first, last in _runs(shape, samples):
                if in_use(first, last):
                    self.array.verify()  # a store that has gone is the better explanation
                    raise DataError(
                        f"{self.name}: rows {first} to {last - 1} have no stored chunk, so they "
                        'are fill values or an unfinished copy. Pass unwritten="fill" to read '
                        'them as the fill value, or unwritten="skip" to leave them out'
                    )

    def written_rows(self) -> np.ndarray | None:
        if self.array.complete:
            return None
        import psutil

        if (needed := SELECTION_BYTES * self.shape[0]) > psutil.virtual_memory().total:
            raise MemoryLimitError(
                f'{self.name} claims {self.shape[0]:,} samples, so unwritten="skip" needs '
                f"{format_size(needed)}, which is more than this machine has. "
                "Choose the written ones with `samples` instead"
            )
        written = np.ones(self._row_shape, bool)
        with Session() as session:
            for samples in self._unwritten(self.array.everything, self.row_axes, session):
                written[samples] = False
        return written.ravel()

    def read_bytes(self, limits: Limits, threads: int) -> int:
        rows = min(limits.band_rows, self.shape[0])
        if not (band := list(boxes(self._row_shape, 0, rows))):
            return 0
        largest = max(band, key=lambda box: math.prod(extent(box)))
        held = self.array.read_bytes(extent(self._across(self.row_axes, largest)), threads)
        if len(self.array.shape) > 2:  # flattening may copy, while the last copy is still held
            held += 2 * rows * self.shape[1] * self.array.dtype.itemsize
        return held
