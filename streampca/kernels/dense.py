"""`BlockOps` for dense blocks through NumPy and BLAS, and the array helpers behind them.

A block is centred in two steps, as (x - shift) - mean. `shift` is a row of the data, so the first
step removes any offset exactly and leaves a constant feature at exactly zero.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..sizes import ceil_div, round_up
from .workspace import CACHE_LINE, Array, Workspace, aligned, quiet

SLAB_ROWS = 256  # terms summed in the products' precision before float64 takes over
SHORT_SUM = 64  # the same for scores, whose error no audit sees
BLAS_STRIP = 512
LONG_ROW = 1024
PROBES = 4  # the compiled loop is written for this many
THREAD_WORK = 2e7  # multiplications that repay starting a thread

_BELOW_DIAGONAL = np.tri(128, k=-1, dtype=bool)


class Groups(NamedTuple):
    """The total weights (g,) and the means less the shift (g, d) of g groups of rows."""

    weights: Array
    means: Array


class Probes(NamedTuple):
    """A few normal vectors (PROBES, d) times `scale`, and their float64 product with all the
    scatter added so far."""

    vectors: Array
    probed: Array
    scale: Array


class Rounding(NamedTuple):
    """What rounds blocks to integers: each column's largest allowed step, the random numbers, and
    a `record` (3, d) of the largest squared step, the sum of them over the rows, and what rounding
    has added to the diagonal."""

    limits: Array
    rng: np.random.Generator
    record: Array


Shortcut = Probes | Rounding | None  # to cheaper products than those in float64


def read_only(block: Array) -> Array:
    block = block.view()
    block.flags.writeable = False
    return block


def weights_or_ones(weights: Array | None, rows: int) -> Array:
    return np.ones(rows) if weights is None else np.array(weights, np.float64)


def exact_float(dtype: np.dtype) -> np.dtype:
    """The narrower of the two floats that are computed with, if it holds every such value."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def buffer_like(block: Array, name: str, dtype: DTypeLike, space: Workspace) -> Array:
    """A buffer laid out like the block, so that nothing is transposed on the way into it."""
    if block.strides[0] < block.strides[1]:
        return space.buffer(name, block.shape[::-1], dtype).T
    return space.buffer(name, block.shape, dtype)


