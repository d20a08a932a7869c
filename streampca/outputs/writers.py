"""Where rows of results go: to memory, or streamed to Zarr, HDF5 or .npy."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import numpy as np

from ..errors import OptionError, WriteError
from ..options import PathLike
from ..storage.atomic import new_hdf5

Array = np.ndarray

CHUNK_BYTES = 2**21


class Sink(ABC):
    """Takes rows at their positions. Writing the same rows twice, as a retry does, is harmless."""

    parallel = False  # whether worker processes may write to it

    @abstractmethod
    def write(self, position: int, values: Array) -> None: ...

    def fork(self) -> Self:
        """A sink for one task, to be merged back."""
        return self

    def merge(self, other: Self) -> None:  # noqa: B027
        pass


@dataclass(eq=False)
class MemorySink(Sink):
    values: Array
    order: Array | None = None  # the row that each position goes to

    def write(self, position: int, values: Array) -> None:
        rows = slice(position, position + len(values))
        self.values[rows if self.order is None else self.order[rows]] = values


@dataclass(eq=False)
class BufferSink(Sink):
    """Holds rows, for a worker to send them to the one process that writes."""

    dtype: np.dtype
    held: list[tuple[int, Array]] = field(default_factory=list)

    def write(self, position: int, values: Array) -> None:
        self.held.append((position, values.astype(self.dtype)))

    def fork(self) -> Self:
        return type(self)(self.dtype)

    def merge(self, other: Self) -> None:
        self.held += other.held


@dataclass(eq=False)
class FlatSink(Sink):
    path: Path
    offset: int
    dtype: np.dtype

    def write(self, position: int, values: Array) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        with open(self.path, "r+b") as file:
            file.seek(self.offset + position * values[0].nbytes)
            file.write(values.data)


@dataclass(eq=False)
class Spool(Sink):
    """Rows that wait in a file, as float64. Positions count from the row `first`."""

    file: IO[bytes]
    first: int
    order: Array | None  # the row that each position goes to
    lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, position: int, values: Array) -> None:
        values = np.ascontiguousarray(values, np.float64)
        runs = [(position, values)]
        if self.order is not None:
            rows = self.order[position : position + len(values)].tolist()
            runs = list(zip(rows, values, strict=True))
        with self.lock:
            for row, run in runs:
                self.file.seek((self.first + row) * values[0].nbytes)
                self.file.write(run.data)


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


# Begins a file for an array of some shape, dtype and name, and returns what takes its rows.
Writer = Callable[[Path, tuple[int, ...], np.dtype, str], Sink]


def _zarr(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Sink:
    import zarr

    rows = max(1, min(shape[0], CHUNK_BYTES // (math.prod(shape[1:]) * dtype.itemsize)))
    chunks, keys = (rows, *shape[1:]), {"name": "default", "separator": "."}
    zarr.create_array(
        path, shape=shape, chunks=chunks, dtype=dtype, compressors=None, fill_value=np.nan,
        chunk_key_encoding=keys, zarr_format=3,
    )  # fmt: skip
    return ZarrSink(path, shape[0], chunks, dtype.newbyteorder("<"))


def _hdf5(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Sink:
    import h5py

    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with new_hdf5(path) as file:
        dataset = file.create_dataset(name, shape, dtype, dcpl=creation, fill_time="never")
        return FlatSink(path, dataset.id.get_offset() or 0, dtype)


def _npy(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Sink:
    with open(path, "wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        return FlatSink(path, file.tell(), dtype)


WRITERS: dict[str, Writer] = {".zarr": _zarr, ".h5": _hdf5, ".hdf5": _hdf5, ".npy": _npy}


def writer_for(path: PathLike) -> Writer:
    if writer := WRITERS.get(Path(path).suffix.lower()):
        return writer
    raise OptionError(f"out={Path(path).name!r} must end in one of {', '.join(WRITERS)}")
