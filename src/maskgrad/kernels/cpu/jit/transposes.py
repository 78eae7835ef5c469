"""Transposes in registers: between a tensor and a panel, and for many sums across lanes at once."""

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.cgutils import unpack_tuple
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from maskgrad.kernels.cpu.jit.pointers import Builder, Intrinsic, Values, emit_prefetch
from maskgrad.kernels.cpu.jit.vectors import (
    Vector,
    emit_fold,
    emit_load,
    emit_shuffle,
    emit_split,
    emit_store,
)

_INT64 = ir.IntType(64)


def _emit_zip(builder: Builder, first: ir.Value, second: ir.Value) -> list[ir.Value]:
    """Alternate the low halves of each four lanes, and the high ones: an instruction for each."""
    lanes = first.type.count
    low = [(lane & ~3) + (lane >> 1 & 1) + lanes * (lane & 1) for lane in range(lanes)]
    return [emit_shuffle(builder, first, second, [at + half for at in low]) for half in (0, 2)]


def _emit_deal(builder: Builder, first: ir.Value, second: ir.Value, run: int) -> list[ir.Value]:
    """Deal out runs of lanes: the even runs of both vectors in turn, and the odd runs likewise."""
    lanes = first.type.count
    even = [lane - run + lanes if lane & run else lane for lane in range(lanes)]
    return [emit_shuffle(builder, first, second, [at + odd for at in even]) for odd in (0, run)]


def _emit_transpose(builder: Builder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose each square of `len(rows)` lanes, which is 1, or a power of two from 4 up."""
    if len(rows) == 1:
        return rows
    if len(rows) == 4:
        even, odd = (_emit_zip(builder, rows[row], rows[row + 2]) for row in (0, 1))
        return [row for pair in zip(even, odd, strict=True) for row in _emit_zip(builder, *pair)]
    half = len(rows) // 2
    pairs = zip(*(_emit_transpose(builder, rows[at : at + half]) for at in (0, half)), strict=True)
    upper, lower = zip(
        *(_emit_deal(builder, one, other, half) for one, other in pairs), strict=True
    )
    return [*upper, *lower]


def _emit_join(builder: Builder, parts: list[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = _emit_join(builder, parts[:half]), _emit_join(builder, parts[half:])
    return emit_shuffle(builder, first, second, range(2 * first.type.count))


def _emit_totals(builder: Builder, rows: list[ir.Value]) -> ir.Value:
    """As `_emit_transpose` and adding up its rows, but each stage halves their number."""
    if len(rows) == 4:
        even, odd = (builder.fadd(*_emit_zip(builder, rows[at], rows[at + 2])) for at in (0, 1))
        return builder.fadd(*_emit_zip(builder, even, odd))
    half = len(rows) // 2
    first, second = _emit_totals(builder, rows[:half]), _emit_totals(builder, rows[half:])
    return builder.fadd(*_emit_deal(builder, first, second, half))


@intrinsic(prefer_literal=True)
def totals(_: Context, pointer: types.Type, lanes: types.Type) -> Intrinsic:
    """A vector of the sums of `lanes` consecutive vectors."""
    size = lanes.literal_value

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        rows = [emit_load(builder, arguments[0], _INT64(row * size), size) for row in range(size)]
        return _emit_totals(builder, rows)

    return Vector(size)(pointer, lanes), emit


@intrinsic
def four_totals(_: Context, vectors: types.Type) -> Intrinsic:
    """A vector of the sums of a tuple of four vectors."""

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> ir.Value:
        return emit_fold(builder, _emit_totals(builder, unpack_tuple(builder, arguments[0])), 4)

    return Vector(4)(vectors), emit


@intrinsic(prefer_literal=True)
def transpose_run(
    _: Context,
    tensor: types.Type,
    pixels: types.Type,
    ahead: types.Type,
    spare: types.Type,
    panel: types.Type,
    places: types.Type,
    width: types.Type,
    lanes: types.Type,
    is_packing: types.Type,
) -> Intrinsic:
    """Copy `tensor[pixels[lane] + index]` to `panel[places[index] + lane]`, or back.

    The index runs up to `width`, and the last three arguments are constants. A lane whose pixel is
    negative reads or writes `spare` instead, which needs neither branches nor masked moves. What
    lies `ahead` of each lane's line is fetched early.
    """
    run, size = width.literal_value, lanes.literal_value

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        tensor, pixels, ahead, spare, panel, places = arguments[:6]

        def line(lane: int) -> tuple[ir.Value, ir.Value]:
            pixel = builder.load(builder.gep(pixels, [_INT64(lane)]))
            is_missing = builder.icmp_signed("<", pixel, _INT64(0))
            start = builder.select(is_missing, spare, builder.gep(tensor, [pixel]))
            emit_prefetch(builder, start, ahead)
            return start, _INT64(0)

        def place(index: int) -> tuple[ir.Value, ir.Value]:
            return panel, builder.load(builder.gep(places, [_INT64(index)]))

        if is_packing.literal_value:
            lines = [emit_load(builder, *line(lane), run) for lane in range(size)]
            rows = [_emit_join(builder, lines[row::run]) for row in range(run)]
            for index, vector in enumerate(_emit_transpose(builder, rows)):
                emit_store(builder, *place(index), vector)
        else:
            vectors = [emit_load(builder, *place(index), size) for index in range(run)]
            for row, vector in enumerate(_emit_transpose(builder, vectors)):
                for index, part in enumerate(emit_split(builder, vector, run)):
                    emit_store(builder, *line(row + index * run), part)

    return types.void(
        tensor, pixels, types.int64, spare, panel, places, width, lanes, is_packing
    ), emit


@intrinsic(prefer_literal=True)
def transpose_square(
    _: Context,
    source: types.Type,
    source_stride: types.Type,
    target: types.Type,
    target_stride: types.Type,
    lanes: types.Type,
) -> Intrinsic:
    """Write the transpose of the `lanes` x `lanes` square at `source` to `target`."""
    size = lanes.literal_value

    def emit(context: BaseContext, builder: Builder, _: Signature, arguments: Values) -> None:
        source, source_stride, target, target_stride = arguments[:4]
        starts = [
            builder.gep(source, [builder.mul(source_stride, _INT64(at))]) for at in range(size)
        ]
        # Four columns at a time: joining quarters as they are loaded saves shuffles.
        for column in range(0, size, 4):
            quarters = [emit_load(builder, start, _INT64(column), 4) for start in starts]
            rows = [_emit_join(builder, quarters[row::4]) for row in range(4)]
            for index, vector in enumerate(_emit_transpose(builder, rows), column):
                emit_store(builder, target, builder.mul(target_stride, _INT64(index)), vector)

    return types.void(source, types.int64, target, types.int64, lanes), emit
