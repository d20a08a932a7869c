"""Results as one array: Zarr, HDF5 and .npy. Only a reconstruction has more than two axes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from ..errors import WriteError
from ..formats.labels import Labels, numbered
from ..sizes import ceil_div
from ..storage.atomic import new_hdf5
from .flat import contiguous_dataset, flat_sink
from .layout import Description, Layout
from .netcdf import netcdf
from .sinks import CHUNK_BYTES, Array, Sink, Target


def _layout(target: Target) -> Layout:
    if target.description.as_input:
        return target.layout
    rows, *width = target.shape
    columns = Labels(tuple(width), (numbered(1),) * len(width))
    return Layout(Description(target.name, columns), [Labels((rows,), (numbered(0),))], range(rows))


@dataclass(eq=False)
class ZarrSink(Sink):
    """Writes each chunk once it is whole. The merge completes chunks that two tasks share.

    A chunk is `step` consecutive rows, or fewer at the end of each `period`.
    """

    path: Path
    step: int
    period: int
    grid: tuple[int, ...]  # of chunks, with the sample axes first
    order: tuple[int, ...]
    dtype: np.dtype
    begun: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # by first row
    parallel = True

    def _length(self, start: int) -> int:
        return min(self.step, self.period - start % self.period)

    def write(self, position: int, values: Array) -> None:
        start, stop = position - position % self.period % self.step, position + len(values)
        while start < stop:
            first, last = max(position, start), min(stop, start + self._length(start))
            rows = slice(first - start, last - start)
            self._add(start, rows, values[first - position : last - position])
            start += self._length(start)

    def _add(self, start: int, rows: slice | Array, values: Array) -> None:
        if start not in self.begun:
            empty = np.zeros((self.step, *values.shape[1:]), self.dtype)
            self.begun[start] = empty, np.zeros(self._length(start), bool)
        held, filled = self.begun[start]
        held[rows], filled[rows] = values, True
        if filled.all():
            del self.begun[start]
            self._store(start, held)

    def _store(self, start: int, values: Array) -> None:
        if not (self.path / "zarr.json").exists():
            raise WriteError(
                f"the output begun in {self.path.parent} cannot be seen from here; "
                "write Zarr to a shared disk, or write .h5 or .npy"
            )
        periods, inside = divmod(start, self.period)
        number = periods * ceil_div(self.period, self.step) + inside // self.step
        place = np.unravel_index(number, self.grid)
        # An uncompressed chunk is its bytes. Scores gain little from compression.
        key = ".".join(["c", *(str(place[axis]) for axis in self.order)])
        (self.path / key).write_bytes(values.data)

    def fork(self) -> Self:
        return replace(self, begun={})

    def merge(self, other: Self) -> None:
        for start, (held, filled) in other.begun.items():
            rows = np.flatnonzero(filled)
            self._add(start, rows, held[rows])


def _chunk_of(samples: tuple[int, ...], most: int) -> tuple[list[int], int]:
    """A box of at most `most` consecutive samples, and the samples up to the axis that it cuts."""
    chunk, period = [1] * len(samples), 1
    for axis in reversed(range(len(samples))):
        chunk[axis] = max(1, min(samples[axis], most // period))
        period *= max(1, samples[axis])
        if chunk[axis] < samples[axis]:
            break
    return chunk, period


@contextmanager
def zarr_array(target: Target) -> Iterator[Sink]:
    """Chunks hold rows as they are made, and Zarr's transpose codec gives the axes their order."""
    import zarr
    from zarr.codecs import TransposeCodec

    layout, dtype = _layout(target), target.dtype
    order, named = layout.order, layout.has_named_axes
    chunk, period = _chunk_of(
        layout.samples.shape, CHUNK_BYTES // (layout.columns.size * dtype.itemsize)
    )
    chunks, back = (*chunk, *layout.columns.shape), np.argsort(order).tolist()
    zarr.create_array(
        target.draft, shape=layout.shape, chunks=tuple(chunks[axis] for axis in order), dtype=dtype,
        filters=None if back == sorted(back) else [TransposeCodec(order=back)], compressors=None,
        fill_value=np.nan, chunk_key_encoding={"name": "default", "separator": "."}, zarr_format=3,
        dimension_names=layout.dims if named else None, attributes=dict(layout.description.attrs),
    )  # fmt: skip
    grid = tuple(map(ceil_div, layout.made_shape, chunks, strict=True))
    yield ZarrSink(target.draft, math.prod(chunk), period, grid, order, dtype.newbyteorder("<"))


@contextmanager
def hdf5(target: Target) -> Iterator[Sink]:
    layout = _layout(target)
    if layout.has_named_axes:
        writing = netcdf(target)
    else:
        with new_hdf5(target.draft) as file:
            _, offset = contiguous_dataset(file, target.name, layout.shape, target.dtype)
        writing = flat_sink(target, offset, layout)
    with writing as sink:
        yield sink


@contextmanager
def npy(target: Target) -> Iterator[Sink]:
    layout = _layout(target)
    with open(target.draft, "wb") as file:
        shape = tuple(map(int, layout.shape))
        header = {"descr": target.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        offset = file.tell()
    with flat_sink(target, offset, layout) as sink:
        yield sink
