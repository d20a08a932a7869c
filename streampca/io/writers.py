"""Where rows of results go: to memory, or streamed to Zarr, HDF5 or .npy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import OptionError, WriteError
from .atomic import new_hdf5, replacing

Array = np.ndarray

CHUNK_BYTES = 2**21
SUFFIXES = (".zarr", ".h5", ".hdf5", ".npy")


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

    def write(self, position: int, values: Array) -> None:
        self.values[position : position + len(values)] = values


@dataclass(eq=False)
class Parcels(Sink):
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
class ZarrSink(Sink):
    """Writes each chunk once it is whole. Chunks that two tasks share are completed by the merge."""

    path: Path
    rows: int
    chunks: tuple[int, ...]
    dtype: np.dtype
    begun: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    parallel = True

    def write(self, position: int, values: Array) -> None:
        step = self.chunks[0]
        for chunk in range(position // step, (position + len(values) - 1) // step + 1):
            first, last = (
                max(position, chunk * step),
                min(position + len(values), (chunk + 1) * step),
            )
            rows = values[first - position : last - position]
            self._add(
                chunk,
                slice(first - chunk * step, last - chunk * step),
                rows.reshape(-1, *self.chunks[1:]),
            )

    def _add(self, chunk: int, rows: Any, values: Array) -> None:
        if chunk not in self.begun:
            needed = min(self.chunks[0], self.rows - chunk * self.chunks[0])
            self.begun[chunk] = np.zeros(self.chunks, self.dtype), np.zeros(needed, bool)
        held, filled = self.begun[chunk]
        held[rows], filled[rows] = values, True
        if filled.all():
            del self.begun[chunk]
            if not (self.path / "zarr.json").exists():
                raise WriteError(
                    f"{self.path.parent} is not the folder that the client sees; use a shared disk"
                )
            # An uncompressed chunk is its bytes. Scores gain little from compression.
            (self.path / ".".join(["c", str(chunk), *"0" * (len(self.chunks) - 1)])).write_bytes(
                held.data
            )

    def fork(self) -> Self:
        return type(self)(self.path, self.rows, self.chunks, self.dtype)

    def merge(self, other: Self) -> None:
        for chunk, (held, filled) in other.begun.items():
            rows = np.flatnonzero(filled)
            self._add(chunk, rows, held[rows])


def check_suffix(target: Path, given: Any) -> str:
    suffix = Path(given).suffix.lower()
    if suffix not in SUFFIXES:
        raise OptionError(f"out={target.name!r} must end in one of {', '.join(SUFFIXES)}")
    return suffix


def _zarr(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Sink:
    import zarr

    rows = max(1, min(shape[0], CHUNK_BYTES // (math.prod(shape[1:]) * dtype.itemsize)))
    chunks, keys = (rows, *shape[1:]), {"name": "default", "separator": "."}
    zarr.create_array(
        path, shape=shape, chunks=chunks, dtype=dtype, compressors=None, fill_value=np.nan,
        chunk_key_encoding=keys, zarr_format=3,  # type: ignore[arg-type]
    )  # fmt: skip
    return ZarrSink(path, shape[0], chunks, dtype.newbyteorder("<"))


def _hdf5(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Sink:
    import h5py

    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    file: Any
    with new_hdf5(path) as file:
        offset = file.create_dataset(
            name, shape, dtype, dcpl=creation, fill_time="never"
        ).id.get_offset()
    return FlatSink(path, offset or 0, dtype)


def _npy(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Sink:
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": shape}
        )
        return FlatSink(path, file.tell(), dtype)


@contextmanager
def file_sink(
    target: Path, suffix: str, shape: tuple[int, ...], dtype: np.dtype, name: str
) -> Iterator[Sink]:
    """`name` is that of the dataset in an HDF5 file."""
    with replacing(target) as draft:
        yield {".zarr": _zarr, ".npy": _npy}.get(suffix, _hdf5)(draft, shape, dtype, name)
