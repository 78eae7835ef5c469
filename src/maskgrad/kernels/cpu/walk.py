"""The tiled kernel: one walk over a pattern's rows computes up to two of these at once.

    PRODUCT    product[sample, row]    = bias[row] + sum(value * gathered[sample, column])
    SAMPLED    sampled[entry]          = sum(paired[sample, row] * gathered[sample, column])
    SCATTERED  product[sample, column] = sum(value * paired[sample, row])

The forward pass is the product. The backward pass is the product and the sampled product over the
transposed pattern, where one load of the output gradient serves both. With few samples, fetching
the values in transposed order would cost more than the arithmetic, so it scatters instead.
"""

from typing import Any, NamedTuple

from maskgrad.kernels.cpu.compiler import helper, inlined, kernel_family
from maskgrad.kernels.cpu.launcher import Floats, Indices
from maskgrad.kernels.cpu.pointers import advance, claim_task, is_given, prefetch, read_job
from maskgrad.kernels.cpu.tiles import pack, unpack
from maskgrad.kernels.cpu.vectors import (
    add,
    broadcast,
    four_totals,
    lane,
    load,
    multiply_add,
    partial_dot,
    store,
    total,
)

# Bits of a kernel's mode. A transposed walk finds each entry's value through `order`.
PRODUCT, SAMPLED, TRANSPOSED, SCATTERED, UNROLLED = 1, 2, 4, 8, 16

LINE_FLOATS = 16


class Tiling(NamedTuple):
    """How a walk is cut up. A task is one group of sample tiles and one range of rows."""

    samples: int
    rows: int
    columns: int
    entries: int
    groups: int
    ranges: int
    range_starts: Indices
    blocks: int  # Columns are packed a block at a time, so that they stay in cache.
    block_columns: int
    segment_starts: Indices  # First entry of each (row, block).
    entry_columns: Indices
    order: Indices
    chunk_rows: int  # Rows are packed and unpacked this many at a time.
    held_rows: int  # Rows whose tiles a task keeps: a chunk, or its range if there are more blocks.
    task_floats: int  # Scratch for each task.


class Operands(NamedTuple):
    gathered: Floats
    paired: Floats
    values: Floats
    bias: Floats
    # No two tasks add to one element: each range scatters into a matrix of its own, and each
    # group has its own row of sampled products.
    product: Floats
    sampled: Floats
    scratch: Floats


@kernel_family
def walk_kernel(tile: int, lanes: int, mode: int) -> Any:
    """The kernel for tiles of `tile` samples, in registers of `lanes` floats."""

    def walk(header: Any) -> None:
        plan, data = read_job(header, Tiling, Operands)
        task = claim_task(header)
        while task < plan.groups * plan.ranges:
            group, tiles = task // plan.ranges, (plan.samples + tile - 1) // tile
            first, end = tiles * group // plan.groups, tiles * (group + 1) // plan.groups
            for index in range(first, end):
                _walk_tile(plan, data, task, index * tile, index == first, tile, lanes, mode)
            task = claim_task(header)

    return walk


class _Buffers(NamedTuple):
    """Where one task works, for one block of columns and one chunk of rows."""

    gathered: Any
    scattered: Any
    paired: Any
    sums: Any
    sampled: Any
    is_first: bool  # Whether this is the task's first tile, so that `sampled` holds nothing yet.


@inlined
def _walk_tile(
    plan: Tiling,
    data: Operands,
    task: int,
    sample: int,
    is_first: bool,
    tile: int,
    lanes: int,
    mode: int,
) -> None:
    group, part = task // plan.ranges, task % plan.ranges
    samples = min(plan.samples - sample, tile)
    first_row, end_row = plan.range_starts[part], plan.range_starts[part + 1]
    gathered = advance(data.scratch, task * plan.task_floats)
    scattered = advance(gathered, plan.block_columns * tile if mode & SCATTERED else 0)
    for block in range(plan.blocks):
        column = block * plan.block_columns
        width = min(plan.columns - column, plan.block_columns)
        corner = sample * plan.columns + column
        if mode & (PRODUCT | SAMPLED):
            pack(
                advance(data.gathered, corner), plan.columns, samples, width, gathered, tile, lanes
            )
        if mode & SCATTERED:
            for index in range(width * tile):
                scattered[index] = 0.0
        for row in range(first_row, end_row, plan.chunk_rows):
            rows = min(end_row - row, plan.chunk_rows)
            held = plan.block_columns + (row - first_row if plan.blocks > 1 else 0)
            sums = advance(scattered, held * tile)
            paired = advance(sums, plan.held_rows * tile if mode & PRODUCT else 0)
            start = sample * plan.rows + row
            if mode & (SAMPLED | SCATTERED) and block == 0:
                pack(advance(data.paired, start), plan.rows, samples, rows, paired, tile, lanes)
            buffers = _Buffers(
                advance(gathered, -column * tile),
                advance(scattered, -column * tile),
                paired,
                sums,
                advance(data.sampled, group * plan.entries),
                is_first,
            )
            _walk_rows(plan, data, buffers, row, rows, block, tile, lanes, mode)
            if mode & PRODUCT and block == plan.blocks - 1:
                unpack(advance(data.product, start), plan.rows, samples, rows, sums, tile, lanes)
        if mode & SCATTERED:
            target = advance(data.product, part * plan.samples * plan.columns + corner)
            unpack(target, plan.columns, samples, width, scattered, tile, lanes)


