"""The innermost kernel: one walk over some rows' entries computes up to two of these at once.

    PRODUCT    sums[row]         = bias[row] + sum(value * gathered[column])
    SAMPLED    sampled[entry]    = dot(paired[row], gathered[column])
    SCATTERED  scattered[column] = sum(value * paired[row])

Each operand is a *tile*: a few consecutive vectors of a panel, which fit in registers. A column is
no more than an offset into the panel, so the same walk serves linear layers and convolutions.

The forward pass is the product. The backward pass is the product and the sampled product over the
transposed pattern, where one load of the output gradient serves both. With few samples, fetching
the values in transposed order would cost more than the arithmetic, so it scatters instead.
"""

from collections.abc import Callable
from typing import NamedTuple

from maskgrad.kernels.cpu.jit import (
    Bytes,
    Floats,
    Indices,
    Pointer,
    Tile,
    Vector,
    add,
    add_scaled,
    add_scaled_and_dot,
    add_tiles,
    advance,
    as_integers,
    broadcast,
    four_totals,
    host,
    inlined,
    is_given,
    keep_rolled,
    kernel_family,
    load,
    load_tile,
    partial_dot,
    prefetch,
    read_record,
    repeat,
    store,
    store_tile,
    total,
    totals,
)

PRODUCT, SAMPLED, SCATTERED = 1, 2, 4  # Bits of a kernel's mode.

DOT_BATCH = 128  # Dot products are summed across lanes once this many are waiting.
LOOK_AHEAD = 2  # Segments whose entries are fetched early.


class Visit(NamedTuple):
    """One tile's walk over some segments. A segment is a row's entries in one block of columns."""

    segments: Indices  # The row, first entry and end of each.
    length: int
    columns: Bytes
    offsets: Indices  # Of each column in the panel. Without them, the column times the pitch.
    pitch: int
    values: Floats
    bias: Floats
    gathered: Floats
    scattered: Floats
    paired: Floats
    sums: Floats
    has_sums: int  # Whether an earlier block has begun the sums.
    dots: Floats  # Room for dot products that have yet to be summed across lanes.
    sampled: Floats  # In the order of the visit, or of the values if it scatters.
    has_sampled: int  # Whether an earlier tile has begun them.


@kernel_family
def walk_kernel(
    vectors: int, lanes: int, mode: int, column_bits: int, has_offsets: int
) -> Callable[..., None]:
    """The kernel for tiles of `vectors` registers, each of `lanes` floats."""
    tile = vectors * lanes
    # Narrow tiles need a second sum, or each multiply-add would wait for the one before.
    is_narrow = mode == PRODUCT and vectors <= 4
    # Beside the sums, registers hold a value, a gathered vector and a dot product.
    held = min(vectors, host().registers - 3 - vectors) if mode & PRODUCT else vectors

    def walk(header: Pointer[int]) -> None:
        visit = read_record(header, Visit)
        columns, zero = as_integers(visit.columns, column_bits), broadcast(0.0, lanes)
        zeros, waiting, done = repeat(zero, vectors), 0, 0
        for index in range(visit.length):
            segment = advance(visit.segments, 3 * index)
            row, entry, end = segment[0], segment[1] + 0, segment[2]
            # The hardware prefetcher cannot predict the jump to the next segment.
            ahead = segment[3 * LOOK_AHEAD + 1]
            prefetch(columns, ahead)
            prefetch(visit.values, ahead)
            prefetch(visit.values, ahead + 16)
            paired, own = advance(visit.paired, row * tile), repeat(zero, held)
            if mode != PRODUCT:
                own = load_tile(paired, 0, own)
            if mode & SCATTERED:
                _scatter_row(visit, columns, entry, end, own, lanes, mode)
                continue
            result = other = zeros
            while is_narrow and entry + 2 <= end:
                keep_rolled()
                result = _add_entry(visit, columns[entry], entry, result, lanes, has_offsets)
                other = _add_entry(visit, columns[entry + 1], entry + 1, other, lanes, has_offsets)
                entry += 2
            while entry < end:
                keep_rolled()
                offset = _find_offset(visit, columns[entry], has_offsets)
                value = broadcast(visit.values[entry], lanes) if mode != SAMPLED else zero
                source, dot = advance(visit.gathered, offset), zero
                if mode == PRODUCT | SAMPLED:
                    result, dot = add_scaled_and_dot(result, value, source, own, paired)
                elif mode == PRODUCT:
                    result = add_scaled(result, value, load_tile(source, 0, zeros))
                else:
                    dot = partial_dot(own, load_tile(source, 0, own))
                if mode & SAMPLED:
                    store(visit.dots, waiting * lanes, dot)
                    waiting += 1
                entry += 1
            if mode & PRODUCT:
                result = add_tiles(result, other) if is_narrow else result
                if visit.has_sums:
                    result = add_tiles(result, load_tile(visit.sums, row * tile, zeros))
                elif is_given(visit.bias):
                    result = add_tiles(result, repeat(broadcast(visit.bias[row], lanes), vectors))
                store_tile(visit.sums, row * tile, result)
            if mode & SAMPLED and (waiting >= DOT_BATCH or index == visit.length - 1):
                _sum_dots(visit, done, waiting, lanes)
                done, waiting = done + waiting, 0

    return walk


