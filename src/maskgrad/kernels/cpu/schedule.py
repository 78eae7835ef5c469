"""Lays a product out: puts the choices of `rules` into the tables that the kernels read."""

import itertools

import numpy as np

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu import rules
from maskgrad.kernels.cpu.entries import cut_segments, list_entries, transpose_entries
from maskgrad.kernels.cpu.host import Host
from maskgrad.kernels.cpu.launcher import Job
from maskgrad.kernels.cpu.panels import count_located
from maskgrad.kernels.cpu.stencil import (
    LINE_FLOATS,
    Images,
    count_tiles,
    divide_up,
    find_tap_planes,
    lay_out_panel,
    make_stencil,
)
from maskgrad.kernels.cpu.tasks import Scratch, Tiling, task_kernel
from maskgrad.kernels.cpu.walk import DOT_BATCH, PRODUCT, SAMPLED, SCATTERED, walk_kernel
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
    """All of a product that depends on the pattern and the shapes, but not on the data."""
    is_transposed, mode = bool(mode & TRANSPOSED), mode & ~TRANSPOSED
    stencil = make_stencil(window, inputs, outputs, is_transposed)
    tap_planes = find_tap_planes(window) if is_transposed else None
    if tap_planes is None:
        entries = list_entries(matrix, window.groups)
    else:
        entries = transpose_entries(matrix, window.groups, tap_planes)

    split = rules.choose_split(stencil, matrix.entries, mode, threads, host)
    height, width, vectors = map(np.array, (*split.patch, split.vectors))
    tiles = int(count_tiles(height, width, stencil.gathered_axes[1].measure(width)[1], vectors))
    blocking = rules.choose_blocking(stencil, matrix.entries, mode, split, tiles, host)
    panel = lay_out_panel(stencil, split.patch, split.vectors, split.lanes, blocking.chunk_channels)
    if (key := ("segments", window.groups, tap_planes, blocking)) not in matrix.memo:
        matrix.memo[key] = cut_segments(entries, blocking)
    visits = matrix.memo[key]

    range_starts = visits.block_entries.numpy()[visits.range_chunks.numpy() * visits.blocks]
    range_entries = int(np.diff(range_starts).max())
    panel_floats, row_floats = stencil.gathered.channels * panel.gathered.pitch, panel.tile_pitch
    sizes = [
        2 * split.lanes,
        panel_floats * (mode != SCATTERED),
        panel_floats * bool(mode & SCATTERED),
        row_floats * tiles * (mode != PRODUCT),
        row_floats * tiles * bool(mode & PRODUCT),
        (DOT_BATCH + min(blocking.block_columns, range_entries))
        * split.lanes
        * bool(mode & SAMPLED),
        range_entries * is_transposed,
        range_entries * bool(mode & SAMPLED and not visits.is_in_order),
        2 * count_located(panel.gathered.sites, split.lanes),
        2 * count_located(panel.paired.sites, split.lanes),
    ]
    lines = (divide_up(size, LINE_FLOATS) * LINE_FLOATS for size in sizes)
    column_bits = 8 * entries.columns.element_size()
    tiling = Tiling(
        mode=mode,
        walk=walk_kernel(split.vectors, split.lanes, mode, column_bits, stencil.taps > 1).address,
        groups=split.groups,
        panels=divide_up(panel.patches.samples * panel.patches.each, split.lanes),
        patches=panel.patches,
        gathered=panel.gathered,
        paired=panel.paired,
        tiles=tiles,
        tile_starts=panel.tile_starts,
        tile_pitch=panel.tile_pitch,
        entries=matrix.entries,
        columns=entries.columns,
        offsets=panel.offsets,
        order=entries.order,
        visits=visits,
        scratch=Scratch(*itertools.accumulate(lines)),
    )
    return Job(task_kernel(split.lanes), tiling, split.groups * split.ranges)
