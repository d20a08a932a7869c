"""A register of float64 as a numba type, for loops that numba does not vectorise well itself.

Positions count elements from the start of an array, whatever its shape, and nothing checks them.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .processor import vector_bytes

VECTOR_BYTES = vector_bytes() or 16
DOUBLES = VECTOR_BYTES // 8

Vector = Any


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("vector")
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), DOUBLES)
_LANE = ir.IntType(32)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _LLVM_VECTOR)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _lanes(numbers: Any) -> Any:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(_LANE, len(numbers)), numbers)


def emit_offset(builder: Any, start: Any, *terms: tuple[Any, Any]) -> Any:
    """start + the sum of step × count."""
    for step, count in terms:
        count = step.type(count) if isinstance(count, int) else count
        start = builder.add(start, builder.mul(step, count))
    return start


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    single = builder.insert_element(empty, value, _LANE(0))
    return builder.shuffle_vector(single, single, _lanes([0] * lanes))


def emit_multiply_add(builder: Any, left: Any, right: Any, running: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.{_suffix(left.type)}", left.type, left, right, running)


def emit_widen(builder: Any, vector: Any) -> Any:
    return builder.fpext(vector, ir.VectorType(ir.DoubleType(), vector.type.count))


class Memory:
    """Emits loads and stores for one array."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any) -> None:
        self.builder = builder
        fields = context.make_array(array_type)(context, builder, array)
        self.start, self.shape = fields.data, fields.shape
        self.element = context.get_data_type(array_type.dtype)
        self.lanes = VECTOR_BYTES * 8 // array_type.dtype.bitwidth

    def pointer(self, at: Any, lanes: int) -> Any:
        vector = ir.VectorType(self.element, lanes)
        return self.builder.bitcast(self.builder.gep(self.start, [at]), vector.as_pointer())

    def load(self, at: Any, lanes: int) -> Any:
        return self.builder.load(self.pointer(at, lanes), align=1)

    def store(self, at: Any, vector: Any) -> None:
        self.builder.store(vector, self.pointer(at, vector.type.count), align=1)

    def broadcast(self, at: Any, lanes: int) -> Any:
        value = self.builder.load(self.builder.gep(self.start, [at]))
        return emit_splat(self.builder, value, lanes)


@intrinsic
def load(_typing: Any, array: Any, at: Any) -> Any:
    """A vector from an array of floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_widen(builder, Memory(context, builder, array, args[0]).load(args[1], DOUBLES))

    return _VECTOR(array, types.intp), emit


@intrinsic
def load_first(_typing: Any, array: Any, at: Any, count: Any) -> Any:
    """Like `load`, but it reads at most `count` values, and the other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = Memory(context, builder, array, args[0])
        zeros = ir.Constant(ir.VectorType(memory.element, DOUBLES), None)
        limit = emit_splat(builder, builder.trunc(args[2], _LANE), DOUBLES)
        mask = builder.icmp_signed("<", _lanes(range(DOUBLES)), limit)
        name, pointer = (
            f"llvm.masked.load.{_suffix(zeros.type)}.p0",
            memory.pointer(args[1], DOUBLES),
        )
        return emit_widen(builder, _call(builder, name, zeros.type, pointer, _LANE(1), mask, zeros))

    return _VECTOR(array, types.intp, types.intp), emit


@intrinsic
def store(_typing: Any, array: Any, at: Any, vector: Any) -> Any:
    """Round a vector into an array of floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        memory = Memory(context, builder, array, args[0])
        memory.store(args[1], builder.fptrunc(args[2], ir.VectorType(memory.element, DOUBLES)))

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def splat(_typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], DOUBLES)

    return _VECTOR(types.float64), emit


@intrinsic
def multiply_add(_typing: Any, left: Any, right: Any, running: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_multiply_add(builder, *args)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def total(_typing: Any, vector: Any) -> Any:
    """The sum of the lanes, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for bit in range(DOUBLES.bit_length() - 1):
            partners = _lanes(lane ^ 1 << bit for lane in range(DOUBLES))
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners))
        return sums

    return _VECTOR(_VECTOR), emit


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args)

        return _VECTOR(_VECTOR, _VECTOR), emit

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@intrinsic
def prefetch(_typing: Any, array: Any, at: Any) -> Any:
    """Start loading the cache line of an element, which need not exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(Memory(context, builder, array, args[0]).start, [args[1]])
        # For reading, to be kept in every level of cache, and data rather than code.
        flags = _LANE(0), _LANE(3), _LANE(1)
        pointer = builder.bitcast(address, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *flags)

    return types.void(array, types.intp), emit


@intrinsic
def transpose_square(
    _typing: Any, target: Any, to: Any, target_step: Any, source: Any, at: Any, source_step: Any
) -> Any:
    """Transpose a square that is one register wide. Steps are between its rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out = Memory(context, builder, target, args[0])
        stored = Memory(context, builder, source, args[3])
        lanes, half = out.lanes, out.lanes // 2
        zipped = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
        masks = [_lanes(lane + skip for lane in zipped) for skip in (0, half)]
        starts = (emit_offset(builder, args[4], (args[5], i)) for i in range(lanes))
        rows = [stored.load(start, lanes) for start in starts]
        # Interleaving the two halves log₂(lanes) times is a transposition.
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for i, row in enumerate(rows):
            out.store(emit_offset(builder, args[1], (args[2], i)), row)

    index = types.intp
    return types.void(target, index, index, source, index, index), emit