@inlined
def _find_offset(visit: Visit, column: int, has_offsets: int) -> int:
    return visit.offsets[column] if has_offsets else column * visit.pitch


@inlined
def _add_entry(
    visit: Visit, column: int, entry: int, result: Tile, lanes: int, has_offsets: int
) -> Tile:
    gathered = load_tile(visit.gathered, _find_offset(visit, column, has_offsets), result)
    return add_scaled(result, broadcast(visit.values[entry], lanes), gathered)


@inlined
def _scatter_row(
    visit: Visit, columns: Pointer[int], entry: int, end: int, own: Tile, lanes: int, mode: int
) -> None:
    """Scatter one row. Stores limit its speed, so its dot products are summed in registers."""
    while entry + 4 <= end:
        keep_rolled()
        dots = (
            _scatter_entry(visit, columns, entry, own, lanes),
            _scatter_entry(visit, columns, entry + 1, own, lanes),
            _scatter_entry(visit, columns, entry + 2, own, lanes),
            _scatter_entry(visit, columns, entry + 3, own, lanes),
        )
        if mode & SAMPLED:
            sums = four_totals(dots)
            if visit.has_sampled:
                sums = add(sums, load(visit.sampled, entry, 4))
            store(visit.sampled, entry, sums)
        entry += 4
    while entry < end:
        keep_rolled()
        dot = total(_scatter_entry(visit, columns, entry, own, lanes))
        if mode & SAMPLED:
            visit.sampled[entry] = dot + visit.sampled[entry] if visit.has_sampled else dot
        entry += 1


@inlined
def _scatter_entry(
    visit: Visit, columns: Pointer[int], entry: int, own: Tile, lanes: int
) -> Vector:
    """Scatter one entry and return its dot product. LLVM removes that if it is unused."""
    offset = _find_offset(visit, columns[entry], 0)  # Only pointwise layers scatter.
    value = broadcast(visit.values[entry], lanes)
    dot = partial_dot(own, load_tile(visit.gathered, offset, own))
    so_far = load_tile(visit.scattered, offset, own)
    store_tile(visit.scattered, offset, add_scaled(so_far, value, own))
    return dot


@inlined
def _sum_dots(visit: Visit, done: int, count: int, lanes: int) -> None:
    sampled, whole = advance(visit.sampled, done), count - count % lanes
    for index in range(0, whole, lanes):
        keep_rolled()
        sums = totals(advance(visit.dots, index * lanes), lanes)
        store(sampled, index, add(sums, load(sampled, index, lanes)) if visit.has_sampled else sums)
    for index in range(whole, count):
        keep_rolled()
        dot = total(load(visit.dots, index * lanes, lanes))
        sampled[index] = dot + sampled[index] if visit.has_sampled else dot
