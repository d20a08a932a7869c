"""Genotype calls at two bits each, and products with blocks of features, packed or dense."""

from dataclasses import dataclass, replace

import numpy as np

from ..sizes import ceil_div
from .workspace import Array, Workspace, quiet

WORD_CALLS = 32
STRIP_VALUES = 2**18  # that NumPy expands at a time
EXPANDED_BYTES = 18  # for each value of `toarray`, while its last result is still held
PACKED_SCRATCH = 24 * STRIP_VALUES  # bytes
PACKED_ROWS = 1024  # in a block, so that the other factor is seldom fetched from memory
_LOW_BITS = np.uint64(0x5555_5555_5555_5555)
# The four codes in each byte, a byte each.
_SPREAD = (np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3).astype("u1").view("<u4").ravel()


def unpack(packed: Array) -> Array:
    return _SPREAD.take(packed).view(np.uint8)


def pack(codes: Array) -> Array:
    """The low two bits of each byte of a matrix, four to a byte and the first lowest."""
    padded = np.zeros((len(codes), 4 * ceil_div(codes.shape[1], 4)), np.uint8)
    np.bitwise_and(codes.view(np.uint8), 3, out=padded[:, : codes.shape[1]])
    fours = padded.view("<u4")
    fours *= np.uint32(0x01041040)  # which lines the four up in the top byte
    return padded[:, 3::4]


@dataclass(frozen=True, eq=False)
class Calls:
    """Variants × people. A row's four codes stand for its four `values`, of which NaN is a gap.

    So centring, filling and scaling change `values` alone. Rows of `packed` are whole words,
    with zeros beyond `width`.
    """

    packed: Array
    width: int
    values: Array
    compiled: bool

    @classmethod
    def of(cls, packed: Array, width: int, values: Array, compiled: bool) -> Calls:
        words = np.zeros((len(packed), 8 * ceil_div(width, WORD_CALLS)), np.uint8)
        words[:, : packed.shape[1]] = packed
        if width % 4:
            words[:, width // 4] &= 4 ** (width % 4) - 1
        return cls(words, width, np.broadcast_to(values, (len(words), 4)), compiled)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.packed), self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __getitem__(self, rows: slice | Array) -> Calls:
        return replace(self, packed=self.packed[rows], values=self.values[rows])

    def take(self, columns: Array, axis: int = 1) -> Calls:
        if not self.compiled:
            packed = pack(unpack(self.packed).take(columns, axis=1))
        else:
            from .compiled.call_loops import take_codes

            packed = np.zeros((len(self.packed), ceil_div(len(columns), 4)), np.uint8)
            padded = np.pad(columns, (0, -len(columns) % 4)).astype(np.uint32)
            take_codes(packed, np.ascontiguousarray(self.packed), padded)
        return Calls.of(packed, len(columns), self.values, self.compiled)

    def toarray(self, first: int = 0, last: int | None = None) -> Array:
        """The values of the people from `first`, a multiple of four, up to `last`."""
        last = self.width if last is None else min(last, self.width)
        codes = unpack(self.packed[:, first // 4 : ceil_div(last, 4)])[:, : last - first]
        return self.values.ravel().take(codes + 4 * np.arange(len(codes))[:, None])

    def counts(self) -> Array:
        """How often each row has each code."""
        counts = np.empty((len(self.packed), 4), np.intp)
        step = max(1, STRIP_VALUES // self.packed.shape[1])
        for first in range(0, len(counts), step):
            words = self.packed[first : first + step].view(np.uint64)
            low = words & _LOW_BITS
            bits, odd, threes = (
                np.bitwise_count(each).sum(axis=1, dtype=np.int32)
                for each in (words, low, low & (words >> np.uint64(1)))
            )
            counts[first : first + step, 1:].T[:] = odd - threes, bits - odd - threes, threes
        counts[:, 0] = self.width - counts[:, 1:].sum(axis=1)
        return counts

    def moments(self) -> tuple[Array, Array, Array, Array]:
        """For each row, of the values that it has: their counts by code, their mean as a shift
        and a remainder, and the four values less that mean, with 0 for a gap."""
        gaps = np.isnan(self.values)
        counts, values = self.counts() * ~gaps, np.where(gaps, 0, self.values.astype(float))
        shift = values[np.arange(len(values)), counts.argmax(axis=1)]
        values -= shift[:, None]
        remainder = (counts * values).sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
        return counts, shift, remainder, np.where(gaps, 0, values - remainder[:, None])


def _strips(calls: Calls) -> list[slice]:
    step = 4 * ceil_div(STRIP_VALUES, 4 * len(calls.packed))
    return [slice(first, first + step) for first in range(0, calls.width, step)]


def _tiled(name: str, out: Array, calls: Calls, right: Array, space: Workspace) -> None:
    from . import tiled
    from .compiled import call_loops

    words = np.ascontiguousarray(calls.packed).view(np.uint32)
    values, strip = np.array(calls.values, order="C"), tiled.strip_buffer(space, right.dtype)
    getattr(call_loops, name)(out, words, calls.width, values, right, strip)


def in_precision(matrix: Array | Calls, dtype: np.dtype) -> Array | Calls:
    with quiet():
        if isinstance(matrix, Calls):
            return replace(matrix, values=matrix.values.astype(dtype))
        return matrix.astype(dtype, copy=False)


def times(matrix: Array | Calls, right: Array, space: Workspace) -> Array:
    """matrix @ right, for a `padded` right of the matrix's dtype."""
    if not isinstance(matrix, Calls):
        return matrix @ right
    out = np.zeros((matrix.shape[0], right.shape[1]))
    if space.tiled:
        _tiled("add_times", out, matrix, right, space)
        return out
    for people in _strips(matrix):
        out += matrix.toarray(people.start, people.stop) @ right[people]
    return out


def add_transposed_times(out: Array, matrix: Array | Calls, right: Array, space: Workspace) -> None:
    """out += matrix.T @ right, likewise, in the columns that `out` has."""
    if not isinstance(matrix, Calls):
        out += matrix.T @ right[:, : out.shape[1]]
    elif space.tiled:
        _tiled("add_transposed_times", out, matrix, right, space)
    else:
        for people in _strips(matrix):
            out[people] += matrix.toarray(people.start, people.stop).T @ right[:, : out.shape[1]]
