"""Matrix products in registers.

A *panel* is one register of neighbouring columns. A *tile* is the block of a product that stays
in registers while it is summed, in the inputs' precision, and is then added into float64.

A *paired* tile uses Winograd's identity a₁b₁ + a₂b₂ = (a₁ + b₂)(a₂ + b₁) - a₁a₂ - b₁b₂ on two
terms in every three, which moves a third of the multiplications to idle adders. The last two
terms belong to one column each, so they are summed once and not in every tile.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import intp, types
from numba.core import cgutils

from . import vectors
from .compiling import allocating, inner
from .vectors import DOUBLES, VECTOR_BYTES, Memory, load, multiply_add, prefetch, splat, store
from .workspace import CACHE_LINE, Array

Position = tuple[int, int, int]
Operand = tuple[Memory, list[Value]]

TILE_ROWS = DOUBLES  # with three panels, this fills three quarters of the registers
TILE_PANELS = 3
LEVEL_2_BYTES = 400_000


class _Tile:
    """Emits the sums of one tile, of `left[i, k] * right[k, j]` over k.

    `left_at` is (start, row step, k step) and `right_at` is (start, panel step, k step).
    """

    def __init__(self, builder: IRBuilder, panels: int, left: Operand, right: Operand) -> None:
        self.builder, self.panels = builder, range(panels)
        self.offset = partial(vectors.emit_offset, builder)
        (self.left, self.left_at), (self.right, self.right_at) = left, right
        self.lanes = self.right.lanes
        zeros = ir.Constant(ir.VectorType(self.right.element, self.lanes), None)
        self.sums = [
            [cgutils.alloca_once_value(builder, zeros) for _ in self.panels]
            for _ in range(TILE_ROWS)
        ]

    def _factor(self, i: int, k: Value) -> Value:
        start, row_step, step = self.left_at
        return self.left.broadcast(self.offset(start, (row_step, i), (step, k)), self.lanes)

    def _columns(self, k: Value) -> list[Value]:
        start, panel_step, step = self.right_at
        offsets = (self.offset(start, (panel_step, p), (step, k)) for p in self.panels)
        return [self.right.load(at, self.lanes) for at in offsets]

    def _add(self, running: Value, left: Value, right: Value) -> None:
        sums = vectors.emit_multiply_add(self.builder, left, right, self.builder.load(running))
        self.builder.store(sums, running)

    def add_term(self, k: Value) -> None:
        columns = self._columns(k)
        for i, row in enumerate(self.sums):
            factor = self._factor(i, k)
            for running, column in zip(row, columns, strict=True):
                self._add(running, factor, column)

    def add_pair(self, first: Value, second: Value) -> None:
        columns = list(zip(self._columns(first), self._columns(second), strict=True))
        for i, row in enumerate(self.sums):
            a1, a2 = self._factor(i, first), self._factor(i, second)
            for running, (b1, b2) in zip(row, columns, strict=True):
                self._add(running, self.builder.fadd(a1, b2), self.builder.fadd(a2, b1))


def _tile_adder(panels: int) -> Callable[..., None]:
    """Build `add(out, out_at, left, left_at, right, right_at, depth, balance, corner)`.

    It adds `depth` terms at `out_at`, which is (start, row step). With a `balance` from
    `_balance` the terms are paired, and `corner` is the tile's (row, column) in the product.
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
        balance: Memory | None,
        corner: list[Value],
    ) -> None:
        tile, index = _Tile(builder, panels, (left, left_at), (right, right_at)), depth.type
        offset, lanes, step = tile.offset, tile.lanes, 3 if balance else 1
        rounds = builder.udiv(depth, index(step))
        # Told that the loop runs, LLVM keeps the widening of its sums out of it.
        builder.assume(builder.icmp_signed(">", rounds, index(0)))
        with cgutils.for_range(builder, rounds) as loop:
            terms = [offset(index(k), (loop.index, step)) for k in range(step)]
            if balance:
                tile.add_pair(*terms[:2])
            tile.add_term(terms[-1])
        (start, row_step), (top, first) = out_at, corner
        for i, row in enumerate(tile.sums):
            for p, running in enumerate(row):
                sums = vectors.emit_widen(builder, builder.load(running))
                if balance:
                    places = offset(top, (index(1), i)), offset(first, (index(lanes), p))
                    sums = _emit_unbalanced(builder, sums, balance, *places)
                at = offset(start, (row_step, i), (index(lanes), p))
                out.store(at, builder.fadd(out.load(at, lanes), sums))

    return add