def _long_rows(block: Array) -> tuple[Array, Array]:
    """NumPy pays for each row, so short ones are joined into long ones. Also those left over."""
    rows, width = block.shape
    count = min(LONG_ROW // width, rows // 16)
    if count < 4 or rows < 256 or not block.flags.c_contiguous:
        return block[:0], block
    joined = rows - rows % count
    return block[:joined].reshape(-1, count * width), block[joined:]


def with_each_row(ufunc: np.ufunc, block: Array, row: Array, out: Array) -> Array:
    """ufunc(block, row, out)."""
    long, rest = _long_rows(block) if out.flags.c_contiguous else (block[:0], block)
    joined = len(block) - len(rest)
    if joined:
        long_row = row[None].repeat(long.shape[1] // len(row), axis=0).ravel()
        ufunc(long, long_row, out=out[:joined].reshape(long.shape))
    ufunc(rest, row, out=out[joined:])
    return out


def down_columns(ufunc: np.ufunc, block: Array, dtype: DTypeLike | None = None) -> Array:
    """ufunc.reduce(block, axis=0)."""
    long, rest = _long_rows(block)
    if len(long):
        rest = np.concatenate([ufunc.reduce(long, dtype=dtype).reshape(-1, block.shape[1]), rest])
    return ufunc.reduce(rest, dtype=dtype)


def count_in_columns(flags: Array) -> Array:
    return down_columns(np.add, flags, np.uint32).astype(np.intp)


def _shifted(block: Array, shift: Array, space: Workspace) -> Array:
    out = buffer_like(block, "centred", np.float64, space)
    if block.dtype != out.dtype:  # a ufunc converts more slowly than a copy does
        np.copyto(out, block)
        block = out
    return with_each_row(np.subtract, block, shift, out)


def centred_on(block: Array, shift: Array, mean: Array, space: Workspace) -> Array:
    values = _shifted(block, shift, space)
    return with_each_row(np.subtract, values, mean, values)


def centre(
    block: Array, weights: Array | None, shift: Array, space: Workspace
) -> tuple[Array, Groups]:
    """The rows less their mean and times their weights' roots, in float64."""
    values = _shifted(block, shift, space)
    row_weights = weights_or_ones(weights, len(block))
    total = row_weights.sum()
    mean = row_weights @ values / total
    with_each_row(np.subtract, values, mean, values)
    if weights is not None:
        values *= np.sqrt(weights)[:, None]
    return values, Groups(np.array([total]), mean[None])


def rows_are_alike(flags: Array) -> bool:
    return bool((flags[1:] == flags[:-1]).all())


def only_columns(block: Array, kept: Array, space: Workspace) -> Array:
    """The floats of a block, with zeros in the columns that are not `kept`, whatever those held."""
    if block.dtype.char == "g":  # no integer is as wide
        return np.where(kept, block, 0)
    bits = np.dtype(f"i{block.itemsize}")
    out = buffer_like(block, "kept columns", bits, space)
    with_each_row(np.bitwise_and, block.view(bits), -kept.astype(bits), out)
    return out.view(block.dtype)


def squares(rows: Array) -> Array:
    return np.einsum("ij,ij->j", rows, rows)


def add_gram(out: Array, rows: Array) -> None:
    """Add rows.T @ rows to the upper triangle of `out`, without a temporary as large as `out`."""
    for first in range(0, len(out), BLAS_STRIP):
        here, beyond = slice(first, first + BLAS_STRIP), slice(first + BLAS_STRIP, None)
        strip = rows[:, here]
        out[here, here] += strip.T @ strip
        if first + BLAS_STRIP < len(out):
            out[here, beyond] += strip.T @ rows[:, beyond]


def mirror(matrix: Array) -> None:
    """Copy the upper triangle onto the lower one."""
    step = len(_BELOW_DIAGONAL)
    for first in range(0, len(matrix), step):
        here = slice(first, first + step)
        corner = matrix[here, here]
        np.copyto(corner, corner.T, where=_BELOW_DIAGONAL[: len(corner), : len(corner)])
        matrix[first + step :, here] = matrix[here, first + step :].T


def add_scatter(
    out: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    shortcut: Shortcut,
    space: Workspace,
) -> Groups:
    """With `Probes` the products are float32, and the probes record what they should have been."""
    values, groups = centre(block, weights, shift, space)
    with quiet():
        if isinstance(shortcut, Probes):
            shortcut.probed[:] += (shortcut.vectors @ values.T) @ values
            values = values.astype(np.float32)
        add_gram(out, values)
    return groups


def padded(matrix: Array, dtype: DTypeLike, row_factors: Array | None = None) -> Array:
    """A copy with zero columns up to a whole panel: the form in which the products take a basis."""
    rows, width = matrix.shape
    out = aligned((rows, round_up(width, CACHE_LINE // np.dtype(dtype).itemsize)), dtype)
    np.multiply(matrix, 1 if row_factors is None else row_factors[:, None], out=out[:, :width])
    return out


def project(
    block: Array, shift: Array, mean: Array, basis: Array, far: Array, space: Workspace
) -> Array:
    if len(far):
        return centred_on(block, shift, mean, space) @ basis
    if block.dtype != np.float64:
        np.copyto(wide := buffer_like(block, "centred", np.float64, space), block)
        block = wide
    scores = block @ basis
    return with_each_row(np.subtract, scores, (shift + mean) @ basis, scores)


def add_squares(
    out: Array, block: Array, weights: Array | None, shift: Array, space: Workspace
) -> Groups:
    values, groups = centre(block, weights, shift, space)
    out += squares(values)
    return groups


def add_product(
    out: Array,
    sums: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    basis: Array,
    space: Workspace,
) -> Groups:
    """The products have the precision of the `padded` basis."""
    values, groups = centre(block, weights, shift, space)
    sums += squares(values)
    with quiet():
        values = values.astype(basis.dtype, copy=False)
        out += values.T @ (values @ basis[:, : out.shape[1]])
    return groups


def all_finite(block: Array) -> bool:
    if block.dtype.kind != "f":
        return True
    if block.dtype.char in "fd" and block.dtype.isnative and block.flags.forc:
        flat = block.ravel("K")
        if math.isfinite(np.vdot(flat, flat)):  # one read and no temporary; overflow falls through
            return True
    elif block.dtype in (np.float32, np.float64) and block.strides[0] == block.itemsize:
        with quiet():
            if np.isfinite(np.vecdot(block.T, block.T)).all():
                return True
    elif block.dtype == np.float16:  # NumPy tests these one at a time
        return bool((block.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(block).all())


def share_of(size: int, member: int, members: int) -> slice:
    return slice(size * member // members, size * (member + 1) // members)


def row_slices(rows: int, most: int) -> Iterator[slice]:
    """Near-equal slices of at most `most` rows."""
    pieces = ceil_div(rows, max(1, most))
    return (share_of(rows, piece, pieces) for piece in range(pieces))
