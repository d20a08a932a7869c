"""Matrix products in registers.

A *panel* is one register of neighbouring columns. A *tile* is the block of a product that stays
in registers while it is summed, in the inputs' precision, and is then added into float64.

The inputs are float64, float32, or words that hold the 16-bit integers of two terms.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import intp, types
from numba.core import cgutils

from ..processor import has_vnni
from ..workspace import CACHE_LINE, Array
from . import vectors
from .compiling import allocating, inner
from .vectors import DOUBLES, VECTOR_BYTES, Memory, prefetch

Position = tuple[int, int, int]

TILE_ROWS = DOUBLES  # with three panels, this fills three quarters of the registers
TILE_PANELS = 3
# Without VNNI a product needs a register before it is added, and AVX2 then has one too few.
INTEGER_PANELS = 2 if VECTOR_BYTES == 32 and not has_vnni() else TILE_PANELS
LEVEL_2_BYTES = 400_000


def _tile_adder(panels: int) -> Callable[..., None]:
    """Build `add(out, out_at, left, left_at, right, right_at, depth, steps, corner)`.

    It adds `left[i, k] * right[k, j]` over `depth` values of k at `out_at`, which is (start, row
    step). `left_at` is (start, row step, k step) and `right_at` is (start, panel step, k step).
    Integers are in units of `steps`, in which `corner` is the tile's (row, column).
    """
    array, pair, triple = vectors.AS_GIVEN, types.UniTuple(intp, 2), types.UniTuple(intp, 3)

    @vectors.emitted(types.void, array, pair, array, triple, array, triple, intp, array, pair)
    def add(
        builder: IRBuilder,
        out: Memory,
        out_at: list[Value],
        left: Memory,
        left_at: list[Value],
        right: Memory,
        right_at: list[Value],
        depth: Value,
        steps: Memory | None,
        corner: list[Value],
    ) -> None:
        offset, index, lanes = partial(vectors.emit_offset, builder), depth.type, right.lanes
        zeros = ir.Constant(ir.VectorType(right.element, lanes), None)
        places = [(i, p) for i in range(TILE_ROWS) for p in range(panels)]
        sums = {place: cgutils.alloca_once_value(builder, zeros) for place in places}
        # Told that the loop runs, LLVM keeps the widening of its sums out of it.
        builder.assume(builder.icmp_signed(">", depth, index(0)))
        with cgutils.for_range(builder, depth) as loop:
            first_row = offset(left_at[0], (left_at[2], loop.index))
            first_panel = offset(right_at[0], (right_at[2], loop.index))
            columns = [
                right.load(offset(first_panel, (right_at[1], p)), lanes) for p in range(panels)
            ]
            for (i, p), running in sums.items():
                factor = left.broadcast(offset(first_row, (left_at[1], i)), lanes)
                total = builder.load(running)
                total = vectors.emit_multiply_add(builder, factor, columns[p], total)
                builder.store(total, running)
        for (i, p), running in sums.items():
            total = vectors.emit_widen(builder, builder.load(running))
            if steps:
                total = builder.fmul(total, steps.load(offset(corner[1], (index(lanes), p)), lanes))
                row_step = steps.broadcast(offset(corner[0], (index(1), i)), lanes)
                total = builder.fmul(total, row_step)
            at = offset(out_at[0], (out_at[1], i), (index(lanes), p))
            out.store(at, builder.fadd(out.load(at, lanes), total))

    return add


_add_tile_1, _add_tile_2, _add_tile_3 = (_tile_adder(width + 1) for width in range(TILE_PANELS))


@inner
def _tile_width(panels_left: int, most: int) -> int:
    """Four panels are done as two and two, since a tile of one panel wastes loads."""
    return min(panels_left, 2 if panels_left == TILE_PANELS + 1 else most)


@inner
def _add_tile(
    out: Array,
    corner: tuple[int, int],
    panels: int,
    left: Array,
    left_at: Position,
    right: Array,
    right_at: Position,
    depth: int,
    steps: Array | None,
    edge: Array,
) -> None:
    """Add one tile at out[corner]; a tile that overhangs `out` goes through `edge`."""
    (row, column), width = corner, panels * VECTOR_BYTES // right.itemsize
    rows, columns = min(TILE_ROWS, out.shape[0] - row), min(width, out.shape[1] - column)
    inside = rows == TILE_ROWS and columns == width
    target = out if inside else edge
    at = (row * out.shape[1] + column if inside else 0, target.shape[1])
    if not inside:
        edge.fill(0.0)
    for i in range(TILE_ROWS):  # so that they are in cache by the time the sums are ready
        for j in range(0, width, CACHE_LINE // 8):
            prefetch(target, at[0] + i * at[1] + j)
    if panels == 1:
        _add_tile_1(target, at, left, left_at, right, right_at, depth, steps, corner)
    elif panels == 2:
        _add_tile_2(target, at, left, left_at, right, right_at, depth, steps, corner)
    else:
        _add_tile_3(target, at, left, left_at, right, right_at, depth, steps, corner)
    if not inside:
        for i in range(rows):
            for j in range(columns):
                out[row + i, column + j] += edge[i, j]


@allocating
def _edge() -> Array:
    return np.empty((TILE_ROWS, TILE_PANELS * VECTOR_BYTES // 4))


@allocating
def add_triangle(
    out: Array, packed: Array, depth: int, steps: Array | None, member: int, members: int
) -> None:
    """Add this member's tile rows of the upper triangle of Z.T @ Z.

    `packed` is (panels, terms, lanes), and integers come with their columns' `steps`.
    """
    panels, capacity, _ = packed.shape
    lanes = VECTOR_BYTES // packed.itemsize
    step = capacity * lanes
    most = TILE_PANELS if steps is None else INTEGER_PANELS
    group = LEVEL_2_BYTES // (capacity * VECTOR_BYTES * most) * most
    edge = _edge()
    for first in range(0, panels, group):
        last = min(panels, first + group)
        for row in range(member * TILE_ROWS, min(last * lanes, len(out)), members * TILE_ROWS):
            left = (row // lanes * step + row % lanes, 1, lanes)
            panel = max(first, row // lanes)
            while panel < last:
                width = _tile_width(last - panel, most)
                corner, right = (row, panel * lanes), (panel * step, step, lanes)
                _add_tile(out, corner, width, packed, left, packed, right, depth, steps, edge)
                panel += width


@allocating
def add_product(out: Array, left: Array, steps: tuple[int, int], right: Array, depth: int) -> None:
    """out += L @ right[:depth], where L[i, k] lies at i * steps[0] + k * steps[1] in `left`."""
    lanes = VECTOR_BYTES // right.itemsize
    panels = -(-out.shape[1] // lanes)
    edge = _edge()
    panel = 0
    while panel < panels:
        width = _tile_width(panels - panel, TILE_PANELS)
        right_at = (panel * lanes, lanes, right.shape[1])
        for row in range(0, len(out), TILE_ROWS):
            corner, left_at = (row, panel * lanes), (row * steps[0], steps[0], steps[1])
            _add_tile(out, corner, width, left, left_at, right, right_at, depth, None, edge)
        panel += width
