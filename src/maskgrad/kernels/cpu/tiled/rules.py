"""Chooses the patch, the tile, the cache blocks and the split between threads.

Each choice follows from the pattern, the batch, the thread count and the processor, never from a
timing, so that a run can be repeated to the bit.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskgrad.kernels.cpu.jit import Host
from maskgrad.kernels.cpu.tiled.entries import Blocking
from maskgrad.kernels.cpu.tiled.stencil import (
    LINE_FLOATS,
    Images,
    Integers,
    Stencil,
    Taps,
    count_tiles,
    divide_up,
)
from maskgrad.kernels.cpu.tiled.walk import PRODUCT, SAMPLED, SCATTERED
from maskgrad.kernels.window import Pair

# Vectors in a tile. Few, since each costs a compilation; 7 divides the sizes that 224 leads to.
_TILES = (1, 2, 4, 7, 8)
_MAX_SCRATCH_BYTES = 6 << 20  # For one task's panel and rows.
_SHARED_CACHE_BYTES = 6 << 20  # A tensor up to this size is taken to be in the level 3 cache.
_NEAR_CACHE_BYTES = 30 << 10  # Of the level 1 cache, which has at least 32 KiB.
_CACHE_SHARE = 0.5  # Of the level 2 cache, for a block of columns or a chunk of rows.
_MIN_SEGMENT = 48  # Vector loads per row and block, below which reloading sums dominates.

# Costs, in units of one multiply-add with a loaded vector.
_PACK_COST = 5.0  # Of transposing one vector.
_RUN_COST, _CACHED_RUN_COST = 250, 40  # Of the jump from one run of pixels to the next.
_SPILL_COST = 3.0  # Of a vector's way to and from the cache that the cores share.
_SITE_COST = 40  # Of locating a site.
_ENTRY_COST = 1.0  # Of reading an entry's index and value, once for each tile.
_LATENCY = 3.0  # The least that an entry's multiply-adds cost, since they wait for those before.
_SUM_COST = 2.0  # Of summing an entry's dot product across lanes, once for each tile.
_ORDER_COST = 8.0  # Of fetching an entry's value in transposed order, and returning its gradient.
_ROW_COST = 20  # Of the mispredicted branches at the end of a row.
_CALL_COST = 30_000  # Of asking torch to add up two tasks' partial results.
_LAUNCH_COST = 10_000  # Of waking the other threads.


class Split(NamedTuple):
    """The shape of the work, and the grid of tasks that share it."""

    lanes: int
    vectors: int  # In a tile.
    patch: Pair
    tiles: int  # In a patch.
    groups: int
    ranges: int


def should_scatter(pixels: int, host: Host) -> bool:
    """Whether to scatter a pointwise layer's input gradient, which is faster for one tile."""
    return pixels <= _TILES[-1] * host.lanes


