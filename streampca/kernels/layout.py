"""Compiled rearrangements of bytes and values."""

import numpy as np
from numba import njit

Array = np.ndarray

kernel = njit(nogil=True, cache=True)


@kernel
def unshuffle(planes: Array, out: Array) -> None:
    """Join planes of bytes, least significant first, into unsigned words of 2, 4 or 8 bytes."""
    if out.itemsize == 4:
        a, b, c, e = planes[0], planes[1], planes[2], planes[3]
        for i in range(len(out)):
            out[i] = a[i] | np.uint32(b[i]) << 8 | np.uint32(c[i]) << 16 | np.uint32(e[i]) << 24
        return
    for first in range(0, len(out), 2048):
        words = out[first : first + 2048]
        words.fill(0)
        for byte in range(len(planes)):
            plane, shift = planes[byte][first : first + 2048], np.uint64(8 * byte)
            for i in range(len(words)):
                words[i] |= np.uint64(plane[i]) << shift
