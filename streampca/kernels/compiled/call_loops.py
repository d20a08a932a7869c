"""Compiled products with packed calls, which are expanded one cached square strip at a time.

The callers in `calls.py` own every shape: nothing here checks a bound.
"""

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import intp, types

from ..workspace import Array
from . import tiles
from .compiling import inner, kernel
from .vectors import AS_GIVEN, Memory, emit_splat, emitted

CALLS = 16  # in a word of 32 bits


@emitted(types.void, AS_GIVEN, intp, types.uint32, AS_GIVEN)
def _expand_word(builder: IRBuilder, out: Memory, to: Value, word: Value, values: list) -> None:
    """Store the value of each of a word's codes, chosen by its two bits without a branch."""
    words = emit_splat(builder, word, CALLS)

    def is_set(bit: int) -> Value:
        masks = ir.Constant(words.type, [1 << 2 * call + bit for call in range(CALLS)])
        return builder.icmp_unsigned("!=", builder.and_(words, masks), words.type(None))

    low, high = is_set(0), is_set(1)
    a, b, c, e = (emit_splat(builder, value, CALLS) for value in values)
    out.store(to, builder.select(high, builder.select(low, e, c), builder.select(low, b, a)))


@inner
def _expand(
    words: Array, values: Array, top: int, bottom: int, first: int, last: int, strip: Array
) -> None:
    for i in range(top, bottom):
        four, row = (values[i, 0], values[i, 1], values[i, 2], values[i, 3]), words[i]
        to = (i - top) * strip.shape[1] - first
        for j in range(first // CALLS, -(-last // CALLS)):
            _expand_word(strip, to + j * CALLS, row[np.uint64(j)], four)


@kernel
def add_times(
    out: Array, words: Array, width: int, values: Array, right: Array, strip: Array
) -> None:
    side = len(strip)
    for first in range(0, width, side):
        last = min(first + side, width)
        for top in range(0, len(words), side):
            bottom = min(top + side, len(words))
            _expand(words, values, top, bottom, first, last, strip)
            steps = strip.shape[1], 1
            tiles.add_product(out[top:bottom], strip, steps, right[first:last], last - first)


@kernel
def add_transposed_times(
    out: Array, words: Array, width: int, values: Array, right: Array, strip: Array
) -> None:
    side = len(strip)
    for first in range(0, width, side):
        last = min(first + side, width)
        for top in range(0, len(words), side):
            bottom = min(top + side, len(words))
            _expand(words, values, top, bottom, first, last, strip)
            steps = 1, strip.shape[1]
            tiles.add_product(out[first:last], strip, steps, right[top:bottom], bottom - top)


@kernel
def take_codes(out: Array, packed: Array, columns: Array) -> None:
    """`columns` has four for each byte of a row of `out`."""
    for i in range(len(packed)):
        row, target = packed[i], out[i]
        for j in range(len(target)):
            byte = np.uint32(0)
            for k in range(4):
                column = columns[4 * j + k]
                code = row[np.uint32(column >> 2)] >> np.uint32(2 * (column & 3)) & 3
                byte |= np.uint32(code << 2 * k)
            target[j] = byte