@functools.lru_cache(maxsize=4096)
def choose_split(stencil: Stencil, entries: int, mode: int, threads: int, host: Host) -> Split:
    """Choose the split with the lowest estimated time for the busiest thread."""
    inputs, outputs, (grid_height, grid_width) = stencil.gathered, stencil.paired, stencil.grid
    points = outputs.samples * grid_height * grid_width
    lanes = 4 if points <= 4 else host.lanes
    rows = outputs.channels * stencil.channel_rows
    # More ranges than this would mostly repeat the packing, each in scratch of its own.
    max_ranges = min(max(entries // inputs.channels, 2), outputs.channels)
    grids = {(min(groups, points), ranges) for groups, ranges in _list_grids(threads, max_ranges)}

    # Every candidate at once, with one axis for each choice.
    choices = (_list_lengths(grid_height), _list_lengths(grid_width), _TILES, range(len(grids)))
    height, width, vectors, grid = np.ix_(*choices)
    groups, ranges = (np.array(counts)[grid] for counts in zip(*sorted(grids), strict=True))
    planes_y, length_y = stencil.gathered_axes[0].measure(height)
    planes_x, length_x = stencil.gathered_axes[1].measure(width)
    sites = planes_y * length_y * planes_x * length_x
    tiles = count_tiles(height, width, length_x, vectors)
    panels = -(-outputs.samples * -(-grid_height // height) * -(-grid_width // width) // lanes)
    groups = np.minimum(groups, panels)

    row_tiles, cache = count_row_tiles(mode), host.cache_bytes * _CACHE_SHARE
    panel_bytes = 4 * lanes * sites * inputs.channels
    chunks = np.ceil(4 * lanes * tiles * vectors * rows * row_tiles / ranges / cache)
    spill = np.clip(panel_bytes / cache - 1, 0, 1) * _SPILL_COST * (1 + chunks) / 2
    pack = _cost_moving(stencil, inputs, stencil.gathered_axes[1], height, width, lanes)
    pack = pack * (3 if mode & SCATTERED else 1) + spill
    unpack = _cost_moving(stencil, outputs, stencil.paired_axes[1], height, width, lanes)
    # Each range of rows packs all the columns for itself.
    per_panel = sites * (inputs.channels * pack + _SITE_COST)
    per_entry = np.maximum(vectors * (2 if mode & SAMPLED and mode != SAMPLED else 1), _LATENCY)
    per_entry += _ENTRY_COST + (_SUM_COST if mode & SAMPLED else 0)
    per_row = vectors * unpack * row_tiles + _ROW_COST
    per_panel = per_panel + tiles * (entries * per_entry + rows * per_row) / ranges
    cost = -(-panels // groups) * per_panel + (groups * ranges > 1) * _LAUNCH_COST
    if mode & SAMPLED:
        cost += entries * _ORDER_COST / ranges + (groups - 1) * (_CALL_COST + entries)
    if mode & SCATTERED:
        cost += (ranges - 1) * (_CALL_COST + points * inputs.channels)
    min_chunk = min(outputs.channels, LINE_FLOATS) * stencil.channel_rows * row_tiles
    scratch = panel_bytes + 4 * lanes * tiles * vectors * min_chunk
    cost = np.where(scratch > max(_MAX_SCRATCH_BYTES, scratch.min()), np.inf, cost)

    best = np.unravel_index(cost.argmin(), cost.shape)

    def pick(choice: Integers) -> int:
        return int(np.broadcast_to(choice, cost.shape)[best])

    patch = pick(height), pick(width)
    return Split(lanes, pick(vectors), patch, pick(tiles), pick(groups), pick(ranges))


def _cost_moving(
    stencil: Stencil, images: Images, across: Taps, height: Integers, width: Integers, lanes: int
) -> NDArray[np.float64]:
    """Estimate the cost of packing one vector. In the contiguous format, short runs cost more."""
    if images.is_channels_last:
        return np.array(_PACK_COST)
    run = width * across.step * np.where(width >= stencil.grid[1], height, 1)
    run = run * (lanes if stencil.taps == 1 else 1)
    is_cached = 4 * math.prod(images[:4]) <= _SHARED_CACHE_BYTES
    return _PACK_COST + (_CACHED_RUN_COST if is_cached else _RUN_COST) / run


def _list_grids(threads: int, max_ranges: int) -> list[Pair]:
    counts = range(1, threads + 1)
    return [(1, 1)] + [(threads // ranges, min(ranges, max_ranges)) for ranges in counts]


def _list_lengths(size: int) -> list[int]:
    """List the patch lengths to try: even shares of the axis, and those that fill tiles."""
    shares = {divide_up(size, parts) for parts in (1, 2, 3, 4, 6, 8, 16, 32)}
    filling = {1, 2, 4, 7, 8, 14, 16, 32, 64, 128, 256}
    return sorted(length for length in shares | filling if length <= size)


@functools.lru_cache(maxsize=4096)
def choose_blocking(
    stencil: Stencil, entries: int, mode: int, split: Split, host: Host
) -> Blocking:
    """Choose chunks of rows and blocks of columns that stay in cache."""
    tile_bytes, cache = 4 * split.lanes * split.vectors, int(host.cache_bytes * _CACHE_SHARE)
    channel_bytes = tile_bytes * split.tiles * stencil.channel_rows * count_row_tiles(mode)
    chunk = _round_down(max(cache // 2 // channel_bytes, LINE_FLOATS))

    # What one tile reads of one channel.
    down, across = stencil.gathered_axes
    planes, length = across.measure(np.array(split.vectors))
    read_bytes = 4 * split.lanes * int(planes * length) * len(set(down.offsets))
    read_bytes *= 2 if mode == SAMPLED | SCATTERED else 1
    channels, rows = stencil.gathered.channels, stencil.paired.channels * stencil.channel_rows
    most = max(entries * split.vectors // (rows * _MIN_SEGMENT), 1)
    # With two multiply-adds for each load, longer segments count for more than the nearest cache.
    near = _NEAR_CACHE_BYTES * (2 if mode == PRODUCT | SAMPLED else 1)
    blocks = divide_up(channels * read_bytes, near)
    # A scatter writes each entry's result in place, which short segments would make slow.
    if blocks > most or mode & SCATTERED:
        blocks = min(divide_up(channels * read_bytes, cache), most)
    return Blocking(
        ranges=split.ranges,
        channel_rows=stencil.channel_rows,
        chunk_channels=min(chunk, stencil.paired.channels),
        block_columns=divide_up(channels, blocks) * stencil.taps,
    )


def round_entries(entries: int) -> int:
    """Round to three binary digits, so that layers of one shape share the cached choices."""
    dropped = max(entries.bit_length() - 3, 0)
    return entries >> dropped << dropped


def count_row_tiles(mode: int) -> int:
    """Count the buffers of a row: one for its sums, and one for its paired samples."""
    return bool(mode & PRODUCT) + (mode != PRODUCT)


def _round_down(count: int) -> int:
    """Round down to a power of two, so that inputs of similar sizes share their tables."""
    return 1 << count.bit_length() - 1