@helper
def _walk_rows(
    plan: Tiling,
    data: Operands,
    buffers: _Buffers,
    first_row: int,
    rows: int,
    block: int,
    tile: int,
    lanes: int,
    mode: int,
) -> None:
    """Visit the entries that some rows have in one block. `mode` folds away at compile time."""
    zeros = broadcast(0.0, tile)
    # Narrow tiles need a second sum, or each multiply-add would wait for the one before.
    is_narrow = tile <= 2 * lanes
    # Beside the columns, one more array is read or written in the order of the entries.
    stream = data.values if mode & (PRODUCT | SCATTERED) else buffers.sampled
    for row in range(rows):
        segment = (first_row + row) * plan.blocks + block
        entry, end = plan.segment_starts[segment] + 0, plan.segment_starts[segment + 1]
        # The processor cannot foresee the jump from one row's segment to the next.
        ahead = plan.segment_starts[min(segment + 2 * plan.blocks, plan.rows * plan.blocks)] - entry
        own = load(buffers.paired, row * tile, tile) if mode & (SAMPLED | SCATTERED) else zeros
        result = other = zeros
        if mode & PRODUCT and block > 0:
            result = load(buffers.sums, row * tile, tile)
        elif is_given(data.bias):
            result = broadcast(data.bias[first_row + row], tile)
        while mode & UNROLLED and entry + 4 <= end:
            _prefetch_entry(plan, stream, entry + ahead, mode)
            result, dot0 = _visit(plan, data, buffers, entry, own, result, tile, lanes, mode)
            result, dot1 = _visit(plan, data, buffers, entry + 1, own, result, tile, lanes, mode)
            if is_narrow:
                result, other = other, result
            result, dot2 = _visit(plan, data, buffers, entry + 2, own, result, tile, lanes, mode)
            result, dot3 = _visit(plan, data, buffers, entry + 3, own, result, tile, lanes, mode)
            if is_narrow:
                result, other = other, result
            dots = four_totals(dot0, dot1, dot2, dot3)
            if mode & TRANSPOSED:
                for index in range(4):
                    _add_sample(plan, buffers, entry + index, lane(dots, index), mode)
            elif mode & SAMPLED and (mode & SCATTERED or buffers.is_first):
                store(buffers.sampled, entry, dots)
            elif mode & SAMPLED:
                store(buffers.sampled, entry, add(load(buffers.sampled, entry, 4), dots))
            entry += 4
        while entry < end:
            _prefetch_entry(plan, stream, entry + ahead, mode)
            result, dot = _visit(plan, data, buffers, entry, own, result, tile, lanes, mode)
            _add_sample(plan, buffers, entry, total(dot), mode)
            entry += 1
        if mode & PRODUCT:
            store(buffers.sums, row * tile, add(result, other) if is_narrow else result)


@inlined
def _visit(
    plan: Tiling,
    data: Operands,
    buffers: _Buffers,
    entry: int,
    own: Any,
    result: Any,
    tile: int,
    lanes: int,
    mode: int,
) -> Any:
    """The row's sum with this entry added, and the entry's dot product, not yet summed."""
    place = plan.order[entry] if mode & TRANSPOSED else entry
    offset = plan.entry_columns[entry] * tile
    column = load(buffers.gathered, offset, tile)
    if mode & TRANSPOSED:
        # Later rows of the transposed pattern will ask for the values that follow this one.
        prefetch(data.values, place + LINE_FLOATS)
        if mode & SAMPLED:
            prefetch(buffers.sampled, place + LINE_FLOATS)
    if mode & PRODUCT:
        result = multiply_add(broadcast(data.values[place], tile), column, result)
    if mode & SCATTERED:
        so_far = load(buffers.scattered, offset, tile)
        store(
            buffers.scattered,
            offset,
            multiply_add(broadcast(data.values[place], tile), own, so_far),
        )
    return result, partial_dot(own, column, lanes)


@inlined
def _add_sample(plan: Tiling, buffers: _Buffers, entry: int, dot: float, mode: int) -> None:
    if mode & SAMPLED:
        place = plan.order[entry] if mode & TRANSPOSED else entry
        is_first = mode & SCATTERED != 0 or buffers.is_first
        buffers.sampled[place] = dot if is_first else buffers.sampled[place] + dot


@inlined
def _prefetch_entry(plan: Tiling, stream: Any, entry: int, mode: int) -> None:
    prefetch(plan.entry_columns, entry)
    if mode & TRANSPOSED:
        prefetch(plan.order, entry)
    else:
        prefetch(stream, entry)
