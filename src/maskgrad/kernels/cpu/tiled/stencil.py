"""Which pixels a walk reads and writes, and where a panel keeps them.

A walk always has a stride of 1. A strided convolution gets there by splitting its input into
*planes*, one for each remainder by the stride. Forward, each tap then reads one plane. Backward,
each plane of each input channel is a row of its own, with the taps that read it.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskgrad.kernels.cpu.tiled.panels import CHANNEL_RUN, Patches, Side, Sites
from maskgrad.kernels.window import Pair, Window

Integers = NDArray[np.int64]
LINE_FLOATS = 16
_NOWHERE = -(1 << 30)  # The position of a site that only fills a gap.


class Images(NamedTuple):
    """The shape and memory format of a batch."""

    samples: int
    channels: int
    height: int
    width: int
    is_channels_last: bool

    def with_sites(self, sites: Sites) -> Side:
        """Describe the batch for a kernel."""
        is_planar = not self.is_channels_last or self.channels == 1
        return Side(self.channels, self.height, self.width, is_planar, sites)


class Taps(NamedTuple):
    """Along one axis of a tensor, grid point `p` stands for the pixels `p * step + offsets`."""

    step: int
    offsets: tuple[int, ...]

    def fold(self) -> Pair:
        """How many planes the offsets fall into, and how many grid points they span."""
        span = max(self.offsets) // self.step - min(self.offsets) // self.step
        return len({offset % self.step for offset in self.offsets}), span

    def measure(self, patch: Integers) -> tuple[Integers, Integers]:
        """The planes, and the length of each, that a panel needs for patches of these lengths."""
        (planes, span), distinct = self.fold(), len(set(self.offsets))
        # Taps that lie far apart get a plane each, which leaves out the pixels between them.
        is_apart = distinct * patch < planes * (patch + span)
        return np.where(is_apart, distinct, planes), np.where(is_apart, patch, patch + span)

    def lay_out(self, patch: int) -> tuple[Integers, Integers, Integers]:
        """The pixel at each (plane, position), and the plane and position of each offset."""
        offsets, length = np.array(self.offsets), int(self.measure(np.array(patch))[1])
        shifts = (offsets // self.step - offsets.min() // self.step) * (length > patch)
        starts, planes = np.unique(offsets - shifts * self.step, return_inverse=True)
        return starts[:, None] + np.arange(length) * self.step, planes, shifts


class Stencil(NamedTuple):
    """A product's geometry. Columns belong to the `gathered` tensor and rows to the `paired`."""

    grid: Pair
    gathered: Images
    gathered_axes: tuple[Taps, Taps]  # With an offset for each tap.
    paired: Images
    paired_axes: tuple[Taps, Taps]  # With an offset for each of a channel's rows.

    @property
    def taps(self) -> int:
        """Columns for each gathered channel."""
        return len(self.gathered_axes[0].offsets) * len(self.gathered_axes[1].offsets)

    @property
    def channel_rows(self) -> int:
        """Rows for each paired channel."""
        return len(self.paired_axes[0].offsets) * len(self.paired_axes[1].offsets)

    def cut(self, height: int, width: int) -> Patches:
        """Cut the grid into patches of this size."""
        across = divide_up(self.grid[1], width)
        each = divide_up(self.grid[0], height) * across
        # Patches at one place in their samples meet the padding together, which keeps runs long.
        return Patches(self.paired.samples, each, self.taps == 1, across, height, width)


def make_stencil(window: Window, inputs: Images, outputs: Images, is_transposed: bool) -> Stencil:
    """The geometry of a convolution, or of the product with its transposed pattern."""
    if window.is_pointwise:
        # One long line of pixels can be cut anywhere.
        merged = inputs.samples if inputs.is_channels_last and outputs.is_channels_last else 1
        line = {"height": 1, "width": merged * inputs.height * inputs.width}
        line["samples"] = inputs.samples // merged
        inputs, outputs = (
            Images(channels=images.channels, is_channels_last=images.is_channels_last, **line)
            for images in (inputs, outputs)
        )
    down, across = (Taps(window.stride[axis], window.offsets(axis)) for axis in (0, 1))
    if not is_transposed:
        single = Taps(1, (0,))
        grid = outputs.height, outputs.width
        return Stencil(grid, inputs, (down, across), outputs, (single, single))
    grid = divide_up(inputs.height, down.step), divide_up(inputs.width, across.step)
    taps, planes = zip(_reverse(down), _reverse(across), strict=True)
    return Stencil(grid, outputs, (taps[0], taps[1]), inputs, (planes[0], planes[1]))


