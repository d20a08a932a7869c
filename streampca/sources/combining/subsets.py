"""Some positions along each axis of a stored array. Only the chunks that hold them are read."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ...storage.arrays import Boundaries, Box, Session, StoredArray, largest_step
from ...storage.parts import FEW_READS, SKIPPED_BYTES


def cells_of(boundaries: Boundaries, positions: np.ndarray) -> np.ndarray:
    if isinstance(boundaries, range):
        return positions // boundaries.step
    return np.searchsorted(boundaries, positions, "right") - 1


def _regridded(boundaries: Boundaries, picks: np.ndarray) -> Boundaries:
    starts = np.flatnonzero(np.diff(cells_of(boundaries, picks), prepend=-1))
    return range(len(picks) + 1) if len(starts) == len(picks) else [*starts.tolist(), len(picks)]


def is_chunked(array: StoredArray) -> bool:
    grids = zip(array.grid, array.chunk_grid, strict=True)
    return any(len(written) > 2 or largest_step(read) > 1 for read, written in grids)


class Subset(StoredArray):
    """`picks` has the positions on each axis that is cut. The axes in `dropped` have one and go.

    A sample counts as written if it has a chunk anywhere along `feature_axes`, picked or not.
    """

    def __init__(
        self,
        array: StoredArray,
        picks: dict[int, np.ndarray],
        dropped: Collection[int],
        feature_axes: Collection[int],
    ) -> None:
        self.array, self.picks, self.feature_axes = array, picks, feature_axes
        self.name, self.dtype = array.name, array.dtype
        self.axes = [axis for axis in range(len(array.shape)) if axis not in dropped]
        self.shape = tuple(len(picks[a]) if a in picks else array.shape[a] for a in self.axes)
        self.grid, self.chunk_grid = (
            tuple(_regridded(grid[a], picks[a]) if a in picks else grid[a] for a in self.axes)
            for grid in (array.grid, array.chunk_grid)
        )
        self.inherit_from([array])
        self.index_bytes += sum(some.nbytes for some in picks.values())
        self._chunked = is_chunked(array)
        self._longest = {
            axis: max(int(run[-1] - run[0]) + 1 for run in self._runs(axis, np.unique(some)))
            for axis, some in picks.items()
            if len(some)
        }

    @property
    def stored_values(self) -> int:
        return self.array.stored_values

    def fingerprint(self) -> Iterator[object]:
        yield from self.array.fingerprint()
        yield self.picks, self.axes

    def _runs(self, axis: int, rising: np.ndarray) -> list[np.ndarray]:
        """The positions, in groups that are each read in one go."""
        array = self.array
        skipped = np.diff(cells_of(array.grid[axis], rising)) - 1
        cell = map(largest_step, array.grid) if self._chunked else array.shape[axis + 1 :]
        breaks = skipped > 0
        if not self._chunked or breaks.sum() > FEW_READS:
            breaks = skipped * (math.prod(cell) * self.dtype.itemsize) >= SKIPPED_BYTES
        return np.split(rising, np.flatnonzero(breaks) + 1)

    def _stored(self, box: Box) -> list[slice | np.ndarray]:
        """What a box takes along each stored axis."""
        parts = dict(zip(self.axes, box, strict=True))
        along = (parts.get(axis, slice(0, 1)) for axis in range(len(self.array.shape)))
        return [self.picks[a][part] if a in self.picks else part for a, part in enumerate(along)]

    def _pieces(self, axis: int, some: slice | np.ndarray) -> Iterator[tuple[slice, object, slice]]:
        """Each read along an axis, what to keep of it (None for all), and where that goes."""
        if isinstance(some, slice):
            yield some, None, slice(None)
            return
        done = 0
        for run in self._runs(axis, np.unique(some)):
            first, stop = int(run[0]), int(run[-1]) + 1
            kept = None if stop - first == len(run) else run - first
            yield slice(first, stop), kept, slice(done, done + len(run))
            done += len(run)

    def read(self, box: Box, session: Session) -> np.ndarray:
        stored = self._stored(box)
        size = [s.stop - s.start if isinstance(s, slice) else len(np.unique(s)) for s in stored]
        pieces = list(itertools.product(*itertools.starmap(self._pieces, enumerate(stored))))
        out = np.empty(size if len(pieces) > 1 else 0, self.dtype)
        for piece in pieces:
            reads, keeps, targets = zip(*piece, strict=True)
            values = self.array.read(reads, session)
            for axis, kept in enumerate(keeps):
                values = values if kept is None else values.take(kept, axis)
            if len(pieces) > 1:
                out[targets] = values
            else:
                out = values
        for axis, some in enumerate(stored):
            if not isinstance(some, slice) and (np.diff(some) <= 0).any():
                out = out.take(np.unique(some, return_inverse=True)[1], axis)
        return out[tuple(slice(None) if axis in self.axes else 0 for axis in range(len(size)))]

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        counts, reach, copies = dict(zip(self.axes, size, strict=True)), [], 0
        for axis, whole in enumerate(self.array.shape):
            count = counts.get(axis, 1)
            if axis in self.picks and (count := min(count, len(some := self.picks[axis]))):
                steps, longest = np.diff(some), self._longest[axis]
                copies = copies if (steps == 1).all() else 3
                spans = some[count - 1 :] - some[: len(some) - count + 1]
                count = min(longest, int(spans.max()) + 1) if (steps > 0).all() else longest
                count += largest_step(self.array.grid[axis]) - 1  # as it may start mid-chunk
            reach.append(min(count, whole))
        return self.array.read_bytes(reach, threads) + copies * super().read_bytes(size, threads)

    def written(self, box: Box, session: Session) -> bool:
        along = (
            [whole] if axis in self.feature_axes else [p[0] for p in self._pieces(axis, some)]
            for axis, (some, whole) in enumerate(
                zip(self._stored(box), self.array.everything, strict=True)
            )
        )
        return any(self.array.written(each, session) for each in itertools.product(*along))
