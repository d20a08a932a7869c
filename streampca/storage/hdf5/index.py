"""Where the chunks of an HDF5 dataset lie, with the corrections that HDF5's own listing needs."""

import array as compact
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import h5py
import numpy as np

from ...sizes import ceil_div
from ..flat import dense_strides
from ..locations import Location

MANY_CHUNKS = 2**12
METADATA_CACHE_BYTES = 2**17  # as stored; in memory an index takes several times as much
NO_FILTERS = 2**32 - 1  # as a filter mask


def chunk_counts(dataset: h5py.Dataset) -> list[int]:
    return list(map(ceil_div, dataset.shape, dataset.chunks, strict=True))


@contextmanager
def small_metadata_cache(dataset: h5py.Dataset) -> Iterator[None]:
    """Otherwise HDF5 keeps all of a chunk index that it walks. The file may be the caller's."""
    if not dataset.chunks or math.prod(chunk_counts(dataset)) < MANY_CHUNKS:
        yield
        return
    file = h5py.h5i.get_file_id(dataset.id)
    usual, small = file.get_mdc_config(), file.get_mdc_config()
    small.set_initial_size = True
    small.initial_size = small.min_size = small.max_size = METADATA_CACHE_BYTES
    file.set_mdc_config(small)
    try:
        yield
    finally:
        file.set_mdc_config(usual)


def _renumber(dataset: h5py.Dataset, cells: np.ndarray) -> None:
    """HDF5 lists an extensible array's chunks with the earlier axes folded into the unlimited one.

    Where it has done so, the last chunk that it lists is not there.
    """
    axis = dataset.maxshape.index(None) if dataset.maxshape.count(None) == 1 else 0
    if not axis or not len(cells) or cells[:, :axis].any():
        return
    try:
        dataset.id.read_direct_chunk(tuple(cells[cells[:, axis].argmax()] * dataset.chunks))
    except RuntimeError, OSError:
        for earlier in reversed(range(axis)):
            count = ceil_div(dataset.maxshape[earlier], dataset.chunks[earlier])
            cells[:, axis], cells[:, earlier] = np.divmod(cells[:, axis], count)


class ChunkTable:
    """The address, size and filter mask of each chunk that exists."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        counts = chunk_counts(dataset)
        if math.prod(counts) >= 2**63:
            raise RuntimeError(f"its shape {dataset.shape} has more chunks than a file can hold")
        entries, corners = compact.array("q"), compact.array("q")

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            entries.extend((chunk.byte_offset, chunk.size, chunk.filter_mask))
            corners.extend(chunk.chunk_offset)

        dataset.id.chunk_iter(note)
        cells = np.frombuffer(corners, np.int64).reshape(-1, dataset.ndim)
        cells //= dataset.chunks
        _renumber(dataset, cells)
        self.steps = dense_strides(counts, 1)
        self.keys = cells @ np.array(self.steps, np.int64)
        self.entries = np.frombuffer(entries, np.int64).reshape(-1, 3)
        inside = (cells < counts).all(axis=1)
        if not inside.all() or (self.keys[1:] < self.keys[:-1]).any():
            order = np.flatnonzero(inside)[np.argsort(self.keys[inside])]
            self.keys, self.entries = self.keys[order], self.entries[order]
        self.complete = len(self.keys) == math.prod(counts)
        self.peak_bytes = (64 + 8 * dataset.ndim) * len(self.keys)  # in being built, or sent

    def _corner(self, dataset: h5py.Dataset, row: int) -> tuple[int, ...]:
        cell = np.unravel_index(self.keys[row], chunk_counts(dataset))
        return tuple(np.multiply(cell, dataset.chunks).tolist())

    def add_user_block(self, dataset: h5py.Dataset, location: Location) -> None:
        """Older HDF5 builds leave it out of chunk addresses."""
        user_block = h5py.h5i.get_file_id(dataset.id).get_create_plist().get_userblock()
        if user_block and len(self.keys):
            stored = dataset.id.read_direct_chunk(self._corner(dataset, 0))[1]
            if location.read(int(self.entries[0, 0]), len(stored)).tobytes() != stored:
                self.entries[:, 0] += user_block

    def mark_unfiltered_edges(self, dataset: h5py.Dataset) -> None:
        """Partial chunks may skip the filters, by an option that neither h5py nor the masks show.

        They have done so if their bytes are the values that HDF5 reads.
        """
        chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
        rows = np.flatnonzero((self.entries[:, 1] == chunk_bytes) & (self.entries[:, 2] == 0))
        partial = np.zeros(len(rows), bool)
        for step, size, chunk in zip(self.steps, dataset.shape, dataset.chunks, strict=True):
            partial |= self.keys[rows] // step % ceil_div(size, chunk) == size // chunk

        def is_unfiltered(row: int) -> bool:
            corner = self._corner(dataset, row)
            _, data = dataset.id.read_direct_chunk(corner)
            stored = np.ndarray(dataset.chunks, dataset.dtype, data)
            try:
                values = dataset[
                    tuple(map(slice, corner, np.add(corner, dataset.chunks), strict=True))
                ]
            except OSError:  # a filter was needed
                return False
            return bool(values.tobytes() == stored[tuple(map(slice, values.shape))].tobytes())

        if all(map(is_unfiltered, rows[partial])):
            self.entries[rows[partial], 2] = NO_FILTERS

    def find_all(self, group: Sequence[range]) -> list[list[int] | None]:
        keys = [0]
        for cells, step in zip(group, self.steps, strict=True):
            keys = [key + cell * step for key in keys for cell in cells]
        if not len(self.keys):
            return [None] * len(keys)
        at = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        found = zip(keys, self.keys[at].tolist(), self.entries[at].tolist(), strict=True)
        return [entry if key == nearest else None for key, nearest, entry in found]

    def find(self, index: tuple[int, ...]) -> list[int] | None:
        return self.find_all([range(cell, cell + 1) for cell in index])[0]
