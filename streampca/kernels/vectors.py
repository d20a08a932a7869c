"""The vector primitives that numba does not find by itself.

A *panel* is 64 bytes of neighbouring columns: one AVX-512 register. A *tile* is the block of a
product that stays in registers while it is summed: 8 rows by up to 3 panels.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PANEL_BYTES = 64
TILE_ROWS = 8
TILE_PANELS = 3


def _offset(builder: Any, start: Any, *terms: tuple[Any, Any]) -> Any:
    """start + the sum of step × count."""
    for step, count in terms:
        count = step.type(count) if isinstance(count, int) else count
        start = builder.add(start, builder.mul(step, count))
    return start


def _multiply_add(builder: Any, running: Any, left: Any, right: Any) -> None:
    vector = left.type
    name = f"llvm.fmuladd.v{vector.count}{vector.element.intrinsic_name}"
    fused = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * 3), name
    )
    builder.store(builder.call(fused, [left, right, builder.load(running)]), running)


class _Memory:
    """Emits loads and stores at element offsets from the start of an array."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any) -> None:
        self.builder = builder
        self.start = context.make_array(array_type)(context, builder, array).data
        self.element = context.get_data_type(array_type.dtype)
        self.bits = array_type.dtype.bitwidth

    def _pointer(self, offset: Any, lanes: int) -> Any:
        vector = ir.VectorType(self.element, lanes)
        return self.builder.bitcast(self.builder.gep(self.start, [offset]), vector.as_pointer())

    def load(self, offset: Any, lanes: int) -> Any:
        return self.builder.load(self._pointer(offset, lanes), align=1)

    def store(self, offset: Any, vector: Any) -> None:
        self.builder.store(vector, self._pointer(offset, vector.type.count), align=1)

    def add(self, offset: Any, vector: Any) -> None:
        lanes = vector.type.count
        wide = self.builder.fpext(vector, ir.VectorType(self.element, lanes))
        self.store(offset, self.builder.fadd(self.load(offset, lanes), wide))

    def broadcast(self, offset: Any, lanes: int) -> Any:
        single = self.load(offset, 1)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)
        return self.builder.shuffle_vector(single, single, first_lane)


@intrinsic
def prefetch(_typing: Any, array: Any, at: Any) -> Any:
    """Start loading the cache line of an element, which need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(_Memory(context, builder, array, args[0]).start, [args[1]])
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, to be kept in every level of cache, and data rather than code.
        builder.call(hint, [builder.bitcast(address, cgutils.voidptr_t), flag(0), flag(3), flag(1)])

    return types.void(array, types.intp), emit


@intrinsic
def store_panel(_typing: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Round one panel's worth of float64 `source[at:]` into `target[to:]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        packed = _Memory(context, builder, target, args[0])
        lanes = PANEL_BYTES * 8 // packed.bits
        values = _Memory(context, builder, source, args[2]).load(args[3], lanes)
        packed.store(args[1], builder.fptrunc(values, ir.VectorType(packed.element, lanes)))

    return types.void(target, types.intp, source, types.intp), emit


@intrinsic
def transpose_square(
    _typing: Any, target: Any, to: Any, target_step: Any, source: Any, at: Any, source_step: Any
) -> Any:
    """Transpose a square that is one panel wide, in registers. Steps are between its rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out = _Memory(context, builder, target, args[0])
        stored = _Memory(context, builder, source, args[3])
        lanes = PANEL_BYTES * 8 // out.bits
        half = lanes // 2
        zipped = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
        masks = [
            ir.Constant(ir.VectorType(ir.IntType(32), lanes), [lane + skip for lane in zipped])
            for skip in (0, half)
        ]
        rows = [stored.load(_offset(builder, args[4], (args[5], i)), lanes) for i in range(lanes)]
        # Interleaving the two halves log₂(lanes) times is a transposition.
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for i, row in enumerate(rows):
            out.store(_offset(builder, args[1], (args[2], i)), row)

    index = types.intp
    return types.void(target, index, index, source, index, index), emit


def _tile_adder(panels: int) -> Any:
    """Build `add(out, out_at, left, left_at, right, right_at, depth)` for a tile width.

    It does out[i, j] += sum over k < depth of left[i, k] * right[k, j]. The sum is in the inputs'
    precision and `out` is float64. Positions are in elements: `out_at` is (start, row step),
    `left_at` is (start, row step, k step) and `right_at` is (start, panel step, k step).
    """

    @intrinsic
    def add(
        _typing: Any,
        out: Any,
        out_at: Any,
        left: Any,
        left_at: Any,
        right: Any,
        right_at: Any,
        depth: Any,
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            total, a, b = (_Memory(context, builder, signature.args[i], args[i]) for i in (0, 2, 4))
            total_at, a_at, b_at = (cgutils.unpack_tuple(builder, args[i]) for i in (1, 3, 5))
            lanes = PANEL_BYTES * 8 // b.bits
            vector = ir.VectorType(b.element, lanes)
            offset = partial(_offset, builder)
            sums = {
                (i, p): cgutils.alloca_once_value(builder, ir.Constant(vector, None))
                for i in range(TILE_ROWS)
                for p in range(panels)
            }
            with cgutils.for_range(builder, args[6]) as loop:
                k = loop.index
                columns = [
                    b.load(offset(b_at[0], (b_at[1], p), (b_at[2], k)), lanes)
                    for p in range(panels)
                ]
                for i in range(TILE_ROWS):
                    factor = a.broadcast(offset(a_at[0], (a_at[1], i), (a_at[2], k)), lanes)
                    for p, column in enumerate(columns):
                        _multiply_add(builder, sums[i, p], factor, column)
            for (i, p), tile_sum in sums.items():
                at = offset(total_at[0], (total_at[1], i), (total_at[1].type(lanes), p))
                total.add(at, builder.load(tile_sum))

        pair, triple = types.UniTuple(types.intp, 2), types.UniTuple(types.intp, 3)
        return types.void(out, pair, left, triple, right, triple, types.intp), emit

    return add


add_tile_1, add_tile_2, add_tile_3 = (_tile_adder(width + 1) for width in range(TILE_PANELS))
