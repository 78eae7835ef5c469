"""Checks a convolution's arguments, and puts them in the one form that the operators take."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskgrad._torch import may_skip_dispatcher
from maskgrad.errors import MaskError
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.window import Pair, Window, is_like_channels_last

Sizes = int | Sequence[int]
_INTEGERS = (int, np.integer)


class ConvolutionCall(NamedTuple):
    """A call as a 2-D convolution of a batch."""

    images: Tensor
    window: tuple[int, ...]  # As `Window.unflatten` takes it.
    channels_last: bool  # The format of the output.
    rank: int
    is_batched: bool

    def as_images(self, tensor: Tensor) -> Tensor:
        """Add the batch and height axes that the caller's input did not have."""
        return _as_images(tensor, self.rank, self.is_batched)

    def restore(self, images: Tensor) -> Tensor:
        """Drop the axes that the caller's input did not have."""
        images = images if self.rank == 2 else images.squeeze(2)
        return images if self.is_batched else images.squeeze(0)


def read_call(
    x: Tensor,
    pattern: Pattern,
    kernel_size: Sequence[int],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    memory_format: torch.memory_format = torch.preserve_format,
) -> ConvolutionCall:
    """Check the arguments, and describe the call as a 2-D convolution of a batch."""
    if x.is_nested or x.layout != torch.strided:
        raise MaskError(
            "input is a sparse or nested tensor, but a sparse convolution needs a dense one. "
            "Convert it with .to_dense() or .to_padded_tensor(0)."
        )
    arguments = (x.shape, x.dtype, pattern.shape, kernel_size, stride, padding, dilation, groups)
    # The checks would be much of a small layer's time. Traced sizes and lists cannot be hashed.
    is_plain = may_skip_dispatcher(x) and list not in map(type, arguments)
    window, rank, extra = (_read_sizes_cached if is_plain else _read_sizes)(*arguments)
    axes = x.dim()
    if memory_format == torch.preserve_format:
        channels_last = axes == 4 and is_like_channels_last(x)
    else:
        channels_last = axes == 4 and memory_format == torch.channels_last
    is_batched = axes == rank + 2
    images = x if axes == 4 else _as_images(x, rank, is_batched)
    if extra != (0, 0):
        images = torch.nn.functional.pad(images, (0, extra[1], 0, extra[0]))
    return ConvolutionCall(images, window, channels_last, rank, is_batched)


def _read_sizes(
    shape: Sequence[int],
    dtype: torch.dtype,
    pattern_shape: Pair,
    kernel_size: Sequence[int],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> tuple[tuple[int, ...], int, Pair]:
    """Return the window, the number of spatial axes, and the extra padding at their ends."""
    rank = len(kernel_size) if isinstance(kernel_size, (tuple, list)) else 0
    if rank not in (1, 2):
        raise MaskError(
            f"kernel_size is {kernel_size!r}, but it must have a size for each of one or two "
            "spatial axes. Pass a tuple, such as (3,) or (3, 3)."
        )
    size = _as_pair("kernel_size", kernel_size, rank, 1)
    steps, gaps = _as_pair("stride", stride, rank, 1), _as_pair("dilation", dilation, rank, 1)
    (rows, columns), taps = pattern_shape, size[0] * size[1]
    if not isinstance(groups, _INTEGERS) or groups < 1 or rows % groups or columns % taps:
        raise MaskError(
            f"The pattern has shape {pattern_shape}, which does not fit groups={groups!r} and "
            f"kernel_size={tuple(kernel_size)}. It must be (out_channels, in_channels / groups * "
            "the kernel's elements), with out_channels a multiple of groups."
        )
    _check_input(shape, dtype, columns // taps * groups, rank)

    margins = extra = (0, 0)
    if not isinstance(padding, str):
        margins = _as_pair("padding", padding, rank, 0)
    elif padding == "same" and steps == (1, 1):
        down, across = gaps[0] * (size[0] - 1), gaps[1] * (size[1] - 1)
        margins, extra = (down // 2, across // 2), (down % 2, across % 2)
    elif padding != "valid":
        raise MaskError(
            f"padding is {padding!r} with a stride of {stride}. Pass numbers, 'valid', or 'same' "
            "with a stride of 1."
        )
    height, width = shape[-2] if rank == 2 else 1, shape[-1]
    result = Window(size, steps, margins, gaps).output_size(height + extra[0], width + extra[1])
    if result[0] < 1 or result[1] < 1 or height < 1 or width < 1:
        raise MaskError(
            f"input has shape {tuple(shape)}, which is too small for kernel_size="
            f"{tuple(kernel_size)} with dilation={dilation} and padding={padding!r}. Pass a larger "
            "input, or pad it more."
        )
    return (*size, *steps, *margins, *gaps, int(groups)), rank, extra


_read_sizes_cached: Callable[..., tuple[tuple[int, ...], int, Pair]]
_read_sizes_cached = functools.lru_cache(maxsize=1024)(_read_sizes)


def _as_images(tensor: Tensor, rank: int, is_batched: bool) -> Tensor:
    tensor = tensor if is_batched else tensor.unsqueeze(0)
    return tensor if rank == 2 else tensor.unsqueeze(2)


def _as_pair(name: str, value: Sizes, rank: int, least: int) -> Pair:
    sizes = (value,) if isinstance(value, _INTEGERS) else value
    if isinstance(sizes, (tuple, list)) and len(sizes) in (1, rank):
        # The least value is also the one that leaves a 1-D convolution's height alone.
        height, width = sizes[0] if rank == 2 else least, sizes[-1]
        if all(isinstance(size, _INTEGERS) and size >= least for size in (height, width)):
            return int(height), int(width)
    raise MaskError(
        f"{name} is {value!r}, but a {rank}-D convolution needs an integer of at least {least} for "
        "each spatial axis. Pass one, or a tuple of them."
    )


def _check_input(shape: Sequence[int], dtype: torch.dtype, channels: int, rank: int) -> None:
    if len(shape) not in (rank + 1, rank + 2) or shape[-rank - 1] != channels:
        axes = f"{channels}, {'length' if rank == 1 else 'height, width'}"
        raise MaskError(
            f"input has shape {tuple(shape)}, but the convolution needs (batch, {axes}) or "
            f"({axes}). Put the channels before the spatial axes."
        )
    if not (dtype.is_floating_point or dtype.is_complex):
        raise MaskError(
            f"input has dtype {dtype}, but the convolution needs floating point. Convert it with "
            ".float()."
        )
