"""A register of float64 as a numba type, for loops that numba does not vectorise well itself.

Positions count elements from the start of an array, whatever its shape, and nothing checks them.
"""

import operator
from collections.abc import Callable, Iterable
from functools import wraps

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import intp, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

from ..processor import has_vnni, vector_bytes

VECTOR_BYTES = vector_bytes() or 16
DOUBLES = VECTOR_BYTES // 8
AS_GIVEN = None  # in place of a parameter's type, for arrays


class Vector(types.Type):
    pass


_VECTOR = Vector("vector")
_LANE = ir.IntType(32)
_HALVES = ir.VectorType(ir.IntType(16), VECTOR_BYTES // 2)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.DoubleType(), DOUBLES))


def _call(builder: IRBuilder, name: str, result: ir.Type, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _lanes(numbers: Iterable[int]) -> Value:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(_LANE, len(numbers)), numbers)


def emit_offset(builder: IRBuilder, start: Value, *terms: tuple[Value, Value | int]) -> Value:
    """start + the sum of step × count."""
    for step, count in terms:
        count = step.type(count) if isinstance(count, int) else count
        start = builder.add(start, builder.mul(step, count))
    return start


def emit_splat(builder: IRBuilder, value: Value, lanes: int) -> Value:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    single = builder.insert_element(empty, value, _LANE(0))
    return builder.shuffle_vector(single, single, _lanes([0] * lanes))


def emit_multiply_add(builder: IRBuilder, left: Value, right: Value, running: Value) -> Value:
    """running + left × right. A lane of integers holds two of 16 bits, and adds both products."""
    kind = left.type
    if kind.element != _LANE:
        return _call(builder, f"llvm.fmuladd.{_suffix(kind)}", kind, left, right, running)
    if has_vnni():
        name = f"llvm.x86.avx512.vpdpwssd.{8 * VECTOR_BYTES}"
        return _call(builder, name, kind, running, left, right)
    name = "llvm.x86.avx512.pmaddw.d.512" if VECTOR_BYTES == 64 else "llvm.x86.avx2.pmadd.wd"
    halves = (builder.bitcast(each, _HALVES) for each in (left, right))
    return builder.add(running, _call(builder, name, kind, *halves))


def emit_widen(builder: IRBuilder, vector: Value) -> Value:
    widen = builder.sitofp if vector.type.element == _LANE else builder.fpext
    return widen(vector, ir.VectorType(ir.DoubleType(), vector.type.count))


class Memory:
    """Emits loads and stores for one array."""

    def __init__(
        self, context: BaseContext, builder: IRBuilder, kind: types.Array, array: Value
    ) -> None:
        self.builder = builder
        fields = context.make_array(kind)(context, builder, array)
        self.start, self.shape = fields.data, fields.shape
        self.element = context.get_data_type(kind.dtype)
        self.lanes = VECTOR_BYTES * 8 // kind.dtype.bitwidth

    def pointer(self, at: Value, lanes: int) -> Value:
        vector = ir.VectorType(self.element, lanes)
        return self.builder.bitcast(self.builder.gep(self.start, [at]), vector.as_pointer())

    def load(self, at: Value, lanes: int) -> Value:
        return self.builder.load(self.pointer(at, lanes), align=1)

    def store(self, at: Value, vector: Value) -> None:
        self.builder.store(vector, self.pointer(at, vector.type.count), align=1)

    def broadcast(self, at: Value, lanes: int) -> Value:
        value = self.builder.load(self.builder.gep(self.start, [at]))
        return emit_splat(self.builder, value, lanes)


def emitted(result: types.Type, *parameters: types.Type | None) -> Callable[[Callable], Callable]:
    """Make a function that kernels can call out of `emit(builder, *arguments)`.

    Arrays reach it as `Memory`, tuples as lists, and None as itself.
    """

    def decorate(emit: Callable[..., Value | None]) -> Callable:
        def lower(context: BaseContext, builder: IRBuilder, call: Signature, args: list) -> Value:
            def unpacked(kind: types.Type, value: Value) -> object:
                if isinstance(kind, types.Array):
                    return Memory(context, builder, kind, value)
                if isinstance(kind, types.BaseTuple):
                    return cgutils.unpack_tuple(builder, value)
                return None if kind == types.none else value

            return emit(builder, *map(unpacked, call.args, args, strict=True))

        @wraps(emit)  # numba reads the parameters' names
        def typed(_context: object, *given: types.Type) -> tuple[Signature, Callable]:
            pairs = zip(parameters, given, strict=True)
            return result(*(own if fixed is AS_GIVEN else fixed for fixed, own in pairs)), lower

        return intrinsic(typed)

    return decorate


@emitted(_VECTOR, AS_GIVEN, intp)
def load(builder: IRBuilder, array: Memory, at: Value) -> Value:
    """A vector from an array of floats."""
    return emit_widen(builder, array.load(at, DOUBLES))


@emitted(_VECTOR, AS_GIVEN, intp, intp)
def load_first(builder: IRBuilder, array: Memory, at: Value, count: Value) -> Value:
    """Like `load`, but it reads at most `count` values, and the other lanes are zero."""
    zeros = ir.Constant(ir.VectorType(array.element, DOUBLES), None)
    limit = emit_splat(builder, builder.trunc(count, _LANE), DOUBLES)
    mask = builder.icmp_signed("<", _lanes(range(DOUBLES)), limit)
    name, pointer = f"llvm.masked.load.{_suffix(zeros.type)}.p0", array.pointer(at, DOUBLES)
    return emit_widen(builder, _call(builder, name, zeros.type, pointer, _LANE(1), mask, zeros))


@emitted(types.void, AS_GIVEN, intp, _VECTOR)
def store(builder: IRBuilder, array: Memory, at: Value, vector: Value) -> None:
    """Round a vector into an array of floats."""
    array.store(at, builder.fptrunc(vector, ir.VectorType(array.element, DOUBLES)))


@emitted(types.void, AS_GIVEN, intp, _VECTOR, _VECTOR)
def store_pairs(builder: IRBuilder, array: Memory, at: Value, low: Value, high: Value) -> None:
    """Round two vectors to 16-bit integers, into the halves of an array's 32-bit words."""
    # Beside this number, the last bits of a float are the nearest integer's.
    offset = ir.Constant(low.type, [1.5 * 2**52] * DOUBLES)
    low, high = (builder.bitcast(builder.fadd(each, offset), _HALVES) for each in (low, high))
    last_bits = _lanes(4 * (lane + side * DOUBLES) for lane in range(DOUBLES) for side in (0, 1))
    words = ir.VectorType(_LANE, DOUBLES)
    array.store(at, builder.bitcast(builder.shuffle_vector(low, high, last_bits), words))


@emitted(_VECTOR, _VECTOR, _VECTOR)
def larger(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@emitted(_VECTOR, types.float64)
def splat(builder: IRBuilder, value: Value) -> Value:
    return emit_splat(builder, value, DOUBLES)


multiply_add = emitted(_VECTOR, _VECTOR, _VECTOR, _VECTOR)(emit_multiply_add)


@emitted(_VECTOR, _VECTOR)
def total(builder: IRBuilder, sums: Value) -> Value:
    """The sum of the lanes, in every lane."""
    for bit in range(DOUBLES.bit_length() - 1):
        partners = _lanes(lane ^ 1 << bit for lane in range(DOUBLES))
        sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners))
    return sums


