"""Chooses a walk's tile, cache blocks and split between threads.

The choice follows from the pattern, the batch, the thread count and the processor, never from a
timing, so that a run can be repeated to the bit. Costs are in units of one vector load.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu.host import Host
from maskgrad.kernels.cpu.walk import PRODUCT, SAMPLED, Schedule

_ENTRY_COST = 1.5  # Of reading an entry's index and value, once for each tile.
_SUM_COST = 2.5  # Of summing an entry's dot product across lanes, once for each tile.
_ROW_COST = 20  # Of the mispredicted branches at the end of a row.
_PACK_COST = 4  # Of transposing one vector.
_MERGE_COST = 1.0  # For each entry of each further group's sampled product.
_LAUNCH_COST = 10_000  # Of waking the other threads.

_MIN_SEGMENT = 16  # A row's entries in a block must repay reloading the row's sums.
_MAX_PACKED_BYTES = 8 << 20
_CHUNK_BYTES = 64 << 10
_CACHE_SHARE = 0.5
_LINE_FLOATS = 16


class Split(NamedTuple):
    tile: int
    groups: int
    ranges: int


def choose_split(
    matrix: CompressedRows, samples: int, mode: int, threads: int, host: Host
) -> Split:
    """The tile, and the grid of tasks, that would keep the busiest thread busy for least long."""

    def cost(split: Split) -> float:
        vectors = max(split.tile // host.lanes, 1)
        per_entry = vectors + _ENTRY_COST + (_SUM_COST if mode & SAMPLED else 0)
        per_row = vectors * _PACK_COST * _row_tiles(mode) + _ROW_COST
        # Each range of rows packs all the columns for itself.
        per_tile: float = matrix.columns * vectors * _PACK_COST
        per_tile += (matrix.entries * per_entry + matrix.rows * per_row) / split.ranges
        merge = matrix.entries * (split.groups - 1) * _MERGE_COST if mode & SAMPLED else 0
        launch = _LAUNCH_COST if split.groups * split.ranges > 1 else 0
        return _divide_up(_divide_up(samples, split.tile), split.groups) * per_tile + merge + launch

    # More ranges than this would mostly repeat the packing, each in scratch of its own.
    most_ranges = max(matrix.entries // matrix.columns, 2)
    splits = [
        Split(tile, groups, ranges)
        for tile in _tiles(matrix, mode, host)
        for groups in range(1, min(threads, _divide_up(samples, tile)) + 1)
        for ranges in (1, min(threads // groups, most_ranges))
    ]
    return min(splits, key=cost)


def make_schedule(
    matrix: CompressedRows, samples: int, mode: int, split: Split, host: Host
) -> Schedule:
    tile_bytes = 4 * split.tile
    blocks = min(
        _divide_up(matrix.columns * tile_bytes, int(host.cache_bytes * _CACHE_SHARE)),
        max(matrix.entries // (matrix.rows * _MIN_SEGMENT), 1),
    )
    block_columns = _round_to_line(_divide_up(matrix.columns, blocks))
    blocks = _divide_up(matrix.columns, block_columns)
    range_starts = _balance_rows(matrix, split.ranges, _PACK_COST * _row_tiles(mode) + blocks)
    longest = max(end - first for first, end in itertools.pairwise(range_starts.tolist()))
    chunk_rows = _CHUNK_BYTES // tile_bytes
    held_rows = _round_to_line(longest if blocks > 1 else min(longest, chunk_rows))
    return Schedule(
        samples=samples,
        rows=matrix.rows,
        columns=matrix.columns,
        entries=matrix.entries,
        groups=split.groups,
        ranges=split.ranges,
        range_starts=range_starts,
        blocks=blocks,
        block_columns=block_columns,
        segment_starts=matrix.starts if blocks == 1 else _segments(matrix, blocks, block_columns),
        entry_columns=matrix.entry_columns,
        order=matrix.order,
        chunk_rows=chunk_rows,
        held_rows=held_rows,
        task_floats=(block_columns + held_rows * _row_tiles(mode)) * split.tile,
    )


def _tiles(matrix: CompressedRows, mode: int, host: Host) -> list[int]:
    """Powers of two only: each costs a compilation, which a varying batch size must not repeat."""
    # A row's sums and its paired samples stay in registers, and leave half of them free.
    vectors = min(host.registers // 2 // _row_tiles(mode), 8)
    widest = min(vectors * host.lanes, max(_MAX_PACKED_BYTES // (4 * matrix.columns), _LINE_FLOATS))
    return [tile for tile in (4, 8, 16, 32, 64, 128) if tile <= widest]


def _row_tiles(mode: int) -> int:
    return bool(mode & PRODUCT) + bool(mode & SAMPLED)


def _balance_rows(matrix: CompressedRows, ranges: int, row_cost: int) -> Tensor:
    """Cut the rows into ranges of equal work, at cache lines of the output."""
    key = ("ranges", ranges, row_cost)
    if key not in matrix.memo:
        cuts = torch.arange(0, matrix.rows + _LINE_FLOATS, _LINE_FLOATS, device="cpu")
        cuts.clamp_(max=matrix.rows)
        work = (matrix.starts[cuts] + row_cost * cuts).double()
        shares = torch.linspace(0, float(work[-1]), ranges + 1, dtype=work.dtype, device="cpu")
        nearest = torch.searchsorted((work[1:] + work[:-1]) / 2, shares)
        matrix.memo[key] = cuts[nearest].int()
    return matrix.memo[key]


def _segments(matrix: CompressedRows, blocks: int, block_columns: int) -> Tensor:
    key = ("segments", block_columns)
    if key not in matrix.memo:
        owners = matrix.entry_rows() * blocks + matrix.entry_columns // block_columns
        segments = torch.arange(matrix.rows * blocks + 1, dtype=torch.int32, device="cpu")
        matrix.memo[key] = torch.searchsorted(owners, segments, out_int32=True)
    return matrix.memo[key]


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _round_to_line(count: int) -> int:
    return _divide_up(count, _LINE_FLOATS) * _LINE_FLOATS
