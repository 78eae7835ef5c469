"""An explicit SIMD vector for Numba, whose auto-vectoriser cannot keep a tile in registers.

A `Vector` is LLVM's `<lanes x float>`, so the same source serves SSE, AVX2, AVX-512 and NEON. Every
`lanes` argument is a compile-time constant.
"""

from collections.abc import Callable, Iterable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from maskgrad.kernels.cpu.jit.pointers import Builder, Intrinsic, Values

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


def emit_load(builder: Builder, pointer: ir.Value, offset: ir.Value, lanes: int) -> ir.Value:
    """The instructions of `load`."""
    address = builder.gep(pointer, [offset])
    return builder.load(
        builder.bitcast(address, ir.VectorType(_FLOAT, lanes).as_pointer()), align=4
    )


def emit_store(builder: Builder, pointer: ir.Value, offset: ir.Value, vector: ir.Value) -> None:
    """The instructions of `store`."""
    address = builder.gep(pointer, [offset])
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)


def emit_shuffle(
    builder: Builder, first: ir.Value, second: ir.Value, lanes: Iterable[int]
) -> ir.Value:
    """A vector of these `lanes`, which count through `first` and then `second`."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def emit_multiply_add(
    builder: Builder, left: ir.Value, right: ir.Value, addend: ir.Value
) -> ir.Value:
    """The instruction of `multiply_add`."""
    signature = ir.FunctionType(left.type, [left.type] * 3)
    name = f"llvm.fmuladd.v{left.type.count}f32"
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, [left, right, addend])


def emit_split(builder: Builder, vector: ir.Value, lanes: int) -> list[ir.Value]:
    """Cut `vector` into vectors of `lanes`."""
    starts = range(0, vector.type.count, lanes)
    return [emit_shuffle(builder, vector, vector, range(at, at + lanes)) for at in starts]


def emit_fold(builder: Builder, vector: ir.Value, lanes: int) -> ir.Value:
    """Add the halves of `vector` to each other until `lanes` are left."""
    while vector.type.count > lanes:
        vector = builder.fadd(*emit_split(builder, vector, vector.type.count // 2))
    return vector


@_vector_intrinsic
def load(_: Context, pointer: types.Type, offset: types.Type, lanes: types.Type) -> Intrinsic:
    """`pointer[offset : offset + lanes]`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return emit_load(builder, arguments[0], arguments[1], lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, types.int64, lanes), emit


