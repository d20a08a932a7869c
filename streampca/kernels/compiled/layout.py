"""Compiled rearrangements of bytes and values."""

import numpy as np

from .compiling import inner, kernel
from .vectors import VECTOR_BYTES, transpose_square

Array = np.ndarray


@inner
def _join_planes(planes: Array, out: Array) -> None:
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


@kernel
def unshuffle(chunks: Array, out: Array) -> None:
    """Join each chunk's planes of bytes, lowest first, into unsigned words of 2, 4 or 8 bytes."""
    for chunk in range(len(chunks)):
        _join_planes(chunks[chunk], out[chunk])


@kernel
def transpose(out: Array, source: Array) -> None:
    """out = source.T, for floats of one dtype whose rows are contiguous."""
    lanes = VECTOR_BYTES // out.itemsize
    rows, columns = source.shape
    whole_rows, whole_columns = rows - rows % lanes, columns - columns % lanes
    out_step, step = out.strides[0] // out.itemsize, source.strides[0] // out.itemsize
    # A strip of columns at a time, so that the rows being written stay in cache.
    for first in range(0, whole_columns, 16 * lanes):
        for i in range(0, whole_rows, lanes):
            for j in range(first, min(first + 16 * lanes, whole_columns), lanes):
                transpose_square(out, j * out_step + i, out_step, source, i * step + j, step)
    for j in range(columns):
        for i in range(whole_rows if j < whole_columns else 0, rows):
            out[j, i] = source[i, j]


@kernel
def widen_halves(out: Array, halves: Array) -> None:
    """Float16 values, given as their bits, to float32. NumPy does this one at a time."""
    bits = out.view(np.uint32)
    for i in range(len(out)):
        half = np.uint32(halves[i])
        size, sign = half & np.uint32(0x7FFF), (half & np.uint32(0x8000)) << np.uint32(16)
        bias = 127 - 15 if size < 0x7C00 else 255 - 31
        normal = (size << np.uint32(13)) + np.uint32(bias << 23)
        subnormal = np.float32(np.float32(np.int32(size)) * np.float32(2.0**-24)).view(np.uint32)
        bits[i] = (subnormal if size < 0x400 else normal) | sign
