"""Writing rows into an array that lies in one piece in its file, with its axes in any order."""

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

import numpy as np

from .layout import Layout
from .sinks import CHUNK_BYTES, FlatSink, Sink, Spool, Target

if TYPE_CHECKING:
    import h5py


def contiguous_dataset(
    file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[h5py.Dataset, int]:
    """A dataset whose values can be written at the given offset, once the file is closed."""
    import h5py

    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = file.create_dataset(
        name, shape, dtype, dcpl=creation, fill_time="never", track_order=True
    )
    return dataset, dataset.id.get_offset() or 0


def _tile(shape: Sequence[int], order: Sequence[int], most: int) -> list[int]:
    """A box of at most `most` values, whose runs are long both as read and as written."""
    tile = [1] * len(shape)
    for axes in itertools.cycle([order, range(len(shape))]):
        short = [axis for axis in axes if tile[axis] < shape[axis]]
        if not short or 2 * math.prod(tile) > most:
            break
        tile[short[-1]] = min(2 * tile[short[-1]], shape[short[-1]])
    return tile


def _runs(
    file: IO[bytes], offset: int, shape: np.ndarray, corner: np.ndarray, box: np.ndarray
) -> Iterator[np.ndarray]:
    """Each part of a box that is in one piece in a file, with the file positioned at it."""
    axis = max(np.flatnonzero(box.shape != shape), default=0)
    strides = box.itemsize * np.cumprod([1, *shape[:0:-1]])[::-1]
    steps = np.ix_(*(np.arange(box.shape[at]) * strides[at] for at in range(axis)))
    starts = np.ravel(sum(steps, offset + corner @ strides)).tolist()
    for start, run in zip(starts, box.reshape(len(starts), -1), strict=True):
        file.seek(start)
        yield run


def _transpose(rows: IO[bytes], target: Target, offset: int, layout: Layout) -> None:
    shape, order = np.array(layout.made_shape), list(layout.order)
    tile = _tile(layout.made_shape, order, 2 * CHUNK_BYTES // target.dtype.itemsize)
    corners = itertools.product(*map(range, itertools.repeat(0), shape, tile))
    with open(target.draft, "r+b") as file:
        for corner in map(np.array, corners):
            box = np.empty(np.minimum(tile, shape - corner), target.dtype)
            for run in _runs(rows, 0, shape, corner, box):
                rows.readinto(run.data)  # type: ignore[attr-defined]
            box = np.ascontiguousarray(box.transpose(order))
            for run in _runs(file, offset, shape[order], corner[order], box):
                file.write(run.data)


@contextmanager
def flat_sink(target: Target, offset: int, layout: Layout) -> Iterator[Sink]:
    """If the axes are in another order, rows wait in a nameless file and are moved by tiles.

    Written as they come, they would take a write for every few values.
    """
    if list(layout.order) == sorted(layout.order):
        yield FlatSink(target.draft, offset, target.dtype)
        return
    with tempfile.TemporaryFile(dir=target.draft.parent) as rows:
        yield Spool(rows, 0, None, target.dtype)
        _transpose(rows, target, offset, layout)