@_vector_intrinsic
def store(_: Context, pointer: types.Type, offset: types.Type, vector: types.Type) -> Intrinsic:
    """`pointer[offset : offset + lanes] = vector`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        emit_store(builder, *arguments)

    return types.void(pointer, types.int64, vector), emit


@_vector_intrinsic
def broadcast(_: Context, scalar: types.Type, lanes: types.Type) -> Intrinsic:
    """`scalar` in every lane."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        single = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), arguments[0], _INT32(0))
        return emit_shuffle(builder, single, single, [0] * lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


def _elementwise(instruction: str) -> Callable[[Vector, Vector], Vector]:
    """Make the intrinsic for one of LLVM's instructions on two vectors."""

    def arithmetic(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
        def emit(
            context: BaseContext, builder: Builder, _: Signature, arguments: Values
        ) -> ir.Value:
            return getattr(builder, instruction)(*arguments)

        return left(left, left), emit

    return _vector_intrinsic(arithmetic)


add, multiply, divide = map(_elementwise, ("fadd", "fmul", "fdiv"))


@_vector_intrinsic
def multiply_add(_: Context, left: types.Type, right: types.Type, addend: types.Type) -> Intrinsic:
    """`left * right + addend`, fused where the processor can."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return emit_multiply_add(builder, *arguments)

    return left(left, left, left), emit


@_vector_intrinsic
def total(_: Context, vector: types.Type) -> Intrinsic:
    """The sum of the lanes."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.extract_element(emit_fold(builder, arguments[0], 1), _INT32(0))

    return types.float32(vector), emit


@_vector_intrinsic
def where_less(
    _: Context, left: types.Type, right: types.Type, chosen: types.Type, other: types.Type
) -> Intrinsic:
    """`torch.where(left < right, chosen, other)`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return left(left, left, left, left), emit


@_vector_intrinsic
def power_of_two(_: Context, exponents: types.Type) -> Intrinsic:
    """`2 ** exponents`, for whole numbers from -126 to 128. The last gives inf."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        floats, lanes = arguments[0].type, exponents.lanes
        integers = ir.VectorType(_INT32, lanes)
        # The sum's lowest bits hold the biased exponent, which the shift moves into its field.
        biased = builder.bitcast(
            builder.fadd(arguments[0], floats([2.0**23 + 127] * lanes)), integers
        )
        return builder.bitcast(builder.shl(biased, integers([23] * lanes)), floats)

    return exponents(exponents), emit


@_vector_intrinsic
def mask_lanes(_: Context, vector: types.Type, mask: types.Type) -> Intrinsic:
    """`vector`, with zeros in the lanes for which the int32 at `mask` is 0 rather than -1."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        integers = ir.VectorType(_INT32, vector.lanes)
        bits = builder.load(builder.bitcast(arguments[1], integers.as_pointer()), align=4)
        kept = builder.and_(builder.bitcast(arguments[0], integers), bits)
        return builder.bitcast(kept, arguments[0].type)

    return vector(vector, mask), emit


@_vector_intrinsic
def load_scattered(
    _: Context, pointer: types.Type, indices: types.Type, lanes: types.Type
) -> Intrinsic:
    """`pointer[indices[:lanes]]`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        vector = ir.VectorType(_FLOAT, lanes.literal_value)(None)
        for lane in map(_INT32, range(lanes.literal_value)):
            index = builder.load(builder.gep(arguments[1], [lane]))
            element = builder.load(builder.gep(arguments[0], [index]))
            vector = builder.insert_element(vector, element, lane)
        return vector

    return Vector(lanes.literal_value)(pointer, indices, lanes), emit


@_vector_intrinsic
def load_alternate(
    _: Context, pointer: types.Type, offset: types.Type, lanes: types.Type
) -> Intrinsic:
    """`pointer[offset : offset + 2 * lanes : 2]`. It reads nothing after the last of these."""
    size = lanes.literal_value

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        start = builder.gep(arguments[0], [arguments[1]])
        low, high = (emit_load(builder, start, _INT32(at), size) for at in (0, size - 1))
        return emit_shuffle(builder, low, high, [*range(0, size, 2), *range(size + 1, 2 * size, 2)])

    return Vector(size)(pointer, types.int64, lanes), emit


@_vector_intrinsic
def where_nan(_: Context, test: types.Type, chosen: types.Type, other: types.Type) -> Intrinsic:
    """`torch.where(test.isnan(), chosen, other)`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        is_nan = builder.fcmp_unordered("uno", arguments[0], arguments[0])
        return builder.select(is_nan, *arguments[1:])

    return test(test, test, test), emit


@_vector_intrinsic
def broadcast_four(_: Context, pointer: types.Type, lanes: types.Type) -> Intrinsic:
    """Four vectors, each with one of `pointer[:4]` in every lane. It takes a single load."""
    size = lanes.literal_value

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        four = emit_load(builder, arguments[0], _INT32(0), 4)
        repeated = _emit_opaque(
            builder, emit_shuffle(builder, four, four, [*range(4)] * (size // 4))
        )
        picks = ([lane // 4 * 4 + index for lane in range(size)] for index in range(4))
        return cgutils.pack_array(
            builder, [emit_shuffle(builder, repeated, repeated, pick) for pick in picks]
        )

    return types.UniTuple(Vector(size), 4)(pointer, lanes), emit


def _emit_opaque(builder: Builder, vector: ir.Value) -> ir.Value:
    """Hide where a vector comes from, or LLVM would turn its shuffles back into separate loads."""
    name = f"llvm.arithmetic.fence.v{vector.type.count}f32"
    signature = ir.FunctionType(vector.type, [vector.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [vector])
