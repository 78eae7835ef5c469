"""Lays a tiled walk out: its cache blocks, its ranges of rows and its scratch."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu.host import Host
from maskgrad.kernels.cpu.walk import LINE_FLOATS, PRODUCT, SAMPLED, SCATTERED, Tiling

PACK_COST = 10  # Of transposing one vector, in vector loads.
_MIN_SEGMENT = 16  # A row's entries in a block must repay reloading the row's sums.
_CHUNK_BYTES = 64 << 10
_CACHE_SHARE = 0.5


class Split(NamedTuple):
    tile: int
    groups: int
    ranges: int


def make_schedule(
    matrix: CompressedRows, samples: int, mode: int, split: Split, host: Host
) -> Tiling:
    tile_bytes, column_tiles = 4 * split.tile, 2 if mode & SCATTERED else 1
    blocks = min(
        divide_up(matrix.columns * column_tiles * tile_bytes, int(host.cache_bytes * _CACHE_SHARE)),
        max(matrix.entries // (matrix.rows * _MIN_SEGMENT), 1),
    )
    block_columns = _round_to_line(divide_up(matrix.columns, blocks))
    blocks = divide_up(matrix.columns, block_columns)
    range_starts = _balance_rows(matrix, split.ranges, PACK_COST * row_tiles(mode) + blocks)
    longest = max(end - first for first, end in itertools.pairwise(range_starts.tolist()))
    chunk_rows = _CHUNK_BYTES // tile_bytes
    held_rows = _round_to_line(longest if blocks > 1 else min(longest, chunk_rows))
    return Tiling(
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
        task_floats=(block_columns * column_tiles + held_rows * row_tiles(mode)) * split.tile,
    )


def row_tiles(mode: int) -> int:
    """How many tiles a row has: one for its sums, one for its paired samples."""
    return bool(mode & PRODUCT) + bool(mode & (SAMPLED | SCATTERED))


def _balance_rows(matrix: CompressedRows, ranges: int, row_cost: int) -> Tensor:
    """Cut the rows into ranges of equal work, at cache lines of the output if there are many."""
    key = ("ranges", ranges, row_cost)
    if key not in matrix.memo:
        step = LINE_FLOATS if matrix.rows >= 8 * LINE_FLOATS * ranges else 1
        cuts = torch.arange(0, matrix.rows + step, step, device="cpu").clamp_(max=matrix.rows)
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


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _round_to_line(count: int) -> int:
    return divide_up(count, LINE_FLOATS) * LINE_FLOATS
