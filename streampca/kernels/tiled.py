"""Compiled dense products that centre as they pack.

Rows are centred in float64, rounded once into a buffer that stays in cache, multiplied in
registers over at most a few hundred terms, and added into float64. The callers in `dense.py`
own every shape: nothing here checks a bound.
"""

import numpy as np
from numba import njit

from .vectors import (
    PANEL_BYTES,
    TILE_PANELS,
    TILE_ROWS,
    add_tile_1,
    add_tile_2,
    add_tile_3,
    prefetch,
    store_panel,
)

Array = np.ndarray
Position = tuple[int, int, int]

kernel = njit(nogil=True, cache=True, error_model="numpy")
inner = njit(nogil=True, error_model="numpy")
# Sums may be reordered only here: centring relies on the order of its two subtractions.
summing = njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})

ROWS_AT_ONCE = 4
ROWS_AHEAD = 4
LEVEL_2_BYTES = 400_000


@inner
def _tile_width(panels_left: int) -> int:
    """A tile of one panel wastes loads, so four panels are done as two and two."""
    return 2 if panels_left == TILE_PANELS + 1 else min(panels_left, TILE_PANELS)


@inner
def _add_tile(
    out: Array,
    row: int,
    column: int,
    panels: int,
    left: Array,
    left_at: Position,
    right: Array,
    right_at: Position,
    depth: int,
    edge: Array,
) -> None:
    """Add one tile at out[row, column]; a tile that overhangs `out` goes through `edge`."""
    width = panels * PANEL_BYTES // right.itemsize
    rows, columns = min(TILE_ROWS, out.shape[0] - row), min(width, out.shape[1] - column)
    inside = rows == TILE_ROWS and columns == width
    target = out if inside else edge
    at = (row * out.shape[1] + column if inside else 0, target.shape[1])
    if not inside:
        edge.fill(0.0)
    for i in range(TILE_ROWS):  # so that they are in cache by the time the sums are ready
        for j in range(0, width, PANEL_BYTES // 8):
            prefetch(target, at[0] + i * at[1] + j)
    if panels == 1:
        add_tile_1(target, at, left, left_at, right, right_at, depth)
    elif panels == 2:
        add_tile_2(target, at, left, left_at, right, right_at, depth)
    else:
        add_tile_3(target, at, left, left_at, right, right_at, depth)
    if not inside:
        for i in range(rows):
            for j in range(columns):
                out[row + i, column + j] += edge[i, j]


@inner
def _edge() -> Array:
    return np.empty((TILE_ROWS, TILE_PANELS * PANEL_BYTES // 4))


@inner
def _mean(block: Array, weights: Array, shift: Array, mean: Array) -> float:
    """The weighted mean of block - shift, into `mean`; returns the total weight."""
    rows, width = block.shape
    mean.fill(0.0)
    total = 0.0
    for i in range(0, rows - 3, 4):
        a, b, c, e = block[i], block[i + 1], block[i + 2], block[i + 3]
        wa, wb, wc, we = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        total += (wa + wb) + (wc + we)
        for j in range(width):
            s = shift[j]
            mean[j] += (wa * (a[j] - s) + wb * (b[j] - s)) + (wc * (c[j] - s) + we * (e[j] - s))
    for i in range(rows - rows % 4, rows):
        total += weights[i]
        for j in range(width):
            mean[j] += weights[i] * (block[i, j] - shift[j])
    for j in range(width):
        mean[j] /= total
    return total


@njit(inline="always")
def _centre(row: Array, shift: Array, mean: Array, root: float, out: Array) -> None:
    for j in range(len(row)):
        out[j] = ((row[j] - shift[j]) - mean[j]) * root


@summing
def _add_probed(rows: Array, probes: Array, probed: Array) -> None:
    """probed += probes @ rows.T @ rows, for four rows and an even number of probes."""
    a, b, c, e = rows[0], rows[1], rows[2], rows[3]
    for p in range(0, len(probes), 2):
        u, v = probes[p], probes[p + 1]
        au = bu = cu = eu = av = bv = cv = ev = 0.0
        for j in range(len(u)):
            au += a[j] * u[j]
            bu += b[j] * u[j]
            cu += c[j] * u[j]
            eu += e[j] * u[j]
            av += a[j] * v[j]
            bv += b[j] * v[j]
            cv += c[j] * v[j]
            ev += e[j] * v[j]
        to_u, to_v = probed[p], probed[p + 1]
        for j in range(len(u)):
            aj, bj, cj, ej = a[j], b[j], c[j], e[j]
            to_u[j] += au * aj + bu * bj + cu * cj + eu * ej
            to_v[j] += av * aj + bv * bj + cv * cj + ev * ej


@inner
def _add_triangle(out: Array, packed: Array, depth: int, member: int, members: int) -> None:
    """Add this member's tile rows of the upper triangle of packed.T @ packed."""
    panels, capacity, _ = packed.shape
    lanes = PANEL_BYTES // packed.itemsize
    step = capacity * lanes
    group = max(1, LEVEL_2_BYTES // (capacity * PANEL_BYTES * TILE_PANELS)) * TILE_PANELS
    edge = _edge()
    for first in range(0, panels, group):
        last = min(panels, first + group)
        for row in range(member * TILE_ROWS, min(last * lanes, len(out)), members * TILE_ROWS):
            left = (row // lanes * step + row % lanes, 1, lanes)
            panel = max(first, row // lanes)
            while panel < last:
                width = _tile_width(last - panel)
                right = (panel * step, step, lanes)
                _add_tile(out, row, panel * lanes, width, packed, left, packed, right, depth, edge)
                panel += width


@kernel
def add_scatter(
    out: Array,
    block: Array,
    weights: Array,
    shift: Array,
    slab: int,
    totals: Array,
    means: Array,
    probes: Array,
    probed: Array,
    rows: Array,
    packed: Array,
    member: int,
    members: int,
) -> None:
    """Add the scatter of each `slab` rows about their own mean to the upper triangle of `out`.

    `totals` and `means` receive each slab's weight and mean. Every member packs every slab, which
    spares them a barrier, but multiplies only its own rows of `out` and probes its own slabs.
    """
    panels, capacity, _ = packed.shape
    lanes = PANEL_BYTES // packed.itemsize
    rows.fill(0.0)
    for index in range(len(totals)):
        values = block[index * slab : (index + 1) * slab]
        slab_weights = weights[index * slab : (index + 1) * slab]
        mean = means[index]
        totals[index] = _mean(values, slab_weights, shift, mean)
        for first in range(0, len(values), ROWS_AT_ONCE):
            for i in range(ROWS_AT_ONCE):
                if first + i < len(values):
                    root = np.sqrt(slab_weights[first + i])
                    _centre(values[first + i], shift, mean, root, rows[i])
                else:
                    rows[i].fill(0.0)
            for panel in range(panels):
                for i in range(ROWS_AT_ONCE):
                    to = (panel * capacity + first + i) * lanes
                    store_panel(packed, to, rows, i * rows.shape[1] + panel * lanes)
            if index % members == member:
                _add_probed(rows, probes, probed)
        _add_triangle(out, packed, len(values), member, members)


@inner
def _add_product(out: Array, left: Array, steps: tuple[int, int], right: Array, depth: int) -> None:
    """out += L @ right[:depth], where L[i, k] lies at i * steps[0] + k * steps[1] in `left`."""
    lanes = PANEL_BYTES // right.itemsize
    panels = -(-out.shape[1] // lanes)
    edge = _edge()
    panel = 0
    while panel < panels:
        width = _tile_width(panels - panel)
        right_at = (panel * lanes, lanes, right.shape[1])
        for row in range(0, len(out), TILE_ROWS):
            left_at = (row * steps[0], steps[0], steps[1])
            _add_tile(out, row, panel * lanes, width, left, left_at, right, right_at, depth, edge)
        panel += width


@inner
def _pack_strip(
    block: Array, roots: Array, shift: Array, mean: Array, first: int, last: int, strip: Array
) -> None:
    shift, mean = shift[first:last], mean[first:last]
    for i in range(len(block)):
        # The processor does not foresee the jump from one short run to the next.
        for j in range(first, last, PANEL_BYTES // block.itemsize):
            prefetch(block, (i + ROWS_AHEAD) * block.shape[1] + j)
        _centre(block[i][first:last], shift, mean, roots[i], strip[i])


@kernel
def add_scores(
    out: Array,
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    basis: Array,
    strip: Array,
    strip_width: int,
) -> None:
    """out += Z @ basis, where Z = roots * (block - shift - mean), one cached strip at a time."""
    for top in range(0, len(block), len(strip)):
        rows = slice(top, top + len(strip))
        for first in range(0, block.shape[1], strip_width):
            last = min(first + strip_width, block.shape[1])
            _pack_strip(block[rows], roots[rows], shift, mean, first, last, strip)
            _add_product(out[rows], strip, (strip.shape[1], 1), basis[first:last], last - first)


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
    strip_width: int,
    start: int,
    stop: int,
) -> None:
    """For features start:stop, out += Z.T @ scores and squares += the column sums of Z²."""
    for top in range(0, len(block), len(strip)):
        rows = slice(top, top + len(strip))
        depth = len(roots[rows])
        for first in range(start, stop, strip_width):
            last = min(first + strip_width, stop)
            _pack_strip(block[rows], roots[rows], shift, mean, first, last, strip)
            _add_product(out[first:last], strip, (1, strip.shape[1]), scores[rows], depth)
            sums = squares[first:last]
            for i in range(depth):
                row = strip[i]
                for j in range(last - first):
                    sums[j] += np.float64(row[j]) ** 2


@kernel
def column_means(block: Array, weights: Array, shift: Array, mean: Array) -> float:
    return _mean(block, weights, shift, mean)
