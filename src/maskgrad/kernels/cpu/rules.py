"""Chooses the kernel, the tile and the split between threads.

Each choice follows from the pattern, the batch, the thread count and the processor, never from a
timing, so that a run can be repeated to the bit.
"""

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu.host import Host
from maskgrad.kernels.cpu.schedule import PACK_COST, Split, divide_up, row_tiles
from maskgrad.kernels.cpu.walk import LINE_FLOATS, SAMPLED, SCATTERED, TRANSPOSED

_TILES = (1, 4, 8, 16, 32, 64, 128)
# With 16 registers the fused kernel then rereads its paired samples from the stack, which costs
# less than a narrower tile's extra sums across lanes.
_TILE_REGISTERS = 8
_MAX_PACKED_BYTES = 8 << 20

# Costs, in units of one vector load.
_ENTRY_COST = 1.0  # Of reading an entry's index and value, once for each tile.
_SUM_COST = 2.0  # Of summing an entry's dot product across lanes, once for each tile.
_ROW_COST = 20  # Of the mispredicted branches at the end of a row.
_CALL_COST = 30_000  # Of asking torch to add up two tasks' partial results.
_SHARING_COST = 30  # Of a cache line that two threads write to.
_LAUNCH_COST = 10_000  # Of waking the other threads.


def should_scatter(matrix: CompressedRows, samples: int, host: Host) -> bool:
    """Whether the input gradient should scatter, which only a batch of one tile can."""
    return samples <= min(2 * host.lanes, _widest_tile(matrix, host))


def should_unroll(tile: int, mode: int, host: Host) -> bool:
    """LLVM spills registers when it interleaves four entries of a wide fused tile."""
    return row_tiles(mode) == 1 or 4 * tile < host.lanes * host.registers


def choose_split(
    matrix: CompressedRows, samples: int, mode: int, threads: int, host: Host
) -> Split:
    """The tile, and the grid of tasks, that would keep the busiest thread busy for least long."""

    def cost(split: Split) -> float:
        vectors = max(split.tile // host.lanes, 1)
        per_entry = vectors + _ENTRY_COST + (_SUM_COST if mode & SAMPLED else 0)
        per_row = vectors * PACK_COST * row_tiles(mode) + _ROW_COST
        # Each range of rows packs all the columns for itself.
        per_tile: float = matrix.columns * vectors * PACK_COST * (3 if mode & SCATTERED else 1)
        per_tile += (matrix.entries * per_entry + matrix.rows * per_row) / split.ranges
        if mode & TRANSPOSED and mode & SAMPLED and split.ranges > 1:
            # Neighbouring ranges meet in every row of the value gradient.
            per_tile += min(matrix.columns, matrix.entries / LINE_FLOATS) * _SHARING_COST
        merges = split.groups - 1 if mode & SAMPLED else 0
        merges += split.ranges - 1 if mode & SCATTERED else 0
        merge = merges * (_CALL_COST + (0 if mode & SCATTERED else matrix.entries))
        launch = _LAUNCH_COST if split.groups * split.ranges > 1 else 0
        return divide_up(divide_up(samples, split.tile), split.groups) * per_tile + merge + launch

    # More ranges than this would mostly repeat the packing, each in scratch of its own.
    most_ranges = min(max(matrix.entries // matrix.columns, 2), matrix.rows)
    splits = [
        Split(tile, groups, ranges)
        for tile in _tiles(matrix, samples, mode, host)
        for groups in range(1, min(threads, divide_up(samples, tile)) + 1)
        for ranges in (1, min(threads // groups, most_ranges))
    ]
    return min(splits, key=cost)


def _tiles(matrix: CompressedRows, samples: int, mode: int, host: Host) -> list[int]:
    """Few widths, since each costs a compilation, which a varying batch size must not repeat."""
    narrowest = samples if mode & SCATTERED else min(samples, host.lanes)
    widest = _widest_tile(matrix, host)
    return [tile for tile in _TILES if narrowest <= tile <= widest]


def _widest_tile(matrix: CompressedRows, host: Host) -> int:
    fitting = _MAX_PACKED_BYTES // (4 * matrix.columns)
    limit = min(_TILE_REGISTERS * host.lanes, max(fitting, LINE_FLOATS))
    return max(tile for tile in _TILES if tile <= limit)
