"""Compiled dense products that centre as they pack.

Rows are centred in float64, rounded once into a buffer that stays in cache, and multiplied in
tiles. The callers in `tiled.py` own every shape: nothing here checks a bound. Buffers that are
written are padded to whole vectors.
"""

from functools import partial

import numpy as np

from ..workspace import CACHE_LINE, Array
from . import tiles, vectors
from .compiling import inlined, inner, kernel
from .vectors import DOUBLES, VECTOR_BYTES, Vector, load, load_first, multiply_add, splat, store

Four = tuple[Vector, Vector, Vector, Vector]

ROWS_AHEAD = 4
VALUES_AHEAD = 2048


@inlined
def _four(array: Array, j: int) -> Four:
    """The vectors at one column of an array of four rows."""
    second, third, fourth = array.shape[1], 2 * array.shape[1], 3 * array.shape[1]
    return load(array, j), load(array, second + j), load(array, third + j), load(array, fourth + j)


@inlined
def add_times(sums: Four, factor: Vector, terms: Four) -> Four:
    return (
        multiply_add(factor, terms[0], sums[0]),
        multiply_add(factor, terms[1], sums[1]),
        multiply_add(factor, terms[2], sums[2]),
        multiply_add(factor, terms[3], sums[3]),
    )


@inlined
def _totals(sums: Four) -> Four:
    a, b, c, e = sums
    return vectors.total(a), vectors.total(b), vectors.total(c), vectors.total(e)


@inlined
def four_rows(
    block: Array, factors: Array, first: int, stop: int
) -> tuple[tuple[int, int, int, int], Four]:
    """Where four rows begin, and their factors. Past `stop`, the last repeats, times 0."""
    width, last = block.shape[1], stop - 1
    b, c, e = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    return (first * width, b * width, c * width, e * width), (
        splat(factors[first]),
        splat(factors[b] * (first + 1 < stop)),
        splat(factors[c] * (first + 2 < stop)),
        splat(factors[e] * (first + 3 < stop)),
    )


@kernel
def weighted_mean(
    block: Array, weights: Array, shift: Array, start: int, stop: int, mean: Array
) -> float:
    """The mean of block[start:stop] - shift, into `mean`; returns the total weight."""
    width = block.shape[1]
    mean.fill(0.0)
    for first in range(start, stop, 4):
        starts, factors = four_rows(block, weights, first, stop)
        for j in range(0, width, DOUBLES):
            origin, sums = load_first(shift, j, width - j), splat(0.0)
            for i in range(4):
                # Four rows at once are not a pattern that the processor foresees.
                vectors.prefetch(block, first * width + 4 * j + i * DOUBLES + VALUES_AHEAD)
                values = load_first(block, starts[i] + j, width - j)
                sums = multiply_add(values - origin, factors[i], sums)
            store(mean, j, load(mean, j) + sums)
    weight = 0.0
    for row in range(start, stop):
        weight += weights[row]
    for j in range(width):
        mean[j] /= weight
    return weight


@inner
def _all_finite(values: Array) -> bool:
    finite = True
    for j in range(len(values)):
        finite &= abs(values[j]) < np.inf
    return finite


@inlined
def _add_probed(rows: Array, probes: Array, probed: Array) -> None:
    """probed += probes @ rows.T @ rows, for four of each."""
    zero, width = splat(0.0), rows.shape[1]
    a = b = c = e = (zero, zero, zero, zero)
    for j in range(0, width, DOUBLES):
        values, terms = _four(rows, j), _four(probes, j)
        a, b = add_times(a, values[0], terms), add_times(b, values[1], terms)
        c, e = add_times(c, values[2], terms), add_times(e, values[3], terms)
    a, b, c, e = _totals(a), _totals(b), _totals(c), _totals(e)
    for j in range(0, width, DOUBLES):
        values, sums = _four(rows, j), _four(probed, j)
        sums = add_times(add_times(sums, values[0], a), values[1], b)
        sums = add_times(add_times(sums, values[2], c), values[3], e)
        for p in range(4):
            store(probed, p * width + j, sums[p])


@inner
def _pack_slab(
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    start: int,
    stop: int,
    packed: Array,
    rows: Array,
    probes: Array,
    probed: Array,
    probing: bool,
) -> None:
    """Z = roots * (block - shift - mean) for rows start:stop, into the panels of `packed`."""
    width, capacity, lanes = block.shape[1], packed.shape[1], VECTOR_BYTES // packed.itemsize
    for first in range(start, stop, 4):
        starts, factors = four_rows(block, roots, first, stop)
        for j in range(0, len(mean), DOUBLES):
            origin, centre = load_first(shift, j, width - j), load(mean, j)
            to = (j // lanes * capacity + first - start) * lanes + j % lanes
            for i in range(4):
                values = load_first(block, starts[i] + j, width - j)
                values = (values - origin - centre) * factors[i]
                store(packed, to + i * lanes, values)
                if probing:
                    store(rows, i * rows.shape[1] + j, values)
        if probing:
            _add_probed(rows, probes, probed)


@kernel
def add_scatter(
    out: Array,
    block: Array,
    weights: Array,
    shift: Array,
    totals: Array,
    means: Array,
    probes: Array,
    probed: Array,
    rows: Array,
    packed: Array,
    until_gap: bool,
    member: int,
    members: int,
) -> int:
    """Add the scatter of each slab of rows about its own mean to the upper triangle of `out`.

    `totals` and `means` receive each slab's weight and mean. Every member packs every slab, which
    spares them a barrier, but multiplies only its own rows of `out` and probes its own slabs.
    Returns how many slabs were added: with `until_gap`, those before one that is not finite.
    """
    roots, slabs = np.sqrt(weights), len(totals)
    for slab in range(slabs):
        start, stop = len(block) * slab // slabs, len(block) * (slab + 1) // slabs
        mean, probing = means[slab], len(probes) > 0 and slab % members == member
        totals[slab] = weighted_mean(block, weights, shift, start, stop, mean)
        if until_gap and not _all_finite(mean):
            return slab
        _pack_slab(block, roots, shift, mean, start, stop, packed, rows, probes, probed, probing)
        tiles.add_triangle(out, packed, stop - start, None, member, members)
    return slabs


@inner
def _pack_strip(
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    rows: tuple[int, int],
    columns: tuple[int, int],
    strip: Array,
) -> None:
    """Z = roots * (block - shift - mean) for a range of rows and of columns, into `strip`."""
    (top, bottom), (first, last), width = rows, columns, block.shape[1]
    for i in range(top, bottom):
        # The processor does not foresee the jump from one short run to the next.
        for j in range(first, last, CACHE_LINE // block.itemsize):
            vectors.prefetch(block, (i + ROWS_AHEAD) * width + j)
        root, to = splat(roots[i]), (i - top) * strip.shape[1] - first
        for j in range(first, last, DOUBLES):
            values = load_first(block, i * width + j, last - j) - load_first(shift, j, last - j)
            store(strip, to + j, (values - load_first(mean, j, last - j)) * root)


@partial(kernel, fastmath={"reassoc", "contract"})
def _squared_length(row: Array) -> float:
    total = row.dtype.type(0)
    for j in range(len(row)):
        total += row[j] * row[j]
    return total


@kernel
def add_scores(
    out: Array,
    squares: Array,
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    basis: Array,
    strip: Array,
    depth: int,
) -> None:
    """out += Z @ basis, one cached square strip at a time, and `depth` terms in each tile.

    Unless `squares` is empty, the rows' sums of Z² are added to it.
    """
    side, flat = len(strip), strip.reshape(-1)
    for top in range(0, len(block), side):
        bottom = min(top + side, len(block))
        for first in range(0, block.shape[1], side):
            last = min(first + side, block.shape[1])
            _pack_strip(block, roots, shift, mean, (top, bottom), (first, last), strip)
            for row in range(top, min(bottom, len(squares))):
                squares[row] += _squared_length(strip[row - top, : last - first])
            for at in range(first, last, depth):
                left, steps, terms = flat[at - first :], (strip.shape[1], 1), min(depth, last - at)
                tiles.add_product(out[top:bottom], left, steps, basis[at:], terms)


@kernel
def add_loadings(
    out: Array,
    squares: Array,
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    scores: Array,
    strip: Array,
    start: int,
    stop: int,
) -> None:
    """For features start:stop, out += Z.T @ scores and squares += the column sums of Z²."""
    side = len(strip)
    for top in range(0, len(block), side):
        bottom = min(top + side, len(block))
        for first in range(start, stop, side):
            last = min(first + side, stop)
            _pack_strip(block, roots, shift, mean, (top, bottom), (first, last), strip)
            steps = 1, strip.shape[1]
            tiles.add_product(out[first:last], strip, steps, scores[top:bottom], bottom - top)
            sums = squares[first:last]
            for i in range(bottom - top):
                row = strip[i]
                for j in range(last - first):
                    sums[j] += np.float64(row[j]) ** 2
