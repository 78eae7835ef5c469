"""The outer kernel. For one tile of outputs and one range of rows at a time, it starts the sums
with the bias, adds each block of columns, and writes the activated result."""

from collections.abc import Callable
from typing import NamedTuple

from maskgrad.kernels.cpu.fused.accumulate import BlockSum
from maskgrad.kernels.cpu.fused.activate import Lines
from maskgrad.kernels.cpu.fused.panels import (
    Axis2d,
    TileInputs,
    locate_taps,
    pack_image,
    pack_tokens,
    transpose,
)
from maskgrad.kernels.cpu.fused.weights import SortedWeight
from maskgrad.kernels.cpu.jit import (
    Bytes,
    Floats,
    Indices,
    Pointer,
    advance,
    as_integers,
    broadcast,
    call_kernel,
    claim_task,
    inlined,
    is_given,
    keep_rolled,
    kernel_family,
    read_job,
    store,
)


class FusedPlan(NamedTuple):
    """Everything about a call but its data. A *unit* is one tile and one range of chunks."""

    arrivals: int  # Counts the threads that have started, which gives each its own scratch.
    threads: int
    tasks: int  # Each is a run of consecutive units.
    samples: int
    tiles: int  # In one sample.
    tile_starts: Indices  # In vectors, with one more for the end.
    ranges: int
    down: Axis2d
    across: Axis2d
    reads_tokens: int  # Whether the channels are the input's last axis in memory.
    writes_tokens: int
    weight: SortedWeight
    bias: Floats
    accumulate: Bytes  # The int64 address of the kernel for each number of vectors.
    activate: int
    has_activation: int
    limits: Floats
    # In a thread's scratch, which starts with one spare vector:
    panel_at: int
    sums_at: int
    tables_at: int
    scratch_floats: int


class FusedOperands(NamedTuple):
    """What changes from call to call."""

    x: Floats
    residual: Floats
    y: Floats
    scratch: Floats


@kernel_family
def fused_kernel(lanes: int) -> Callable[..., None]:
    """Compile the kernel for registers of `lanes` floats."""

    def run_fused(header: Pointer[int]) -> None:
        thread = claim_task(advance(header, 1))
        plan, data = read_job(header, FusedPlan, FusedOperands)
        if thread >= plan.threads:
            return
        scratch = advance(data.scratch, thread * plan.scratch_floats)
        units, task = plan.samples * plan.tiles * plan.ranges, claim_task(header)
        while task < plan.tasks:
            for unit in range(units * task // plan.tasks, units * (task + 1) // plan.tasks):
                _run_unit(plan, data, unit, scratch, lanes)
            task = claim_task(header)

    return run_fused


@inlined
def _run_unit(
    plan: FusedPlan, data: FusedOperands, unit: int, scratch: Pointer[float], lanes: int
) -> None:
    weight, down, across = plan.weight, plan.down, plan.across
    part, place = divmod(unit, plan.samples * plan.tiles)
    sample, tile = divmod(place, plan.tiles)
    first_chunk = weight.chunks * part // plan.ranges
    end_chunk = weight.chunks * (part + 1) // plan.ranges
    first_row = first_chunk * weight.chunk_rows
    rows = min(end_chunk * weight.chunk_rows, weight.rows) - first_row
    vectors = plan.tile_starts[tile + 1] - plan.tile_starts[tile]
    first, width = plan.tile_starts[tile] * lanes, vectors * lanes
    points, taps = down.outputs * across.outputs, down.taps * across.taps
    count, plane = min(width, points - first), down.inputs * across.inputs
    panel, sums = advance(scratch, plan.panel_at), advance(scratch, plan.sums_at)
    tables = as_integers(advance(scratch, plan.tables_at), 32)

    for row in range(rows):
        bias = broadcast(plan.bias[first_row + row], lanes)
        for at in range(row * width, (row + 1) * width, lanes):
            keep_rolled()
            store(sums, at, bias)
    is_shifted = across.stride == 1 and (
        down.outputs == 1 or (down.stride == 1 and across.inputs == across.outputs)
    )
    inputs = TileInputs(
        width, taps, plane, weight.columns // taps * plane, int(is_shifted), across.stride
    )
    image = advance(data.x, sample * inputs.size)
    if not plan.reads_tokens:
        locate_taps(down, across, first, width, tables)
    for block in range(weight.blocks):
        segment = weight.first_segments[block * weight.chunks + first_chunk]
        segments = weight.first_segments[block * weight.chunks + end_chunk] - segment
        if segments == 0:
            continue
        column = block * weight.block_columns
        columns = min(weight.block_columns, weight.columns - column)
        if plan.reads_tokens:
            tokens = advance(image, first * weight.columns + column)
            pack_tokens(tokens, weight.columns, count, columns, panel, width, lanes)
        else:
            pack_image(inputs, image, tables, column, columns, panel, lanes)
        entry = weight.first_entries[block * weight.chunks + first_chunk]
        block_sum = BlockSum(
            advance(weight.segments, segment),
            segments,
            advance(weight.entry_columns, entry),
            advance(weight.values, entry),
            panel,
            advance(sums, -first_row * width),
        )
        call_kernel(as_integers(plan.accumulate, 64)[vectors], block_sum)

    start = sample * weight.rows * points
    if not plan.writes_tokens:
        start += first_row * points + first
        _activate(plan, data, rows, count, sums, width, start, points, scratch)
        return
    # A few tokens at a time, which are still in the level 1 cache when they are activated.
    for token in range(0, count, lanes):
        at, lines = start + (first + token) * weight.rows + first_row, min(lanes, count - token)
        target = advance(data.y, at)
        transpose(advance(sums, token), width, rows, lines, target, weight.rows, lanes)
        if plan.has_activation or is_given(data.residual):
            _activate(plan, data, lines, rows, target, weight.rows, at, weight.rows, scratch)


@inlined
def _activate(
    plan: FusedPlan,
    data: FusedOperands,
    count: int,
    length: int,
    source: Pointer[float],
    source_stride: int,
    start: int,
    stride: int,
    spare: Pointer[float],
) -> None:
    target = advance(data.y, start)
    residual = advance(data.residual, start if is_given(data.residual) else 0)
    lines = Lines(
        count,
        length,
        plan.writes_tokens,
        source,
        source_stride,
        target,
        residual,
        stride,
        plan.limits,
        spare,
    )
    call_kernel(plan.activate, lines)
