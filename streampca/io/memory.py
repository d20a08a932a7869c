"""Arrays that live in this process."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .arrays import Array, Box, Session, extent
from .gaps import unmasked, with_room_for_gaps


class MemoryArray(Array):
    """Anything in this process that can be sliced. Masked values become NaN."""

    portable = False
    seconds_per_byte = 0.0

    def __init__(self, values: Any, name: str, dtype: Any = None) -> None:
        self.values, self.name, self.shape = values, name, tuple(values.shape)
        self.dtype = np.dtype(dtype or values.dtype)
        if isinstance(values, np.ndarray) and np.any(getattr(values, "mask", False)):
            self.dtype = with_room_for_gaps(self.dtype)

    def _slice(self, box: Box) -> Any:
        return self.values[box]

    def read(self, box: Box, session: Session) -> np.ndarray:
        values = self._slice(box)
        session.tally.values += math.prod(extent(box))
        return unmasked(values)

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        return 0 if type(self.values) is np.ndarray else 16 * math.prod(size)

    def fingerprint(self) -> Iterator[Any]:
        yield from super().fingerprint()
        step = max(1, 2**20 // max(1, math.prod(self.shape[1:])))
        for first in range(0, self.shape[0], step):
            box = (slice(first, min(first + step, self.shape[0])), *self.everything[1:])
            yield zlib.crc32(np.ascontiguousarray(self.read(box, Session())).data)
