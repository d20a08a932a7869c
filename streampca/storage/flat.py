"""Arrays that lie uncompressed in a file: .npy, contiguous HDF5, NetCDF-3 and memory maps."""

import copy
import io
import math
import os
from collections.abc import Sequence
from tokenize import TokenError

import numpy as np
from numpy.typing import DTypeLike

from ..errors import ReadError, UnsupportedDataError
from .arrays import MOST_OTHER_BYTES, Box, Session, StoredArray, TwinFinder, extent
from .locations import LocalLocation, Location

SHORT_STRIDE = 256  # bytes; reading over gaps this small beats a request for each piece
MAP_PROBES = 8  # places along the diagonal at which a map is compared with its file


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class FlatArray(StoredArray):
    """Read into a reused buffer and not mapped, since mapped pages would count as resident."""

    def __init__(
        self,
        name: str,
        location: Location,
        offset: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.name, self.location, self.offset = name, location, offset
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.strides = tuple(strides or dense_strides(shape, self.dtype.itemsize))
        if min((offset, *shape)) < 0:
            raise ReadError(f"{name} has a damaged header: shape {self.shape} at byte {offset}")
        self.watch(location)
        self.end, length = offset + self._reach(self.shape), self.stamps[0][1][0]
        if math.prod(shape) and length is not None and length < self.end:
            raise ReadError(
                f"{name} is truncated: shape {self.shape} takes {self.end:,} bytes, "
                f"and the file has {length:,}"
            )

    def twin_finder(self, size: int) -> TwinFinder | None:
        if not 0 <= self.offset + size - self.end <= MOST_OTHER_BYTES:
            return None
        ranges = (0, self.offset), (self.end, size - self.end)

        def around(location: Location) -> list[bytes]:
            return [location.read(start, count).tobytes() for start, count in ranges if count]

        def find(location: Location, other_size: int) -> StoredArray | None:
            if other_size != size or around(location) != own:
                return None
            twin = copy.copy(self)
            twin.location = location
            return twin

        own = around(self.location)
        return find

    def _reach(self, size: Sequence[int]) -> int:
        """Bytes from a box's first value to the end of its last."""
        steps = zip(size, self.strides, strict=True)
        return self.dtype.itemsize + sum((count - 1) * stride for count, stride in steps)

    def _runs(self, size: Sequence[int]) -> tuple[list[int], int]:
        """The slowest axes, peeled off until the rest is one run of the file; a run's bytes."""
        run, outer = list(size), []
        for axis in sorted(range(len(size)), key=lambda axis: -self.strides[axis]):
            compact = self._reach(run) <= 2 * math.prod(run) * self.dtype.itemsize
            if compact or self.strides[axis] <= SHORT_STRIDE:
                break
            run[axis] = 1
            outer.append(axis)
        return outer, self._reach(run)

    def read(self, box: Box, session: Session) -> np.ndarray:
        size = extent(box)
        if not math.prod(size):
            return np.empty(size, self.dtype)
        first = self.offset + sum(p.start * s for p, s in zip(box, self.strides, strict=True))
        outer, run_bytes = self._runs(size)
        starts = np.array([first])
        for axis in outer:
            starts = np.add.outer(starts, np.arange(size[axis]) * self.strides[axis]).ravel()
        out = session.space.buffer("band", (len(starts), run_bytes), np.uint8)
        self.location.read_runs(starts.tolist(), out)
        if session.tally.checksums and self.remote:  # a server need not give a time stamp
            session.tally.checksums.note((self.token, first, *size), out.reshape(-1))
        steps = dict(zip(outer, dense_strides([size[a] for a in outer], run_bytes), strict=True))
        session.tally.values += math.prod(size)
        strides = [steps.get(axis, stride) for axis, stride in enumerate(self.strides)]
        return np.ndarray(size, self.dtype, out, strides=strides)

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        outer, held = self._runs(size)
        if outer:  # a smaller box may be one run, of up to twice its size
            runs = math.prod(size[axis] for axis in outer)
            held = max(runs * held, 2 * super().read_bytes(size, threads)) + 48 * runs
        return held * (2 if self.remote else 1)


def open_npy(location: Location) -> FlatArray:
    head = io.BytesIO(location.read(0, 2**16).tobytes())
    try:
        if np.lib.format.read_magic(head) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(head)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(head)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ReadError(f"{location.name} has a damaged .npy header: {error}") from None
    if dtype.hasobject:
        raise UnsupportedDataError(f"{location.name} holds pickled objects, not numbers")
    strides = dense_strides(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    return FlatArray(location.name, location, head.tell(), shape, dtype, strides)


def behind_memmap(values: np.memmap) -> FlatArray | None:
    """The file under a read-only memory map, which workers can read and which stays unmapped."""
    whole = values
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    path = values.filename
    if values.mode != "r" or not path or not os.path.isfile(path):
        return None
    offset = whole.offset + values.ctypes.data - whole.ctypes.data
    if os.path.getsize(path) < whole.offset + whole.nbytes:
        return None
    if not values.size or min(values.strides, default=0) <= 0:
        return None
    file = LocalLocation(str(path))
    array = FlatArray(file.name, file, offset, values.shape, values.dtype, values.strides)
    # The path may by now name another file than the one that is mapped.
    session = Session()
    for step in range(MAP_PROBES + 1):
        corner = [(size - 1) * step // MAP_PROBES for size in values.shape]
        box = tuple(slice(at, min(at + 4, n)) for at, n in zip(corner, values.shape, strict=True))
        if array.read(box, session).tobytes() != values[box].tobytes():
            return None
    return array
