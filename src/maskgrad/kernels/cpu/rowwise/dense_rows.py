"""Dense products of a few rows that are already in cache.

Each keeps 4 x 3 sums in registers. With their operands, these fill AVX2's sixteen registers.
"""

from maskgrad.kernels.cpu.jit import (
    Pointer,
    Vector,
    advance,
    broadcast,
    helper,
    inlined,
    load,
    multiply_add,
    store,
    total,
)

DOT_ROWS = 4
_DOT_COLUMNS = 1024  # So that this much of the rows stays in the level 1 cache.

_Triple = tuple[Vector, Vector, Vector]


@helper
def dot_rows(
    weights: Pointer[float],
    stride: int,
    rows: int,
    x: Pointer[float],
    width: int,
    samples: int,
    y: Pointer[float],
    y_stride: int,
    lanes: int,
) -> None:
    """`y = x @ weights.T` for two samples or more. It reads `DOT_ROWS` rows, and uses `rows`."""
    for start in range(0, width, _DOT_COLUMNS):
        block, length, sample = advance(weights, start), min(_DOT_COLUMNS, width - start), 0
        while sample < samples:
            inputs, outputs = advance(x, sample * width + start), advance(y, sample * y_stride)
            # End with pairs: a single sample has too few sums to hide the latency.
            if samples - sample in (2, 4):
                sums = _dot_block(block, stride, inputs, width, length, 2, lanes)
                count = 2
            else:
                sums = _dot_block(block, stride, inputs, width, length, 3, lanes)
                count = 3
            _add_totals(outputs, y_stride, sums[0], count, start > 0)
            if rows > 1:
                _add_totals(advance(outputs, 1), y_stride, sums[1], count, start > 0)
            if rows > 2:
                _add_totals(advance(outputs, 2), y_stride, sums[2], count, start > 0)
            if rows > 3:
                _add_totals(advance(outputs, 3), y_stride, sums[3], count, start > 0)
            sample += count


@inlined
def _dot_block(
    weights: Pointer[float],
    stride: int,
    x: Pointer[float],
    x_stride: int,
    length: int,
    count: int,
    lanes: int,
) -> tuple[_Triple, _Triple, _Triple, _Triple]:
    zeros = broadcast(0.0, lanes)
    first = second = third = fourth = (zeros, zeros, zeros)
    for column in range(0, length, lanes):
        last = load(x, column + 2 * x_stride, lanes) if count == 3 else zeros
        inputs = load(x, column, lanes), load(x, column + x_stride, lanes), last
        first = _add(load(weights, column, lanes), inputs, first, count)
        second = _add(load(weights, column + stride, lanes), inputs, second, count)
        third = _add(load(weights, column + 2 * stride, lanes), inputs, third, count)
        fourth = _add(load(weights, column + 3 * stride, lanes), inputs, fourth, count)
    return first, second, third, fourth


@helper
def add_combinations(
    factors: Pointer[float],
    layout: tuple[int, int, int, int],
    source: Pointer[float],
    target: Pointer[float],
    width: int,
    stride: int,
    accumulates: bool,
    lanes: int,
) -> None:
    """`target = factors @ source`, or `+=`. `layout` is the shape and the strides of `factors`.

    It works on whole fours of rows and whole threes of vectors, for which there must be room.
    """
    rows, depth, row_step, step = layout
    zeros = broadcast(0.0, lanes)
    for column in range(0, width, 3 * lanes):
        for row in range(0, rows, 4):
            out = advance(target, row * stride + column)
            first = second = third = fourth = (zeros, zeros, zeros)
            if accumulates:
                first, second = _load(out, 0, lanes), _load(out, stride, lanes)
                third, fourth = _load(out, 2 * stride, lanes), _load(out, 3 * stride, lanes)
            for index in range(depth):
                inputs = _load(source, index * stride + column, lanes)
                by = advance(factors, row * row_step + index * step)
                first = _add(broadcast(by[0], lanes), inputs, first, 3)
                second = _add(broadcast(by[row_step], lanes), inputs, second, 3)
                third = _add(broadcast(by[2 * row_step], lanes), inputs, third, 3)
                fourth = _add(broadcast(by[3 * row_step], lanes), inputs, fourth, 3)
            _store(out, 0, first, lanes)
            _store(out, stride, second, lanes)
            _store(out, 2 * stride, third, lanes)
            _store(out, 3 * stride, fourth, lanes)


@inlined
def _add(factor: Vector, inputs: _Triple, sums: _Triple, count: int) -> _Triple:
    return (
        multiply_add(factor, inputs[0], sums[0]),
        multiply_add(factor, inputs[1], sums[1]),
        multiply_add(factor, inputs[2], sums[2]) if count == 3 else sums[2],
    )


@inlined
def _add_totals(
    y: Pointer[float], stride: int, sums: _Triple, count: int, accumulates: bool
) -> None:
    totals = total(sums[0]), total(sums[1]), total(sums[2])
    for sample in range(3):
        if sample < count:
            at = sample * stride
            y[at] = y[at] + totals[sample] if accumulates else totals[sample]


@inlined
def _load(floats: Pointer[float], at: int, lanes: int) -> _Triple:
    return (
        load(floats, at, lanes),
        load(floats, at + lanes, lanes),
        load(floats, at + 2 * lanes, lanes),
    )


@inlined
def _store(floats: Pointer[float], at: int, vectors: _Triple, lanes: int) -> None:
    store(floats, at, vectors[0])
    store(floats, at + lanes, vectors[1])
    store(floats, at + 2 * lanes, vectors[2])
