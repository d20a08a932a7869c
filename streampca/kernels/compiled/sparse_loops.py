"""Compiled loops over CSR blocks.

They check no bound. Every block has passed `sparse.checked`, which is where an index from a file
is proved to be in range. Indices arrive unsigned, which spares a test for negative ones.
"""

from functools import partial

import numpy as np
from numba import njit

from . import compiling
from .vectors import prefetch

Array = np.ndarray

kernel = partial(compiling.kernel, fastmath={"contract"})


@njit(nogil=True)
def by_column(indptr: Array, indices: Array, width: int) -> tuple[Array, Array, Array]:
    """For some rows' entries in column order: where each column begins, their rows and places."""
    starts = np.zeros(width + 2, np.uint32)
    for at in range(indptr[0], indptr[-1]):
        starts[indices[at] + 2] += 1
    for column in range(width):
        starts[column + 2] += starts[column + 1]
    rows, places = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.uint32)
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            slot = starts[indices[at] + 1]
            starts[indices[at] + 1] += 1
            rows[slot], places[slot] = row, at
    return starts, rows, places


@kernel
def add_pairs(
    out: Array, indptr: Array, indices: Array, data: Array, slab: int, member: int, members: int
) -> None:
    """Add X.T @ X to this member's rows of the upper triangle, one pair of entries at a time.

    Walks each slab of rows by column, so that one row of `out` stays in cache. Each row's indices
    must be sorted and distinct.
    """
    for top in range(0, len(indptr) - 1, slab):
        bounds = indptr[top : top + slab + 1]
        starts, rows, places = by_column(bounds, indices, len(out))
        for column in range(member, len(out), members):
            target = out[column]
            coming, end = (column + members) * (len(out) + 1), (column + members + 1) * len(out)
            for slot in range(starts[column], starts[column + 1]):
                # Neither the next row of `out` nor the next rows of X are met in order.
                if coming < end:
                    prefetch(out, coming)
                    prefetch(out, coming + 8)
                    coming += 16
                ahead = np.intp(places[min(slot + 3, len(places) - 1)])
                for line in range(0, 96, 16):
                    prefetch(indices, ahead + line)
                    prefetch(data, ahead + line)
                value = np.float64(data[places[slot]])
                for at in range(np.uint64(places[slot]), np.uint64(bounds[rows[slot] + 1])):
                    target[indices[at]] += value * data[at]


@kernel
def subtract_outer(out: Array, vector: Array, member: int, members: int) -> None:
    for row in range(member, len(out), members):
        target, others, value = out[row][row:], vector[row:], vector[row]
        for j in range(len(target)):
            target[j] -= value * others[j]


@njit(inline="always")
def _add_rows(target: Array, rows: Array, factors: Array, at: int, stop: int, dense: Array) -> None:
    """target += the sum over at:stop of factors[e] * dense[rows[e]]."""
    while at + 4 <= stop:
        a, b, c, e = dense[rows[at]], dense[rows[at + 1]], dense[rows[at + 2]], dense[rows[at + 3]]
        va, vb, vc, ve = factors[at], factors[at + 1], factors[at + 2], factors[at + 3]
        for j in range(len(target)):
            target[j] += (va * a[j] + vb * b[j]) + (vc * c[j] + ve * e[j])
        at += 4
    for rest in range(at, stop):
        source, value = dense[rows[rest]], factors[rest]
        for j in range(len(target)):
            target[j] += value * source[j]


@kernel
def add_scores(
    out: Array, indptr: Array, indices: Array, data: Array, basis: Array, strip: int
) -> None:
    """out += X @ basis, by strips of columns whose part of the basis stays in cache."""
    reached = indptr[:-1].astype(np.intp)
    for last in range(strip, len(basis) + strip, strip):
        for row in range(len(out)):
            start = stop = reached[row]
            end = np.intp(indptr[row + 1])
            while stop < end and indices[stop] < last:
                stop += 1
            _add_rows(out[row], indices, data, start, stop, basis)
            reached[row] = stop


@kernel
def add_loadings(
    out: Array, indptr: Array, indices: Array, data: Array, scores: Array, slab: int
) -> None:
    """out += X.T @ scores, by slabs of rows whose scores stay in cache."""
    for top in range(0, len(scores), slab):
        starts, rows, places = by_column(indptr[top : top + slab + 1], indices, len(out))
        values, part = data[places], scores[top : top + slab]
        for column in range(len(out)):
            start, stop = np.intp(starts[column]), np.intp(starts[column + 1])
            _add_rows(out[column], rows, values, start, stop, part)


@kernel
def column_sums(
    indptr: Array, indices: Array, data: Array, weights: Array, width: int
) -> tuple[Array, Array, Array]:
    """Per column, the weight of its stored entries, and their weighted sum and sum of squares."""
    sums = np.zeros((width, 3))
    for row in range(len(weights)):
        weight = weights[row]
        for at in range(indptr[row], indptr[row + 1]):
            column, value = indices[at], data[at]
            sums[column, 0] += weight
            sums[column, 1] += weight * value
            sums[column, 2] += weight * value * value
    return sums[:, 0].copy(), sums[:, 1].copy(), sums[:, 2].copy()


@kernel
def add_power_sums(
    out: Array,
    indptr: Array,
    indices: Array,
    data: Array,
    groups: Array,
    factors: Array,
    limits: Array | None,
) -> None:
    for row in range(len(groups)):
        group, factor = groups[row], factors[row]
        sums = out[group].ravel()
        for at in range(indptr[row], indptr[row + 1]):
            column, value = np.uint64(indices[at]), factor * data[at]
            if limits is not None:
                value = min(value, limits[group, column])
            sums[column + column] += value
            sums[column + column + np.uint64(1)] += value * value


@partial(compiling.kernel, fastmath={"reassoc"})
def row_sums(indptr: Array, data: Array) -> Array:
    sums = np.empty(len(indptr) - 1)
    for row in range(len(sums)):
        total, values = 0.0, data[indptr[row] : indptr[row + 1]]
        for at in range(len(values)):
            total += values[at]
        sums[row] = total
    return sums


@kernel
def take_columns(
    indptr: Array, indices: Array, data: Array, places: Array, kept: Array
) -> tuple[Array, Array, Array]:
    """The entries whose column has a place that is not negative. `kept` is room for them all."""
    bounds, count = np.zeros(len(indptr), places.dtype), np.uint64(0)
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            kept[count] = at  # and overwritten unless it is wanted, which spares a branch
            count += np.uint64(places[indices[at]] >= 0)
        bounds[row + 1] = count
    values, columns = np.empty(count, data.dtype), np.empty(count, places.dtype)
    for at in range(count):
        values[at], columns[at] = data[kept[at]], places[indices[kept[at]]]
    return values, columns, bounds
