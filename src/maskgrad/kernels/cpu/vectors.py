"""An explicit SIMD vector for Numba, whose auto-vectoriser cannot keep a tile in registers.

A `Vector` is LLVM's `<lanes x float>`. It may be wider than a register: LLVM then splits it, so the
same source serves SSE, AVX2, AVX-512 and NEON. Every `lanes` argument is a compile-time constant.
"""

from collections.abc import Iterable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from maskgrad.kernels.cpu.pointers import Builder, Intrinsic, Values

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_vector_intrinsic = intrinsic(prefer_literal=True)


class Vector(types.Type):
    """Numba's type for `lanes` floats that are kept in registers."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _emit_load(
    builder: Builder, pointer: ir.Value, offset: ir.Value, lanes: int, kind: ir.Type = _FLOAT
) -> ir.Value:
    address = builder.gep(pointer, [offset])
    return builder.load(builder.bitcast(address, ir.VectorType(kind, lanes).as_pointer()), align=4)


def _emit_store(builder: Builder, pointer: ir.Value, offset: ir.Value, vector: ir.Value) -> None:
    address = builder.gep(pointer, [offset])
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)


def _emit_shuffle(
    builder: Builder, first: ir.Value, second: ir.Value, lanes: Iterable[int]
) -> ir.Value:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _emit_multiply_add(
    builder: Builder, left: ir.Value, right: ir.Value, addend: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(left.type, [left.type] * 3)
    name = f"llvm.fmuladd.v{left.type.count}f32"
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, [left, right, addend])


def _emit_split(builder: Builder, vector: ir.Value, lanes: int) -> list[ir.Value]:
    starts = range(0, vector.type.count, lanes)
    return [_emit_shuffle(builder, vector, vector, range(at, at + lanes)) for at in starts]


def _emit_fold(builder: Builder, vector: ir.Value, lanes: int) -> ir.Value:
    """Add the halves of `vector` to each other until `lanes` are left."""
    while vector.type.count > lanes:
        vector = builder.fadd(*_emit_split(builder, vector, vector.type.count // 2))
    return vector


@_vector_intrinsic
def load(_: Context, pointer: types.Type, offset: types.Type, lanes: types.Type) -> Intrinsic:
    """`pointer[offset : offset + lanes]`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return _emit_load(builder, arguments[0], arguments[1], lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, types.int64, lanes), emit


@_vector_intrinsic
def store(_: Context, pointer: types.Type, offset: types.Type, vector: types.Type) -> Intrinsic:
    """`pointer[offset : offset + lanes] = vector`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        _emit_store(builder, *arguments)

    return types.void(pointer, types.int64, vector), emit


@_vector_intrinsic
def broadcast(_: Context, scalar: types.Type, lanes: types.Type) -> Intrinsic:
    """`scalar` in every lane."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        single = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), arguments[0], _INT32(0))
        return _emit_shuffle(builder, single, single, [0] * lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


@_vector_intrinsic
def add(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
    """`left + right`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.fadd(*arguments)

    return left(left, left), emit


@_vector_intrinsic
def multiply(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
    """`left * right`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.fmul(*arguments)

    return left(left, left), emit


@_vector_intrinsic
def multiply_add(_: Context, left: types.Type, right: types.Type, addend: types.Type) -> Intrinsic:
    """`left * right + addend`, fused where the processor can."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return _emit_multiply_add(builder, *arguments)

    return left(left, left, left), emit


@_vector_intrinsic
def total(_: Context, vector: types.Type) -> Intrinsic:
    """The sum of the lanes."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.extract_element(_emit_fold(builder, arguments[0], 1), _INT32(0))

    return types.float32(vector), emit


@_vector_intrinsic
def shuffle(_: Context, vector: types.Type, indices: types.Type) -> Intrinsic:
    """`vector[indices[:lanes] % lanes]`, which LLVM makes one instruction where there is one."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        source, pointer = arguments
        order = _emit_load(builder, pointer, _INT32(0), vector.lanes, _INT32)
        order = builder.and_(order, order.type([vector.lanes - 1] * vector.lanes))
        result = source.type(None)
        for target in map(_INT32, range(vector.lanes)):
            element = builder.extract_element(source, builder.extract_element(order, target))
            result = builder.insert_element(result, element, target)
        return result

    return vector(vector, indices), emit


@_vector_intrinsic
def keep(_: Context, vector: types.Type, indices: types.Type) -> Intrinsic:
    """`vector`, with zeros in the lanes whose index is negative."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        order = _emit_load(builder, arguments[1], _INT32(0), vector.lanes, _INT32)
        is_absent = builder.icmp_signed("<", order, order.type(None))
        return builder.select(is_absent, arguments[0].type(None), arguments[0])

    return vector(vector, indices), emit
