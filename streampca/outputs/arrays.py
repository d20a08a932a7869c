"""Results as a bare array: Zarr, HDF5 and .npy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from ..errors import WriteError
from ..storage.atomic import new_hdf5
from .sinks import CHUNK_BYTES, Array, FlatSink, Sink, Target


@dataclass(eq=False)
class ZarrSink(Sink):
    """Writes each chunk once it is whole. The merge completes chunks that two tasks share."""

    path: Path
    rows: int
    chunks: tuple[int, ...]
    dtype: np.dtype
    begun: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    parallel = True

    def write(self, position: int, values: Array) -> None:
        step, stop = self.chunks[0], position + len(values)
        values = values.reshape(-1, *self.chunks[1:])
        for start in range(position - position % step, stop, step):
            first, last = max(position, start), min(stop, start + step)
            rows = slice(first - start, last - start)
            self._add(start // step, rows, values[first - position : last - position])

    def _add(self, chunk: int, rows: slice | Array, values: Array) -> None:
        if chunk not in self.begun:
            needed = min(self.chunks[0], self.rows - chunk * self.chunks[0])
            self.begun[chunk] = np.zeros(self.chunks, self.dtype), np.zeros(needed, bool)
        held, filled = self.begun[chunk]
        held[rows], filled[rows] = values, True
        if filled.all():
            del self.begun[chunk]
            self._store(chunk, held)

    def _store(self, chunk: int, values: Array) -> None:
        if not (self.path / "zarr.json").exists():
            raise WriteError(
                f"the output begun in {self.path.parent} cannot be seen from here; "
                "write Zarr to a shared disk, or write .h5 or .npy"
            )
        # An uncompressed chunk is its bytes. Scores gain little from compression.
        key = f"c.{chunk}" + ".0" * (len(self.chunks) - 1)
        (self.path / key).write_bytes(values.data)

    def fork(self) -> Self:
        return type(self)(self.path, self.rows, self.chunks, self.dtype)

    def merge(self, other: Self) -> None:
        for chunk, (held, filled) in other.begun.items():
            rows = np.flatnonzero(filled)
            self._add(chunk, rows, held[rows])


@contextmanager
def zarr_array(target: Target) -> Iterator[Sink]:
    import zarr

    shape, dtype = target.shape, target.dtype
    rows = max(1, min(shape[0], CHUNK_BYTES // (math.prod(shape[1:]) * dtype.itemsize)))
    chunks, keys = (rows, *shape[1:]), {"name": "default", "separator": "."}
    zarr.create_array(
        target.draft, shape=shape, chunks=chunks, dtype=dtype, compressors=None, fill_value=np.nan,
        chunk_key_encoding=keys, zarr_format=3,
    )  # fmt: skip
    yield ZarrSink(target.draft, shape[0], chunks, dtype.newbyteorder("<"))


@contextmanager
def hdf5(target: Target) -> Iterator[Sink]:
    import h5py

    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with new_hdf5(target.draft) as file:
        dataset = file.create_dataset(
            target.name, target.shape, target.dtype, dcpl=creation, fill_time="never"
        )
        offset = dataset.id.get_offset() or 0
    yield FlatSink(target.draft, offset, target.dtype)


@contextmanager
def npy(target: Target) -> Iterator[Sink]:
    with open(target.draft, "wb") as file:
        header = {"descr": target.dtype.str, "fortran_order": False, "shape": target.shape}
        np.lib.format.write_array_header_1_0(file, header)
        offset = file.tell()
    yield FlatSink(target.draft, offset, target.dtype)
