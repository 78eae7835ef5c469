"""The tiled kernel: one walk over a pattern's rows computes a product, a sampled product or both.

    product[sample, row] = bias[row] + sum(value * gathered[sample, column] over the row's entries)
    sampled[entry]      += sum(paired[sample, row] * gathered[sample, column] over the samples)

The forward pass is the product. The backward pass is both, over the transposed pattern, where one
load of the output gradient serves the input gradient and the value gradient.
"""

from typing import Any, NamedTuple

from maskgrad.kernels.cpu.compiler import helper, inlined, kernel_family
from maskgrad.kernels.cpu.launcher import Floats, Indices
from maskgrad.kernels.cpu.pointers import advance, claim_task, is_given, read_job
from maskgrad.kernels.cpu.tiles import pack, unpack
from maskgrad.kernels.cpu.vectors import (
    add,
    broadcast,
    four_totals,
    load,
    multiply_add,
    partial_dot,
    store,
    total,
)

# Bits of a kernel's mode. A transposed walk finds each entry's value through `order`.
PRODUCT, SAMPLED, TRANSPOSED = 1, 2, 4


class Schedule(NamedTuple):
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
    product: Floats
    sampled: Floats  # A row of zeros for each group, so that no two tasks add to one element.
    scratch: Floats


@kernel_family
def walk_kernel(tile: int, lanes: int, mode: int) -> Any:
    """The kernel for tiles of `tile` samples, in registers of `lanes` floats."""

    def walk(header: Any) -> None:
        plan, data = read_job(header, Schedule, Operands)
        task = claim_task(header)
        while task < plan.groups * plan.ranges:
            group, tiles = task // plan.ranges, (plan.samples + tile - 1) // tile
            for index in range(tiles * group // plan.groups, tiles * (group + 1) // plan.groups):
                _walk_tile(plan, data, task, index * tile, tile, lanes, mode)
            task = claim_task(header)

    return walk


@inlined
def _walk_tile(
    plan: Schedule, data: Operands, task: int, sample: int, tile: int, lanes: int, mode: int
) -> None:
    samples = min(plan.samples - sample, tile)
    first_row = plan.range_starts[task % plan.ranges]
    end_row = plan.range_starts[task % plan.ranges + 1]
    sampled = advance(data.sampled, task // plan.ranges * plan.entries)
    packed = advance(data.scratch, task * plan.task_floats)
    for block in range(plan.blocks):
        column = block * plan.block_columns
        width = min(plan.columns - column, plan.block_columns)
        source = advance(data.gathered, sample * plan.columns + column)
        pack(source, plan.columns, samples, width, packed, tile, lanes)
        gathered = advance(packed, -column * tile)
        for row in range(first_row, end_row, plan.chunk_rows):
            rows = min(end_row - row, plan.chunk_rows)
            held = plan.block_columns + (row - first_row if plan.blocks > 1 else 0)
            sums = advance(packed, held * tile)
            paired = advance(sums, plan.held_rows * tile) if mode & PRODUCT else sums
            corner = sample * plan.rows + row
            if mode & SAMPLED and block == 0:
                pack(advance(data.paired, corner), plan.rows, samples, rows, paired, tile, lanes)
            _walk_rows(
                plan, data, row, rows, block, gathered, paired, sums, sampled, tile, lanes, mode
            )
            if mode & PRODUCT and block == plan.blocks - 1:
                unpack(advance(data.product, corner), plan.rows, samples, rows, sums, tile, lanes)


@helper
def _walk_rows(
    plan: Schedule,
    data: Operands,
    first_row: int,
    rows: int,
    block: int,
    gathered: Any,
    paired: Any,
    sums: Any,
    sampled: Any,
    tile: int,
    lanes: int,
    mode: int,
) -> None:
    """Visit the entries that some rows have in one block. `mode` folds away at compile time."""
    zeros = broadcast(0.0, tile)
    # Narrow tiles need a second sum, or each multiply-add would wait for the one before.
    is_narrow = tile <= 2 * lanes
    for row in range(rows):
        segment = (first_row + row) * plan.blocks + block
        entry, end = plan.segment_starts[segment] + 0, plan.segment_starts[segment + 1] + 0
        own = load(paired, row * tile, tile) if mode & SAMPLED else zeros
        result = other = zeros
        if mode & PRODUCT and block > 0:
            result = load(sums, row * tile, tile)
        elif is_given(data.bias):
            result = broadcast(data.bias[first_row + row], tile)
        while entry + 4 <= end:
            at0, result, dot0 = _visit(plan, data, entry, gathered, own, result, tile, lanes, mode)
            at1, result, dot1 = _visit(
                plan, data, entry + 1, gathered, own, result, tile, lanes, mode
            )
            if is_narrow:
                result, other = other, result
            at2, result, dot2 = _visit(
                plan, data, entry + 2, gathered, own, result, tile, lanes, mode
            )
            at3, result, dot3 = _visit(
                plan, data, entry + 3, gathered, own, result, tile, lanes, mode
            )
            if is_narrow:
                result, other = other, result
            if mode & SAMPLED:
                dots = four_totals(dot0, dot1, dot2, dot3)
                sampled[at0] += dots[0]
                sampled[at1] += dots[1]
                sampled[at2] += dots[2]
                sampled[at3] += dots[3]
            entry += 4
        while entry < end:
            at0, result, dot0 = _visit(plan, data, entry, gathered, own, result, tile, lanes, mode)
            if mode & SAMPLED:
                sampled[at0] += total(dot0)
            entry += 1
        if mode & PRODUCT:
            store(sums, row * tile, add(result, other) if is_narrow else result)


@inlined
def _visit(
    plan: Schedule,
    data: Operands,
    entry: int,
    gathered: Any,
    own: Any,
    result: Any,
    tile: int,
    lanes: int,
    mode: int,
) -> Any:
    """One entry's place among the values, the row's sum with it, and its unsummed dot product."""
    at = plan.order[entry] if mode & TRANSPOSED else entry
    column = load(gathered, plan.entry_columns[entry] * tile, tile)
    if mode & PRODUCT:
        result = multiply_add(broadcast(data.values[at], tile), column, result)
    return at, result, partial_dot(own, column, lanes)
