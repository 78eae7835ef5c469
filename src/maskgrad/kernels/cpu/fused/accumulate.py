"""The innermost kernel: adds one block's share of the product to the sums of some rows."""

from collections.abc import Callable
from typing import NamedTuple

from maskgrad.kernels.cpu.fused.weights import LENGTH_BITS
from maskgrad.kernels.cpu.jit import (
    Bytes,
    Floats,
    Indices,
    Pointer,
    Tile,
    Vector,
    add_scaled,
    add_tiles,
    advance,
    as_integers,
    broadcast,
    broadcast_four,
    inlined,
    keep_rolled,
    kernel_family,
    load_tile,
    prefetch,
    read_record,
    repeat,
    store_tile,
)

_PREFETCH_ENTRIES = 256


class BlockSum(NamedTuple):
    """The arguments of `accumulate_kernel`."""

    segments: Indices
    length: int
    columns: Bytes
    values: Floats
    panel: Floats  # One tile of inputs for each column of the block.
    sums: Floats  # One tile for each row of the weight. Only those of the segments need exist.


@kernel_family
def accumulate_kernel(vectors: int, lanes: int) -> Callable[..., None]:
    """Compile the kernel for tiles of `vectors` registers, each of `lanes` floats."""
    tile = vectors * lanes
    # A narrow tile needs a second sum, or each multiply-add would wait for the one before.
    has_two_sums = vectors <= 6

    def accumulate(header: Pointer[int]) -> None:
        block = read_record(header, BlockSum)
        zeros, entry = repeat(broadcast(0.0, lanes), vectors), 0
        for index in range(block.length):
            segment = block.segments[index]
            place, end = (segment >> LENGTH_BITS) * tile, entry + (segment & (1 << LENGTH_BITS) - 1)
            prefetch(block.values, entry + _PREFETCH_ENTRIES)
            prefetch(block.values, entry + _PREFETCH_ENTRIES + 16)
            prefetch(block.columns, entry + _PREFETCH_ENTRIES)
            first, second = load_tile(block.sums, place, zeros), zeros
            # Loads limit the speed, so four entries share one for columns and one for values.
            while entry + 4 <= end:
                keep_rolled()
                columns = as_integers(advance(block.columns, entry), 32)[0]
                values = broadcast_four(advance(block.values, entry), lanes)
                first = _add_entry(block, columns & 255, values[0], first, tile)
                if has_two_sums:
                    second = _add_entry(block, columns >> 8 & 255, values[1], second, tile)
                    first = _add_entry(block, columns >> 16 & 255, values[2], first, tile)
                    second = _add_entry(block, columns >> 24 & 255, values[3], second, tile)
                else:
                    first = _add_entry(block, columns >> 8 & 255, values[1], first, tile)
                    first = _add_entry(block, columns >> 16 & 255, values[2], first, tile)
                    first = _add_entry(block, columns >> 24 & 255, values[3], first, tile)
                entry += 4
            while entry < end:
                keep_rolled()
                value = broadcast(block.values[entry], lanes)
                first = _add_entry(block, block.columns[entry], value, first, tile)
                entry += 1
            store_tile(block.sums, place, add_tiles(first, second) if has_two_sums else first)

    return accumulate


@inlined
def _add_entry(block: BlockSum, column: int, value: Vector, sums: Tile, tile: int) -> Tile:
    return add_scaled(sums, value, load_tile(block.panel, column * tile, sums))
