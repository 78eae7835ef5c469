"""The sizes, strides and memory format of a convolution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]
Shape = tuple[int, ...]


class Window(NamedTuple):
    """The arguments of a 2-D convolution. A 1-D one has a height of 1."""

    kernel_size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def taps(self) -> int:
        """The number of weights between one input channel and one output channel."""
        return self.kernel_size[0] * self.kernel_size[1]

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel is a linear layer's product with the same input pixel."""
        return self[:3] == ((1, 1), (1, 1), (0, 0))

    @property
    def skips_pixels(self) -> bool:
        """Whether the stride leaves out pixels at regular distances, which no tap reads."""
        return self.stride != (1, 1) and any(
            len({offset % step for offset in self.offsets(axis)}) < step
            for axis, step in enumerate(self.stride)
        )

    def count_inputs(self, columns: int) -> int:
        """Return the number of input channels of a pattern with this many columns."""
        return columns // self.taps * self.groups

    def output_size(self, height: int, width: int) -> Pair:
        """The height and width of the output."""
        size, stride, padding, dilation, _ = self
        return (
            (height + 2 * padding[0] - dilation[0] * (size[0] - 1) - 1) // stride[0] + 1,
            (width + 2 * padding[1] - dilation[1] * (size[1] - 1) - 1) // stride[1] + 1,
        )

    def offsets(self, axis: int) -> tuple[int, ...]:
        """Where each tap reads along an axis, relative to `stride` times the output's position."""
        taps = range(self.kernel_size[axis])
        return tuple(tap * self.dilation[axis] - self.padding[axis] for tap in taps)

    @staticmethod
    def unflatten(sizes: Sequence[int]) -> "Window":
        """Build a window from nine integers, the form in which operators take it."""
        height, width, down, across, top, left, gap_y, gap_x, groups = sizes
        return Window((height, width), (down, across), (top, left), (gap_y, gap_x), groups)


class Geometry(NamedTuple):
    """What a back end needs to know about a convolution besides its matrix."""

    window: Window
    shape: Shape  # Of the input.
    channels_last: bool  # The format of the output, and of the input's gradient.


def choose_format(channels_last: bool) -> torch.memory_format:
    """Turn an operator's flag into a memory format."""
    return torch.channels_last if channels_last else torch.contiguous_format


def is_like_channels_last(x: Tensor) -> bool:
    """True also for a slice of a channels-last tensor, but not if both formats fit, as in torch."""
    sample, channel, line, pixel = x.stride()
    return bool(0 < channel < pixel <= line <= sample) and not x.is_contiguous()


def allocate_batch(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Allocate an uninitialised batch with the dtype and device of `like`."""
    memory_format = choose_format(channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
