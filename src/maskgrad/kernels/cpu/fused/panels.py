"""Copies the inputs of one tile of outputs into a panel, one block of columns at a time.

A tile is a run of neighbouring pixels of one image, or of tokens. The panel holds, for each column
of the weight, the inputs that the tile's outputs multiply it by. For a convolution this is a small
piece of the unfolded input, and padding becomes zeros here.
"""

from typing import NamedTuple

from numba import int32

from maskgrad.kernels.cpu.jit import (
    Pointer,
    advance,
    helper,
    inlined,
    keep_rolled,
    load,
    load_alternate,
    load_scattered,
    mask_lanes,
    prefetch,
    store,
    transpose_square,
)
from maskgrad.kernels.window import Window

_PREFETCH_CHANNELS = 8


class Axis2d(NamedTuple):
    """A convolution along its height or its width."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int


def describe_axes(window: Window, height: int, width: int) -> tuple[Axis2d, Axis2d]:
    """Describe both axes of a window that moves over an image of this size."""
    down, across = zip((height, width), window.output_size(height, width), *window[:4], strict=True)
    return Axis2d(*down), Axis2d(*across)


class TileInputs(NamedTuple):
    """Where the inputs of a tile are."""

    width: int  # Floats in the tile.
    taps: int
    plane: int  # Floats in one channel of the image.
    size: int  # Floats in the image.
    is_shifted: int  # Whether the pixels that one tap reads are neighbours in memory.
    stride: int  # Along a line of the image.


@helper
def locate_taps(down: Axis2d, across: Axis2d, first: int, width: int, tables: Pointer[int]) -> None:
    """Fill `tables` for the tile of `width` pixels that starts at the output pixel `first`.

    For each tap they hold the pixel that each lane reads, and then a mask that is -1 for real
    pixels and 0 for padding. After that comes, for each tap, the pixel of lane 0, padding or not.
    """
    taps = down.taps * across.taps
    shifts = advance(tables, 2 * taps * width)
    ys, xs = advance(shifts, taps), advance(shifts, taps + width)
    y, x = first // across.outputs, first % across.outputs
    for lane in range(width):
        ys[lane] = y * down.stride - down.padding
        xs[lane] = x * across.stride - across.padding
        x += 1
        if x == across.outputs:
            y, x = y + 1, 0
    height, line = int32(down.inputs), int32(across.inputs)
    for tap in range(taps):
        dy, dx = tap // across.taps * down.dilation, tap % across.taps * across.dilation
        pixels, mask = advance(tables, 2 * tap * width), advance(tables, (2 * tap + 1) * width)
        shifts[tap] = (ys[0] + dy) * line + xs[0] + dx
        for lane in range(width):
            row, column = int32(ys[lane] + dy), int32(xs[lane] + dx)
            is_real = (row >= 0) & (row < height) & (column >= 0) & (column < line)
            pixels[lane] = row * line + column if is_real else 0
            mask[lane] = -1 if is_real else 0


@helper
def pack_image(
    tile: TileInputs,
    image: Pointer[float],
    tables: Pointer[int],
    first_column: int,
    columns: int,
    panel: Pointer[float],
    lanes: int,
) -> None:
    """Fill the panel from a contiguous image, with the tables of `locate_taps`."""
    width, shifts = tile.width, advance(tables, 2 * tile.taps * tile.width)
    channel, tap = first_column // tile.taps * tile.plane, first_column % tile.taps
    ahead = _PREFETCH_CHANNELS * tile.plane
    for column in range(columns):
        pixels, target = advance(tables, 2 * tap * width), advance(panel, column * width)
        mask, start = advance(pixels, width), channel + shifts[tap]
        # Whole vectors also read the pixels that the mask then clears, so those must exist.
        if tile.is_shifted and start >= 0 and start + width <= tile.size:
            for at in range(0, width, lanes):
                keep_rolled()
                prefetch(image, start + at + ahead)
                store(target, at, mask_lanes(load(image, start + at, lanes), advance(mask, at)))
        else:
            for at in range(0, width, lanes):
                keep_rolled()
                prefetch(image, channel + pixels[at] + ahead)
                last = at + lanes - 1
                is_in_line = mask[at] & mask[last] and pixels[last] - pixels[at] == 2 * (lanes - 1)
                if tile.stride == 2 and is_in_line:
                    vector = load_alternate(image, channel + pixels[at], lanes)
                else:
                    vector = load_scattered(advance(image, channel), advance(pixels, at), lanes)
                store(target, at, mask_lanes(vector, advance(mask, at)))
        tap += 1
        if tap == tile.taps:
            channel, tap = channel + tile.plane, 0


@helper
def transpose(
    source: Pointer[float],
    source_stride: int,
    rows: int,
    columns: int,
    target: Pointer[float],
    target_stride: int,
    lanes: int,
) -> None:
    """Write the transpose of a `(rows, columns)` matrix to `target`."""
    whole_rows, whole_columns = rows - rows % lanes, columns - columns % lanes
    for row in range(0, whole_rows, lanes):
        for column in range(0, whole_columns, lanes):
            keep_rolled()
            square = advance(source, row * source_stride + column)
            flipped = advance(target, column * target_stride + row)
            transpose_square(square, source_stride, flipped, target_stride, lanes)
    for row in range(0 if whole_columns < columns else whole_rows, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            keep_rolled()
            target[column * target_stride + row] = source[row * source_stride + column]


@inlined
def pack_tokens(
    tokens: Pointer[float],
    features: int,
    count: int,
    columns: int,
    panel: Pointer[float],
    width: int,
    lanes: int,
) -> None:
    """Fill the panel from `count` tokens whose features are neighbours in memory."""
    transpose(tokens, features, count, columns, panel, width, lanes)
    for lane in range(count, width):
        for column in range(columns):
            keep_rolled()
            panel[column * width + lane] = 0.0
