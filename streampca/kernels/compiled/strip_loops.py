"""A sparse block's products with its densest columns, which are filled in a strip at a time.

Each stored entry then multiplies a whole row of the strip, into sums that stay in registers.
"""

import numpy as np

from ..workspace import Array
from .compiling import inlined, inner, kernel
from .dense_loops import Four, add_times
from .sparse_loops import by_column
from .vectors import DOUBLES, load, splat, store

STRIP_COLUMNS = 8 * DOUBLES


@inlined
def _four(array: Array, at: int) -> Four:
    second, third, fourth = at + DOUBLES, at + 2 * DOUBLES, at + 3 * DOUBLES
    return load(array, at), load(array, second), load(array, third), load(array, fourth)


@inner
def _add_rows(sums: Array, to: int, rows: Array, values: Array, strip: Array) -> None:
    """sums[to:] += values @ strip[rows], for one row of `sums`."""
    left, right = _four(sums, to), _four(sums, to + 4 * DOUBLES)
    for entry in range(len(rows)):
        value, at = splat(values[entry]), np.intp(rows[entry]) * STRIP_COLUMNS
        left = add_times(left, value, _four(strip, at))
        right = add_times(right, value, _four(strip, at + 4 * DOUBLES))
    for i in range(4):
        store(sums, to + i * DOUBLES, left[i])
        store(sums, to + (4 + i) * DOUBLES, right[i])


@kernel
def add_strips(
    out: Array,
    indptr: Array,
    indices: Array,
    data: Array,
    order: Array,
    count: int,
    strip: Array,
    sums: Array,
    member: int,
    members: int,
) -> None:
    """Add to the upper triangle what the first `count` columns of `order` contribute to X.T @ X.

    `strip` has room for a slab of rows, and `sums` for a row for each column.
    """
    width, slabs = len(out), -(-(len(indptr) - 1) // len(strip))
    bounds = np.arange(slabs + 1) * (len(indptr) - 1) // slabs
    parts = [by_column(indptr[bounds[i] : bounds[i + 1] + 1], indices, width) for i in range(slabs)]
    values = [data[places] for _, _, places in parts]
    rank = np.argsort(order)
    for first in range(member * STRIP_COLUMNS, count, members * STRIP_COLUMNS):
        columns = np.sort(order[first : min(first + STRIP_COLUMNS, count)])
        others = np.flatnonzero(rank >= first)
        sums[: len(others)] = 0
        for slab in range(slabs):
            (starts, rows, _), own = parts[slab], values[slab]
            strip[: bounds[slab + 1] - bounds[slab]] = 0
            for j, column in enumerate(columns):
                for entry in range(starts[column], starts[column + 1]):
                    strip[rows[entry], j] = own[entry]
            for i, other in enumerate(others):
                entries = slice(starts[other], starts[other + 1])
                _add_rows(sums, i * STRIP_COLUMNS, rows[entries], own[entries], strip)
        _add_to_triangle(out, sums, others, columns, rank, first + len(columns))


@inner
def _add_to_triangle(
    out: Array, sums: Array, others: Array, columns: Array, rank: Array, beyond: int
) -> None:
    """A pair within the strip is in `sums` twice, and is taken where it lies above the diagonal."""
    for i in range(len(others)):
        other = others[i]
        for j in range(len(columns)):
            if columns[j] >= other:
                out[other, columns[j]] += sums[i, j]
            elif rank[other] >= beyond:
                out[columns[j], other] += sums[i, j]
