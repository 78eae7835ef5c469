"""A tile: a few vectors, each of which stays in a register of its own.

One wide vector would be simpler, but LLVM splits it well only if its width is a power of two.
"""

from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.cgutils import pack_array, unpack_tuple
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from maskgrad.kernels.cpu.jit.pointers import Builder, Intrinsic, Values
from maskgrad.kernels.cpu.jit.vectors import Vector, emit_load, emit_multiply_add, emit_store

Tile: TypeAlias = tuple[Vector, ...]
_INT64 = ir.IntType(64)


@intrinsic(prefer_literal=True)
def repeat(_: Context, vector: types.Type, vectors: types.Type) -> Intrinsic:
    """A tile of a constant number of `vectors`, all the same."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return pack_array(builder, [arguments[0]] * vectors.literal_value)

    return types.UniTuple(vector, vectors.literal_value)(vector, vectors), emit


@intrinsic
def load_tile(_: Context, pointer: types.Type, offset: types.Type, like: types.Type) -> Intrinsic:
    """The tile at `pointer[offset]`, of the same size as `like`."""
    lanes = like.dtype.lanes

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        start, offsets = (
            builder.gep(arguments[0], [arguments[1]]),
            range(0, len(like) * lanes, lanes),
        )
        return pack_array(builder, [emit_load(builder, start, _INT64(at), lanes) for at in offsets])

    return like(pointer, types.int64, like), emit


@intrinsic
def store_tile(_: Context, pointer: types.Type, offset: types.Type, tile: types.Type) -> Intrinsic:
    """Write a tile to `pointer[offset]`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        start = builder.gep(arguments[0], [arguments[1]])
        for index, vector in enumerate(unpack_tuple(builder, arguments[2])):
            emit_store(builder, start, _INT64(index * tile.dtype.lanes), vector)

    return types.void(pointer, types.int64, tile), emit


@intrinsic
def add_tiles(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
    """`left + right`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        pairs = zip(*(unpack_tuple(builder, tile) for tile in arguments), strict=True)
        return pack_array(builder, [builder.fadd(*pair) for pair in pairs])

    return left(left, left), emit


@intrinsic
def add_scaled(_: Context, addend: types.Type, scale: types.Type, tile: types.Type) -> Intrinsic:
    """`addend + scale * tile`, where `scale` is one vector."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        pairs = zip(*(unpack_tuple(builder, arguments[at]) for at in (2, 0)), strict=True)
        sums = [emit_multiply_add(builder, arguments[1], *pair) for pair in pairs]
        return pack_array(builder, sums)

    return tile(tile, scale, tile), emit


@intrinsic
def partial_dot(_: Context, left: types.Type, right: types.Type) -> Intrinsic:
    """A vector whose sum is the dot product of two tiles."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        first, *others = zip(*(unpack_tuple(builder, tile) for tile in arguments), strict=True)
        result = builder.fmul(*first)
        for left_part, right_part in others:
            result = emit_multiply_add(builder, left_part, right_part, result)
        return result

    return left.dtype(left, left), emit


@intrinsic
def add_scaled_and_dot(
    _: Context,
    addend: types.Type,
    scale: types.Type,
    pointer: types.Type,
    held: types.Type,
    partner: types.Type,
) -> Intrinsic:
    """`add_scaled` and `partial_dot` with the tile at `pointer`, which is loaded once for both.

    It is used up a vector at a time, and so takes one register. The other side of the dot product
    is the tile at `partner`, of which `held` has as many vectors as there are registers for.
    """
    lanes, result = scale.lanes, types.Tuple([addend, scale])

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        sums, own, dot = (
            unpack_tuple(builder, arguments[0]),
            unpack_tuple(builder, arguments[3]),
            None,
        )
        for index, offset in enumerate(_INT64(at * lanes) for at in range(len(sums))):
            vector = emit_load(builder, arguments[2], offset, lanes)
            other = (
                own[index] if index < len(own) else emit_load(builder, arguments[4], offset, lanes)
            )
            sums[index] = emit_multiply_add(builder, arguments[1], vector, sums[index])
            dot = (
                emit_multiply_add(builder, other, vector, dot)
                if index
                else builder.fmul(other, vector)
            )
        return context.make_tuple(builder, result, [pack_array(builder, sums), dot])

    return result(addend, scale, pointer, held, partner), emit
