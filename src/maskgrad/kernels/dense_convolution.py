"""The back end for any device and real dtype: torch's convolution with the expanded weight.

Channels without any connection are left out, where that saves more than selecting them costs.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.convolve import CONVOLUTION, ConvolutionKernels, Shape
from maskgrad.kernels.dense import from_dense, may_multiply_zeros, to_dense
from maskgrad.kernels.interfaces import Gradients
from maskgrad.kernels.precision import is_autocast
from maskgrad.kernels.window import Window, allocate_images, choose_format

SELECTION_COST = 100  # Of copying one element of a channel, in multiply-adds.


def convolve_dense(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, channels_last: bool
) -> Tensor:
    """Torch's convolution, in the dtype of its operands and the given memory format."""
    memory_format = choose_format(channels_last)
    with _without_autocast(x):
        y = torch.conv2d(x.contiguous(memory_format=memory_format), weight, bias, *window[1:])
    return y.contiguous(memory_format=memory_format)


def pull_back_dense(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    window: Window,
    shape: Shape,
    channels_last: bool,
    needs_input: bool,
) -> Gradients:
    """Torch's gradients: of the input if it is needed, and of the weight if there is an `x`."""
    _, stride, padding, dilation, groups = window
    # Without the weight's gradient, torch reads only the shape and the format of the input.
    images = allocate_images(grad, shape, channels_last) if x is None else x
    needs = (needs_input, x is not None, False)
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
        grad, images, weight, None, stride, padding, dilation, False, (0, 0), groups, needs
    )
    return (
        grad_x.contiguous(memory_format=choose_format(channels_last)) if needs_input else None,
        None if x is None else grad_weight,
    )


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    if is_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


class LiveChannels(NamedTuple):
    """The channels to compute with, or None for all, and the pattern among those."""

    inputs: Tensor | None
    outputs: Tensor | None
    matrix: CompressedRows


def find_live_channels(matrix: CompressedRows, window: Window) -> LiveChannels:
    """Which channels the dense product keeps."""
    if window.groups > 1 or matrix.density == 1:
        return LiveChannels(None, None, matrix)
    if (key := ("live channels", window.taps)) not in matrix.memo:
        matrix.memo[key] = _drop_dead_channels(matrix, window.taps)
    return matrix.memo[key] or LiveChannels(None, None, matrix)


def _drop_dead_channels(matrix: CompressedRows, taps: int) -> LiveChannels | None:
    counts, columns = matrix.starts.diff(), matrix.read_columns(matrix.starts.dtype)
    is_read = columns.bincount(minlength=matrix.columns).view(-1, taps).any(1)
    inputs: Tensor | None = is_read.nonzero()[:, 0]
    outputs: Tensor | None = counts.nonzero()[:, 0]
    assert inputs is not None and outputs is not None
    rows, width = len(outputs), len(inputs) * taps
    if (matrix.columns - width) * rows <= SELECTION_COST * len(inputs):
        inputs, width = None, matrix.columns
    else:
        columns = (is_read.cumsum(0) - 1)[columns // taps] * taps + columns % taps
    if (matrix.rows - rows) * width <= SELECTION_COST * matrix.rows:
        outputs = None
    else:
        counts = counts[outputs]
    if inputs is None and outputs is None:
        return None
    return LiveChannels(inputs, outputs, CompressedRows(counts, columns, width))


def _select(images: Tensor, channels: Tensor | None) -> Tensor:
    if channels is None:
        return images
    if images.is_contiguous():
        return images.index_select(1, channels)
    pixels = images.permute(0, 2, 3, 1)
    return pixels.gather(3, channels.expand(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)


def _spread(images: Tensor, channels: Tensor | None, count: int, channels_last: bool) -> Tensor:
    """Undo `_select`, with zeros in the other channels."""
    if channels is None:
        return images
    result = allocate_images(images, (len(images), count, *images.shape[2:]), channels_last).zero_()
    if not channels_last:
        return result.index_copy_(1, channels, images)
    pixels = images.permute(0, 2, 3, 1)
    result.permute(0, 2, 3, 1).scatter_(3, channels.expand(pixels.shape), pixels)
    return result


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
) -> Tensor:
    inputs, outputs, live = find_live_channels(matrix, window)
    weight = to_dense(live, values).view(live.rows, -1, *window.kernel_size)
    if outputs is None:
        return convolve_dense(_select(x, inputs), weight, bias, window, channels_last)
    y = convolve_dense(_select(x, inputs), weight, None, window, channels_last)
    y = _spread(y, outputs, matrix.rows, channels_last)
    return y if bias is None else y.add_(bias[:, None, None])


def _backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    window: Window,
    shape: Shape,
    channels_last: bool,
) -> Gradients:
    inputs, outputs, live = find_live_channels(matrix, window)
    weight = grad.new_empty(live.rows, live.columns) if values is None else to_dense(live, values)
    grad_x, grad_weight = pull_back_dense(
        _select(grad, outputs),
        None if x is None else _select(x, inputs),
        weight.view(live.rows, -1, *window.kernel_size),
        window,
        (shape[0], window.count_inputs(live.columns), *shape[2:]),
        channels_last,
        needs_input=values is not None,
    )
    return (
        None if grad_x is None else _spread(grad_x, inputs, shape[1], channels_last),
        None if grad_weight is None else from_dense(live, grad_weight.contiguous()),
    )


def _stays_finite(matrix: CompressedRows, batch: Tensor, *details: object) -> bool:
    return may_multiply_zeros(matrix, batch)


CONVOLUTION.register(
    ConvolutionKernels(_forward, _backward), serves=_stays_finite, priority=10, stock=True
)