def _emit_unbalanced(builder: IRBuilder, sums: Value, table: Memory, i: Value, j: Value) -> Value:
    """(sums - surplus[i] - surplus[j:]) * length[i] * length[j:]."""
    lanes, size = sums.type.count, cgutils.unpack_tuple(builder, table.shape)[1]
    lengths = builder.fmul(table.broadcast(i, lanes), table.load(j, lanes))
    i, j = builder.add(size, i), builder.add(size, j)
    surplus = builder.fadd(table.broadcast(i, lanes), table.load(j, lanes))
    return builder.fmul(builder.fsub(sums, surplus), lengths)


_add_tile_1, _add_tile_2, _add_tile_3 = (_tile_adder(width + 1) for width in range(TILE_PANELS))


@inner
def _tile_width(panels_left: int, paired: bool) -> int:
    """Pairing needs more registers. Otherwise, four panels are done as two and two, since a tile
    of one panel wastes loads."""
    return min(panels_left, 2 if paired or panels_left == TILE_PANELS + 1 else TILE_PANELS)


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
    balance: Array | None,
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
        _add_tile_1(target, at, left, left_at, right, right_at, depth, balance, corner)
    elif panels == 2:
        _add_tile_2(target, at, left, left_at, right, right_at, depth, balance, corner)
    else:
        _add_tile_3(target, at, left, left_at, right, right_at, depth, None, corner)
    if not inside:
        for i in range(rows):
            for j in range(columns):
                out[row + i, column + j] += edge[i, j]


@allocating
def _edge() -> Array:
    return np.empty((TILE_ROWS, TILE_PANELS * VECTOR_BYTES // 4))


@inner
def _balance(packed: Array, depth: int, balance: Array) -> None:
    """Scale each column to unit length, since pairing adds values of different columns.

    The two rows of `balance` receive the lengths, and each column's sum of a₁a₂.
    """
    panels, capacity, _ = packed.shape
    lanes, width = VECTOR_BYTES // packed.itemsize, balance.shape[1]
    for j in range(0, panels * lanes, DOUBLES):
        start = j // lanes * capacity * lanes + j % lanes
        triples = range(start, start + depth * lanes, 3 * lanes)
        first = second = third = splat(0.0)
        for at in triples:
            a, b, c = load(packed, at), load(packed, at + lanes), load(packed, at + 2 * lanes)
            first, second = multiply_add(a, a, first), multiply_add(b, b, second)
            third = multiply_add(c, c, third)
        store(balance, j, first + second + third)
        for column in range(j, j + DOUBLES):
            length = balance[0, column] = np.sqrt(balance[0, column])
            balance[1, column] = 1 / length if length else 0.0
        scale, surplus = load(balance, width + j), splat(0.0)
        for at in triples:
            for k in range(at, at + 3 * lanes, lanes):
                store(packed, k, load(packed, k) * scale)
            surplus = multiply_add(load(packed, at), load(packed, at + lanes), surplus)
        store(balance, width + j, surplus)


@allocating
def add_triangle(
    out: Array, packed: Array, depth: int, balance: Array | None, member: int, members: int
) -> None:
    """Add this member's tile rows of the upper triangle of Z.T @ Z.

    `packed` is (panels, rows, lanes). With room for a `balance` the tiles are paired, `depth`
    must be a multiple of 3, and `packed` is overwritten.
    """
    if balance is not None:
        _balance(packed, depth, balance)
    panels, capacity, _ = packed.shape
    lanes = VECTOR_BYTES // packed.itemsize
    step = capacity * lanes
    group = LEVEL_2_BYTES // (capacity * VECTOR_BYTES * 6) * 6  # whole tiles of either width
    edge = _edge()
    for first in range(0, panels, group):
        last = min(panels, first + group)
        for row in range(member * TILE_ROWS, min(last * lanes, len(out)), members * TILE_ROWS):
            left = (row // lanes * step + row % lanes, 1, lanes)
            panel = max(first, row // lanes)
            while panel < last:
                width = _tile_width(last - panel, balance is not None)
                corner, right = (row, panel * lanes), (panel * step, step, lanes)
                _add_tile(out, corner, width, packed, left, packed, right, depth, balance, edge)
                panel += width


@allocating
def add_product(out: Array, left: Array, steps: tuple[int, int], right: Array, depth: int) -> None:
    """out += L @ right[:depth], where L[i, k] lies at i * steps[0] + k * steps[1] in `left`."""
    lanes = VECTOR_BYTES // right.itemsize
    panels = -(-out.shape[1] // lanes)
    edge = _edge()
    panel = 0
    while panel < panels:
        width = _tile_width(panels - panel, False)
        right_at = (panel * lanes, lanes, right.shape[1])
        for row in range(0, len(out), TILE_ROWS):
            corner, left_at = (row, panel * lanes), (row * steps[0], steps[0], steps[1])
            _add_tile(out, corner, width, left, left_at, right, right_at, depth, None, edge)
        panel += width
