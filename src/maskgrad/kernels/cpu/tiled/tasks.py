"""The outer kernel: for each panel it packs, has the walk visit every tile, and unpacks.

It is compiled once for a vector width, whatever the tile, the layer and the gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

from numba import int64

from maskgrad.kernels.cpu.jit import (
    Bytes,
    Floats,
    Indices,
    Pointer,
    advance,
    as_integers,
    call_kernel,
    claim_task,
    inlined,
    is_given,
    kernel_family,
    read_job,
)
from maskgrad.kernels.cpu.tiled.panels import Patches, Side, locate, move
from maskgrad.kernels.cpu.tiled.walk import PRODUCT, SAMPLED, SCATTERED, Visit


class Segments(NamedTuple):
    """The order in which entries are visited: by range, chunk of rows, and block of columns.

    A thread takes a range. A chunk's sums and a block's columns each stay in cache.
    """

    ranges: int
    range_entries: int  # The most that one has.
    range_chunks: Indices  # Each of these tables ends with one more item, its end.
    chunk_channels: Indices
    blocks: int
    block_segments: Indices  # First segment of each (chunk, block).
    block_entries: Indices  # How many entries are visited before it.
    segments: Indices
    is_in_order: int  # Whether that is the order of the values.


class Scratch(NamedTuple):
    """Where each buffer begins in a task's scratch, after two spare vectors."""

    gathered: int
    scattered: int
    paired: int
    sums: int
    dots: int
    values: int
    sampled: int
    gathered_pixels: int
    row_pixels: int
    end: int


class Tiling(NamedTuple):
    """How a product is cut up. A task is one group of panels and one range of rows."""

    mode: int
    walk: int  # Address of the inner kernel.
    groups: int
    panels: int
    patches: Patches
    gathered: Side
    paired: Side
    tiles: int
    tile_starts: Indices  # In a channel of the gathered panel.
    tile_pitch: int  # Floats from one tile of a chunk's rows to the next.
    entries: int
    columns: Bytes
    offsets: Indices
    order: Indices  # Of a transposed pattern: where each entry's value is.
    visits: Segments
    scratch: Scratch


class Operands(NamedTuple):
    """What changes from call to call."""

    gathered: Floats
    paired: Floats
    values: Floats
    bias: Floats
    # No two tasks add to one element: each range scatters into a tensor of its own, and each
    # group has its own row of sampled products.
    product: Floats
    sampled: Floats
    scratch: Floats


@kernel_family
def task_kernel(lanes: int) -> Callable[..., None]:
    """The kernel for registers of `lanes` floats."""

    def run_tasks(header: Pointer[int]) -> None:
        plan, data = read_job(header, Tiling, Operands)
        task = claim_task(header)
        while task < plan.groups * plan.visits.ranges:
            _run_task(plan, data, task, lanes)
            task = claim_task(header)

    return run_tasks


@inlined
def _run_task(plan: Tiling, data: Operands, task: int, lanes: int) -> None:
    mode, visits, inputs, rows = plan.mode, plan.visits, plan.gathered, plan.paired
    group, part = task // visits.ranges, task % visits.ranges
    first_chunk, end_chunk = visits.range_chunks[part], visits.range_chunks[part + 1]
    first_entry = visits.block_entries[first_chunk * visits.blocks]
    end_entry = visits.block_entries[end_chunk * visits.blocks]

    spare = advance(data.scratch, task * plan.scratch.end)
    gathered = advance(spare, plan.scratch.gathered)
    scattered = advance(spare, plan.scratch.scattered)
    paired, sums = advance(spare, plan.scratch.paired), advance(spare, plan.scratch.sums)
    input_pixels = as_integers(advance(spare, plan.scratch.gathered_pixels), 64)
    row_pixels = as_integers(advance(spare, plan.scratch.row_pixels), 64)
    for index in range(lanes):
        spare[index] = 0.0

    values, results = data.values, advance(data.sampled, group * plan.entries)
    if is_given(plan.order):
        values = advance(spare, plan.scratch.values - first_entry)
        for entry in range(first_entry, end_entry):
            values[entry] = data.values[plan.order[entry]]
    is_in_order = visits.is_in_order != 0 or mode & SCATTERED != 0
    sampled = results if is_in_order else advance(spare, plan.scratch.sampled - first_entry)

    all_inputs = (int64(0), inputs.channels)
    first_panel = plan.panels * group // plan.groups
    for panel in range(first_panel, plan.panels * (group + 1) // plan.groups):
        locate(plan.patches, inputs, panel, input_pixels, lanes)
        locate(plan.patches, rows, panel, row_pixels, lanes)
        if mode != SCATTERED:
            move(inputs, data.gathered, all_inputs, input_pixels, gathered, spare, lanes, 1)
        if mode & SCATTERED:
            for index in range(inputs.channels * inputs.sites.pitch):
                scattered[index] = 0.0
        for chunk in range(first_chunk, end_chunk):
            channel = visits.chunk_channels[chunk] + 0
            channels = (channel, visits.chunk_channels[chunk + 1] - channel)
            if mode != PRODUCT:
                move(rows, data.paired, channels, row_pixels, paired, spare, lanes, 1)
            for block in range(chunk * visits.blocks, (chunk + 1) * visits.blocks):
                segment = visits.block_segments[block]
                visited = 0 if mode & SCATTERED else visits.block_entries[block]
                for tile in range(plan.tiles):
                    visit = Visit(
                        segments=advance(visits.segments, 3 * segment),
                        length=visits.block_segments[block + 1] - segment,
                        columns=plan.columns,
                        offsets=plan.offsets,
                        pitch=inputs.sites.pitch,
                        values=values,
                        bias=advance(data.bias, channel if is_given(data.bias) else 0),
                        gathered=advance(gathered, plan.tile_starts[tile]),
                        scattered=advance(scattered, plan.tile_starts[tile]),
                        paired=advance(paired, tile * plan.tile_pitch),
                        sums=advance(sums, tile * plan.tile_pitch),
                        has_sums=block - chunk * visits.blocks,
                        dots=advance(spare, plan.scratch.dots),
                        sampled=advance(sampled, visited),
                        has_sampled=panel - first_panel + tile,
                    )
                    call_kernel(plan.walk, visit)
            if mode & PRODUCT:
                move(rows, data.product, channels, row_pixels, sums, spare, lanes, 0)
        if mode & SCATTERED:
            size = plan.patches.samples * inputs.channels * inputs.height * inputs.width
            target = advance(data.product, part * size)
            move(inputs, target, all_inputs, input_pixels, scattered, spare, lanes, 0)

    if mode & SAMPLED and not is_in_order:
        _restore_order(plan, first_chunk, end_chunk, advance(sampled, first_entry), results)


@inlined
def _restore_order(
    plan: Tiling, first_chunk: int, end_chunk: int, sampled: Pointer[float], results: Pointer[float]
) -> None:
    visits, index = plan.visits, 0
    first = visits.block_segments[first_chunk * visits.blocks]
    for segment in range(first, visits.block_segments[end_chunk * visits.blocks]):
        for entry in range(visits.segments[3 * segment + 1], visits.segments[3 * segment + 2]):
            results[plan.order[entry] if is_given(plan.order) else entry] = sampled[index]
            index += 1
