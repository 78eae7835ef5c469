"""Reads values in their own dtype, and moves eight at a time to and from their dense places.

A byte of a bitmap picks the shuffle from a table, since only AVX-512 has an instruction for it.
Every `kind` argument is a compile-time constant that names the dtype in memory.
"""

from collections.abc import Callable

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from torch import Tensor

from maskgrad.kernels.cpu.jit.host import target_features
from maskgrad.kernels.cpu.jit.pointers import Builder, Intrinsic, Values
from maskgrad.kernels.cpu.jit.vectors import Vector

FLOAT32, BFLOAT16, FLOAT16 = 0, 1, 2
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

_BYTE, _SHORT, _INT, _LONG = (ir.IntType(width) for width in (8, 16, 32, 64))
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), 8), ir.VectorType(_INT, 8)
_literal_intrinsic = intrinsic(prefer_literal=True)


def readable(values: Tensor) -> Tensor:
    """Convert the values to float32, unless the kernels can read their dtype."""
    return values if values.dtype in KINDS else values.float()


def _has(feature: str) -> bool:
    return f"+{feature}" in target_features().split(",")


def _spreading(byte: int) -> list[int]:
    """For each column, which of the next values it has, or -1."""
    return [(byte % (1 << bit)).bit_count() if byte >> bit & 1 else -1 for bit in range(8)]


def _packing(byte: int) -> list[int]:
    """For each of the next values, its column."""
    return sorted(range(8), key=lambda bit: not byte >> bit & 1)


def _spreading_halves(byte: int) -> list[int]:
    """`_spreading` for the bytes of 16-bit values."""
    return [-1 if at < 0 else 2 * at + part for at in _spreading(byte) for part in (0, 1)]


def _spreading_nibbles(byte: int) -> list[int]:
    """`_spreading` for the bytes of float32 values, in two halves of four columns each."""
    order = _spreading(byte & 15)[:4] + _spreading(byte >> 4)[:4]
    return [-1 if at < 0 else 4 * at + part for at in order for part in range(4)]


def _spreading_upper_halves(byte: int) -> list[int]:
    """`_spreading_halves` into the upper halves of 32-bit lanes, which makes a bf16 a float32."""
    halves = _spreading_halves(byte)
    return [index for at in range(0, 16, 2) for index in (-1, -1, *halves[at : at + 2])]


def _emit_table_row(
    builder: Builder, row: Callable[[int], list[int]], element: ir.IntType, byte: ir.Value
) -> ir.Value:
    name = f"maskgrad{row.__name__}"
    table = builder.module.globals.get(name)
    if table is None:
        kind = ir.VectorType(element, len(row(0)))
        rows = ir.ArrayType(kind, 256)([kind(row(each)) for each in range(256)])
        table = cgutils.global_constant(builder, name, rows)
        table.align = 64
    return builder.load(builder.gep(table, [_LONG(0), byte]))


def _emit_call(builder: Builder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _emit_address(
    builder: Builder, pointer: ir.Value, index: ir.Value, element: ir.Type, lanes: int
) -> ir.Value:
    address = builder.gep(builder.bitcast(pointer, element.as_pointer()), [index])
    return builder.bitcast(address, ir.VectorType(element, lanes).as_pointer())


def _emit_raw(
    builder: Builder, values: ir.Value, entry: ir.Value, kind: int, lanes: int
) -> ir.Value:
    element = ir.FloatType() if kind == FLOAT32 else _SHORT
    return builder.load(_emit_address(builder, values, entry, element, lanes), align=1)


def _emit_widen(builder: Builder, raw: ir.Value, kind: int) -> ir.Value:
    if kind == FLOAT32:
        return raw
    lanes = raw.type.count
    floats, ints = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(_INT, lanes)
    if kind == FLOAT16 and _has("f16c"):
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), lanes)), floats)
    upper = builder.shl(builder.zext(raw, ints), ints([16] * lanes))
    if kind == BFLOAT16:
        return builder.bitcast(upper, floats)
    # Without the instruction, LLVM would call a library that is not linked. The fields move into
    # place, and a product corrects the exponent's bias, unless it is that of inf and NaN.
    fields = builder.and_(builder.ashr(upper, ints([3] * lanes)), ints([0x8FFFE000] * lanes))
    finite = builder.fmul(builder.bitcast(fields, floats), floats([2.0**112] * lanes))
    special = builder.bitcast(builder.or_(fields, ints([0x7F800000] * lanes)), floats)
    exponent = ints([0x7C000000] * lanes)
    is_special = builder.icmp_unsigned("==", builder.and_(upper, exponent), exponent)
    return builder.select(is_special, special, finite)


