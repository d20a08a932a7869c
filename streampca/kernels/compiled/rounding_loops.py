"""The scatter through 16-bit integers, which multiply twice as fast as float32 and sum exactly.

Each column of a slab is centred and measured in its own *step*, the smallest with which no value
passes 16 bits and no sum of products passes 32. Values are rounded up or down at random, so that
the errors average out whatever the data is. `summaries/rounding.py` bounds what is left of them.
"""

import numpy as np

from ..workspace import Array
from . import dense_loops, tiles, vectors
from .compiling import inner, kernel
from .dense_loops import VALUES_AHEAD, four_rows
from .vectors import DOUBLES, VECTOR_BYTES, load, load_first, multiply_add, store

LONGEST = 46_300  # steps in a column's length: the root of 2³¹, less what rounding can add
LARGEST = 32_760  # steps in a value
CANCELLED = 1e-8  # of squares about the shift: far more than subtracting the mean can lose
PAIR_LANES = VECTOR_BYTES // 4


@inner
def _add_up(
    block: Array, weights: Array, shift: Array, start: int, stop: int, sums: Array, work: Array
) -> None:
    """Of x - shift: the weighted sums, and in `work` the sums and the largest of the squares."""
    width, squares, peaks = block.shape[1], work[0], work[1]
    sums.fill(0.0)
    work.fill(0.0)
    for first in range(start, stop, 4):
        starts, factors = four_rows(block, weights, first, stop)
        for j in range(0, width, DOUBLES):
            origin = load_first(shift, j, width - j)
            total, square, peak = load(sums, j), load(squares, j), load(peaks, j)
            for i in range(4):
                vectors.prefetch(block, first * width + 4 * j + i * DOUBLES + VALUES_AHEAD)
                values = load_first(block, starts[i] + j, width - j) - origin
                weighted = values * factors[i]
                term = weighted * values
                total, square, peak = total + weighted, square + term, vectors.larger(peak, term)
            store(sums, j, total)
            store(squares, j, square)
            store(peaks, j, peak)


@inner
def _choose_steps(mean: Array, work: Array, weight: float, heaviest: float, limits: Array) -> bool:
    """Turn what `_add_up` found into the mean and, in `work`, the steps, their reciprocals and the
    centred squares. Returns whether every step is finite and within its limit."""
    fine, root, steps, reciprocals = True, np.sqrt(heaviest), work[0], work[1]
    for j in range(len(limits)):
        centre = mean[j] / weight
        work[2, j] = steps[j] - mean[j] * centre
        length = np.sqrt(work[2, j] + CANCELLED * steps[j])
        peak = min(length, np.sqrt(reciprocals[j]) + root * abs(centre))
        step = max(length * (1 / LONGEST), peak * (1 / LARGEST))
        mean[j], steps[j], reciprocals[j] = centre, step, 1 / step if step else 0.0
        fine &= length <= np.inf
        fine &= step <= limits[j]
    return fine


@inner
def _pack_pairs(
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    rows: tuple[int, int],
    reciprocals: Array,
    dither: Array,
    draws: Array,
    pairs: Array,
) -> None:
    """Each word of the panels `pairs` gets the rounded values of two rows."""
    (start, stop), width, capacity = rows, block.shape[1], pairs.shape[1]
    for first in range(start, stop, 4):
        starts, factors = four_rows(block, roots, first, stop)
        drawn = draws[first], draws[first + 1], draws[first + 2], draws[first + 3]
        for j in range(0, len(mean), DOUBLES):
            origin, centre = load_first(shift, j, width - j), load(mean, j)
            scale = load(reciprocals, j)
            to = (j // PAIR_LANES * capacity + (first - start) // 2) * PAIR_LANES + j % PAIR_LANES
            for i in range(0, 4, 2):
                a = (load_first(block, starts[i] + j, width - j) - origin - centre) * factors[i]
                b = load_first(block, starts[i + 1] + j, width - j) - origin - centre
                a = multiply_add(a, scale, load(dither, drawn[i] + j))
                b = multiply_add(b * factors[i + 1], scale, load(dither, drawn[i + 1] + j))
                vectors.store_pairs(pairs, to + i // 2 * PAIR_LANES, a, b)


@kernel
def add_scatter(
    out: Array,
    block: Array,
    weights: Array,
    shift: Array,
    totals: Array,
    means: Array,
    limits: Array,
    dither: Array,
    draws: Array,
    record: Array,
    work: Array,
    pairs: Array,
    packed: Array,
    until_gap: bool,
    member: int,
    members: int,
) -> int:
    """As `dense_loops.add_scatter`, to which it leaves any slab with a step beyond `limits`.

    A row's dither begins at its entry of `draws`, which has three to spare. `record` is as in
    `Rounding`, and each member keeps it for the features whose rows of `out` it adds to.
    """
    roots, slabs, none = np.sqrt(weights), len(totals), work[:0]
    mine = np.flatnonzero(np.arange(len(out)) // tiles.TILE_ROWS % members == member)
    for slab in range(slabs):
        start, stop = len(block) * slab // slabs, len(block) * (slab + 1) // slabs
        mean, own, here = means[slab], weights[start:stop], slice(slab, slab + 1)
        totals[slab] = own.sum()
        _add_up(block, weights, shift, start, stop, mean, work)
        if not _choose_steps(mean, work, totals[slab], own.max(), limits):
            if dense_loops.add_scatter(
                out, block[start:stop], own, shift, totals[here], means[here], none, none, work,
                packed, until_gap, member, members,
            ):  # fmt: skip
                continue
            return slab
        steps, squares = work[0], work[2]
        _pack_pairs(block, roots, shift, mean, (start, stop), work[1], dither, draws, pairs)
        for j in mine:
            record[0, j] = max(record[0, j], steps[j] ** 2)
            record[1, j] += (stop - start) * steps[j] ** 2
            squares[j] += out[j, j]
        tiles.add_triangle(out, pairs, (stop - start + 1) // 2, steps, member, members)
        for j in mine:
            record[2, j] += out[j, j] - squares[j]
    return slabs