def _reverse(axis: Taps) -> tuple[Taps, Taps]:
    taps = tuple(-(offset // axis.step) for offset in axis.offsets)
    remainders = tuple(sorted({offset % axis.step for offset in axis.offsets}))
    return Taps(1, taps), Taps(axis.step, remainders)


def find_tap_planes(window: Window) -> tuple[int, ...]:
    """Which plane of its input channel each tap reads."""
    down, across = (
        np.unique(np.array(window.offsets(axis)) % window.stride[axis], return_inverse=True)[1]
        for axis in (0, 1)
    )
    return tuple((down[:, None] * (across.max() + 1) + across).ravel().tolist())


def count_tiles(height: Integers, width: Integers, pitch: Integers, vectors: Integers) -> Integers:
    """Count a patch's tiles: line by line, or straight through the gaps if that takes fewer."""
    return np.minimum(-(-((height - 1) * pitch + width) // vectors), height * -(-width // vectors))


class PanelLayout(NamedTuple):
    """Where a panel keeps each pixel. These tables do not depend on the images' size."""

    gathered: Sites
    paired: Sites
    tile_starts: Tensor
    tile_pitch: int
    offsets: Tensor | None


@functools.lru_cache(maxsize=256)
def lay_out_panel(
    gathered_axes: tuple[Taps, Taps],
    paired_axes: tuple[Taps, Taps],
    channels: int,
    held_channels: int,
    patch: Pair,
    vectors: int,
    lanes: int,
) -> PanelLayout:
    """Place a patch of `channels` in a panel, and the tiles of `held_channels` in a buffer."""
    height, width = patch
    ys, planes_y, shifts_y = gathered_axes[0].lay_out(height)
    xs, planes_x, shifts_x = gathered_axes[1].lay_out(width)
    line, plane = xs.shape[1], ys.shape[1] * xs.shape[1]
    points = np.arange(height)[:, None] * line + np.arange(width)
    starts = np.arange(0, points.max() + 1, vectors)
    if len(starts) > count_tiles(*map(np.array, (height, width, line, vectors))):
        starts = points[:, ::vectors].ravel()

    taps = (planes_y[:, None] * len(xs) + planes_x) * plane + shifts_y[:, None] * line + shifts_x
    places = np.arange(len(ys) * len(xs) * plane).reshape(len(ys), len(xs), -1, line)
    # The last tile may reach past the patch, where it must not meet another channel's NaN.
    length = max(places.size, int(taps.max() + starts[-1]) + vectors)
    pitch = length * lanes if length == vectors else _odd_lines(length * lanes)
    sites = (ys[:, None, :, None], xs[:, None, :], places * lanes)
    gaps = np.arange(places.size, length) * lanes
    gathered = _list_sites(gathered_axes, sites, gaps, pitch)
    offsets = None
    if taps.size > 1:
        offsets = as_indices(np.arange(channels)[:, None] * pitch + taps.ravel() * lanes)

    # The other side is kept tile by tile, so that a walk finds its rows next to each other.
    ys, xs = paired_axes[0].lay_out(height)[0], paired_axes[1].lay_out(width)[0]
    tile, row_pitch = vectors * lanes, len(ys) * len(xs) * vectors * lanes
    tile_pitch = _odd_lines(held_channels * row_pitch)
    slots = np.arange(len(starts))[:, None] * tile_pitch + np.arange(vectors) * lanes
    is_used = np.isin(starts[:, None] + np.arange(vectors), points)
    rows = np.arange(len(ys) * len(xs)).reshape(len(ys), len(xs), 1, 1) * tile
    sites = (ys[:, None, :, None], xs[:, None, :], rows + slots[is_used].reshape(patch))
    paired = _list_sites(paired_axes, sites, rows + slots[~is_used], row_pitch)

    return PanelLayout(gathered, paired, as_indices(starts * lanes), tile_pitch, offsets)


def _list_sites(
    axes: tuple[Taps, Taps], sites: tuple[Integers, Integers, Integers], gaps: Integers, pitch: int
) -> Sites:
    ys, xs, places = (array.ravel() for array in np.broadcast_arrays(*sites))
    order, nowhere = np.lexsort((xs, ys)), np.full(gaps.size, _NOWHERE)
    return Sites(
        step_y=axes[0].step,
        step_x=axes[1].step,
        length=len(order) + gaps.size,
        y=as_indices(np.append(ys[order], nowhere)),
        x=as_indices(np.append(xs[order], nowhere)),
        places=as_indices(np.append(places[order], gaps)),
        pitch=pitch,
        channel_places=as_indices(np.arange(CHANNEL_RUN) * pitch),
    )


def _odd_lines(floats: int) -> int:
    """Round up to an odd number of cache lines, so that multiples use all cache sets."""
    return (divide_up(floats, LINE_FLOATS) | 1) * LINE_FLOATS


def as_indices(array: Integers) -> Tensor:
    """Convert an array to a flat int32 tensor, as the kernels read it."""
    return torch.from_numpy(array.astype(np.int32).ravel())


def divide_up(count: int, size: int) -> int:
    """Divide, rounding up."""
    return -(-count // size)