def _emit_permute(builder: Builder, vector: ir.Value, order: ir.Value) -> ir.Value:
    """`vector[order % 8]`."""
    if _has("avx2"):
        return _emit_call(builder, "llvm.x86.avx2.permps", _FLOATS, vector, order)
    order, result = builder.and_(order, _INTS([7] * 8)), _FLOATS(None)
    for lane in map(_INT, range(8)):
        element = builder.extract_element(vector, builder.extract_element(order, lane))
        result = builder.insert_element(result, element, lane)
    return result


def _emit_spread(
    builder: Builder, values: ir.Value, entry: ir.Value, byte: ir.Value, kind: int
) -> ir.Value:
    if not _has("avx2"):
        order = _emit_table_row(builder, _spreading, _INT, byte)
        floats = _emit_widen(builder, _emit_raw(builder, values, entry, kind, 8), kind)
        is_absent = builder.icmp_signed("<", order, _INTS(None))
        return builder.select(is_absent, _FLOATS(None), _emit_permute(builder, floats, order))

    # A shuffle of bytes clears the absent columns too, but stays within each 16 bytes.
    def load_bytes(index: ir.Value) -> ir.Value:
        raw = _emit_raw(builder, values, index, kind, 4 if kind == FLOAT32 else 8)
        return builder.bitcast(raw, ir.VectorType(_BYTE, 16))

    low = high = load_bytes(entry)
    if kind == FLOAT16:
        order = _emit_table_row(builder, _spreading_halves, _BYTE, byte)
        spread = _emit_call(builder, "llvm.x86.ssse3.pshuf.b.128", low.type, low, order)
        return _emit_widen(builder, builder.bitcast(spread, ir.VectorType(_SHORT, 8)), kind)
    if kind == FLOAT32:
        high = load_bytes(builder.add(entry, builder.ctpop(builder.and_(byte, _LONG(15)))))
    both = builder.shuffle_vector(low, high, ir.VectorType(_INT, 32)(list(range(32))))
    row = _spreading_nibbles if kind == FLOAT32 else _spreading_upper_halves
    order = _emit_table_row(builder, row, _BYTE, byte)
    spread = _emit_call(builder, "llvm.x86.avx2.pshuf.b", both.type, both, order)
    return builder.bitcast(spread, _FLOATS)


@_literal_intrinsic
def value_at(_: Context, values: types.Type, entry: types.Type, kind: types.Literal) -> Intrinsic:
    """`values[entry]` as a float32."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        raw = _emit_raw(builder, arguments[0], arguments[1], kind.literal_value, 1)
        return builder.extract_element(_emit_widen(builder, raw, kind.literal_value), _INT(0))

    return types.float32(values, types.int64, kind), emit


@_literal_intrinsic
def index_at(_: Context, indices: types.Type, entry: types.Type, size: types.Literal) -> Intrinsic:
    """`indices[entry]`, for integers of `size` bytes that are not negative."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        pointer = builder.bitcast(arguments[0], ir.IntType(8 * size.literal_value).as_pointer())
        return builder.zext(builder.load(builder.gep(pointer, [arguments[1]])), _LONG)

    return types.int64(indices, types.int64, size), emit


@_literal_intrinsic
def spread(
    _: Context, values: types.Type, entry: types.Type, byte: types.Type, kind: types.Literal
) -> Intrinsic:
    """Eight dense columns: the values from `entry` on where `byte` has bits, and zeros elsewhere.

    It reads eight values, however few it needs.
    """

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return _emit_spread(builder, arguments[0], arguments[1], arguments[2], kind.literal_value)

    return Vector(8)(values, types.int64, types.int64, kind), emit


@intrinsic
def squeeze(_: Context, columns: types.Type, byte: types.Type) -> Intrinsic:
    """The reverse of `spread`: the lanes where `byte` has bits, followed by the others."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        order = _emit_table_row(builder, _packing, _INT, arguments[1])
        return _emit_permute(builder, arguments[0], order)

    return columns(columns, types.int64), emit


@_literal_intrinsic
def store_as(
    _: Context, pointer: types.Type, index: types.Type, floats: types.Type, kind: types.Literal
) -> Intrinsic:
    """Store a float or a vector as FLOAT32, or as BFLOAT16 by dropping the lower halves."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        lanes = floats.lanes if isinstance(floats, Vector) else 1
        ints = ir.VectorType(_INT, lanes)
        raw = builder.bitcast(arguments[2], ints)
        if kind.literal_value == BFLOAT16:
            raw = builder.trunc(builder.lshr(raw, ints([16] * lanes)), ir.VectorType(_SHORT, lanes))
        address = _emit_address(builder, arguments[0], arguments[1], raw.type.element, lanes)
        builder.store(raw, address, align=1)

    stored = floats if isinstance(floats, Vector) else types.float32
    return types.void(pointer, types.int64, stored, kind), emit


@intrinsic
def count_bits(_: Context, byte: types.Type) -> Intrinsic:
    """How many values a byte of a bitmap stands for."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit
