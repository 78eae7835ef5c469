"""Builds a job: turns the choices of `rules` into the tables that the kernels read."""

import itertools

from maskgrad.kernels.cpu.jit import Host, Job
from maskgrad.kernels.cpu.tiled import rules
from maskgrad.kernels.cpu.tiled.entries import (
    Blocking,
    cut_segments,
    list_entries,
    transpose_entries,
)
from maskgrad.kernels.cpu.tiled.panels import count_located
from maskgrad.kernels.cpu.tiled.stencil import (
    LINE_FLOATS,
    Images,
    PanelLayout,
    divide_up,
    find_tap_planes,
    lay_out_panel,
    make_stencil,
)
from maskgrad.kernels.cpu.tiled.tasks import Scratch, Segments, Tiling, task_kernel
from maskgrad.kernels.cpu.tiled.walk import DOT_BATCH, PRODUCT, SAMPLED, SCATTERED, walk_kernel
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.window import Window

TRANSPOSED = 8  # A bit of a mode: the walk goes over the transposed pattern.


def make_job(
    matrix: CompressedRows,
    window: Window,
    inputs: Images,
    outputs: Images,
    mode: int,
    threads: int,
    host: Host,
) -> Job[Tiling]:
    """Prepare everything that depends on the pattern and the shapes, but not on the data."""
    is_transposed, mode = bool(mode & TRANSPOSED), mode & ~TRANSPOSED
    stencil = make_stencil(window, inputs, outputs, is_transposed)
    tap_planes = find_tap_planes(window) if is_transposed else None
    if tap_planes is None:
        entries = list_entries(matrix, window.groups)
    else:
        entries = transpose_entries(matrix, window.groups, tap_planes)

    count = rules.round_entries(matrix.entries)
    split = rules.choose_split(stencil, count, mode, threads, host)
    blocking = rules.choose_blocking(stencil, count, mode, split, host)
    axes, channels = (stencil.gathered_axes, stencil.paired_axes), stencil.gathered.channels
    panel = lay_out_panel(
        *axes, channels, blocking.chunk_channels, split.patch, split.vectors, split.lanes
    )
    if (key := ("segments", window.groups, tap_planes, blocking)) not in matrix.cache:
        matrix.cache[key] = cut_segments(entries, blocking)
    visits = matrix.cache[key]

    patches = stencil.cut(*split.patch)
    column_bits = 8 * entries.columns.element_size()
    tiling = Tiling(
        mode=mode,
        walk=walk_kernel(split.vectors, split.lanes, mode, column_bits, stencil.taps > 1).address,
        groups=split.groups,
        panels=divide_up(patches.samples * patches.each, split.lanes),
        patches=patches,
        gathered=stencil.gathered.with_sites(panel.gathered),
        paired=stencil.paired.with_sites(panel.paired),
        tiles=split.tiles,
        tile_starts=panel.tile_starts,
        tile_pitch=panel.tile_pitch,
        entries=matrix.entries,
        columns=entries.columns,
        offsets=panel.offsets,
        order=entries.order,
        visits=visits,
        scratch=_divide_scratch(panel, channels, split, blocking, visits, mode, is_transposed),
    )
    return Job(task_kernel(split.lanes), tiling, split.groups * split.ranges)


def _divide_scratch(
    panel: PanelLayout,
    channels: int,
    split: rules.Split,
    blocking: Blocking,
    visits: Segments,
    mode: int,
    is_transposed: bool,
) -> Scratch:
    """Place the buffers that the mode uses in a task's scratch, each at a cache line."""
    columns, rows = channels * panel.gathered.pitch, split.tiles * panel.tile_pitch
    entries, has_dots = visits.range_entries, bool(mode & SAMPLED and not mode & SCATTERED)
    sizes = [
        2 * split.lanes,
        columns * (mode != SCATTERED),
        columns * bool(mode & SCATTERED),
        rows * (mode != PRODUCT),
        rows * bool(mode & PRODUCT),
        (DOT_BATCH + min(blocking.block_columns, entries)) * split.lanes * has_dots,
        entries * is_transposed,
        entries * (has_dots and not visits.is_in_order),
        2 * count_located(panel.gathered.length, split.lanes),
        2 * count_located(panel.paired.length, split.lanes),
    ]
    return Scratch(
        *itertools.accumulate(divide_up(size, LINE_FLOATS) * LINE_FLOATS for size in sizes)
    )
