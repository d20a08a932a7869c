"""Arrays that live in this process."""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..options import Data
from .arrays import Box, Session, StoredArray, extent


def unmasked(values: Data) -> np.ndarray:
    """A plain array, with NaN where a masked one is masked."""
    if hasattr(values, "filled") and hasattr(values, "mask") and np.any(values.mask):
        return values.astype(with_room_for_gaps(values.dtype)).filled(np.nan)
    return np.asarray(values)


def with_room_for_gaps(dtype: np.dtype) -> np.dtype:
    return np.dtype(float) if dtype.kind in "biu" else dtype


class MemoryArray(StoredArray):
    """Anything in this process that can be sliced. Masked values become NaN."""

    portable = False
    seconds_per_byte = 0.0

    def __init__(self, values: Data, name: str, dtype: DTypeLike | None = None) -> None:
        self.values, self.name, self.shape = values, name, tuple(values.shape)
        self.dtype = np.dtype(dtype or values.dtype)
        if isinstance(values, np.ndarray) and np.any(getattr(values, "mask", False)):
            self.dtype = with_room_for_gaps(self.dtype)

    def _slice(self, box: Box) -> Data:
        return self.values[box]

    def read(self, box: Box, session: Session) -> np.ndarray:
        values = self._slice(box)
        session.tally.values += math.prod(extent(box))
        return unmasked(values)

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        return 0 if type(self.values) is np.ndarray else 16 * math.prod(size)

    def fingerprint(self) -> Iterator[object]:
        yield from super().fingerprint()
        step = max(1, 2**20 // max(1, math.prod(self.shape[1:])))
        for first in range(0, self.shape[0], step):
            box = (slice(first, min(first + step, self.shape[0])), *self.everything[1:])
            yield zlib.crc32(np.ascontiguousarray(self.read(box, Session())).data)