def _define(symbol: Callable, instruction: str) -> None:
    @emitted(_VECTOR, _VECTOR, _VECTOR)
    def apply(builder: IRBuilder, left: Value, right: Value) -> Value:
        return getattr(builder, instruction)(left, right)

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@emitted(types.void, AS_GIVEN, intp)
def prefetch(builder: IRBuilder, array: Memory, at: Value) -> None:
    """Start loading the cache line of an element, which need not exist."""
    pointer = builder.bitcast(builder.gep(array.start, [at]), cgutils.voidptr_t)
    # For reading, to be kept in every level of cache, and data rather than code.
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _LANE(0), _LANE(3), _LANE(1))


@emitted(types.void, AS_GIVEN, intp, intp, AS_GIVEN, intp, intp)
def transpose_square(
    builder: IRBuilder, out: Memory, to: Value, to_step: Value, data: Memory, at: Value, step: Value
) -> None:
    """Transpose a square that is one register wide. Steps are between its rows."""
    lanes, half = out.lanes, out.lanes // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    masks = [_lanes(lane + skip for lane in zipped) for skip in (0, half)]
    rows = [data.load(emit_offset(builder, at, (step, i)), lanes) for i in range(lanes)]
    # Interleaving the two halves log₂(lanes) times is a transposition.
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
    for i, row in enumerate(rows):
        out.store(emit_offset(builder, to, (to_step, i)), row)
