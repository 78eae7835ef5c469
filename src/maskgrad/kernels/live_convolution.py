"""The back end for convolutions with many dead channels, which it leaves out, as `live` does."""

from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.convolve import CONVOLUTION, ConvolutionKernels, Shape
from maskgrad.kernels.interfaces import Gradients
from maskgrad.kernels.live import live_part
from maskgrad.kernels.window import Window, allocate_images

# In multiply-adds of a dense convolution: an entry in the sparse kernels, and copying an element.
_ENTRY_COST, _COPY_COST = 2, 80


def _serves(matrix: CompressedRows, batch: Tensor, window: Window, *_: object) -> bool:
    if window.groups > 1 or (live := live_part(matrix, window.taps)) is None:
        return False
    rows, columns, inner = live
    copied = (0 if rows is None else matrix.rows) + (0 if columns is None else len(columns))
    whole = min(matrix.rows * matrix.columns, matrix.entries * _ENTRY_COST)
    return inner.rows * inner.columns + _COPY_COST * copied < whole


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
) -> Tensor:
    rows, columns, inner = matrix.memo["live", window.taps]
    x, live_bias = _select(x, columns), bias if bias is None or rows is None else bias[rows]
    backend = CONVOLUTION.choose(inner, x, window, x.shape, False, True)
    y = backend.forward(inner, x, values, live_bias, window, channels_last)
    return y if rows is None else _place(y, rows, matrix.rows, bias, channels_last)


def _backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    window: Window,
    shape: Shape,
    channels_last: bool,
) -> Gradients:
    rows, columns, inner = matrix.memo["live", window.taps]
    grad, x = _select(grad, rows), None if x is None else _select(x, columns)
    live = (shape[0], window.count_inputs(inner.columns), *shape[2:])
    backend = CONVOLUTION.choose(inner, grad, window, live, True, True)
    grad_x, grad_values = backend.backward(inner, grad, x, values, window, live, channels_last)
    if grad_x is not None and columns is not None:
        grad_x = _place(grad_x, columns, shape[1], None, channels_last)
    return grad_x, grad_values


def _select(images: Tensor, channels: Tensor | None) -> Tensor:
    """Some channels, in the same memory format."""
    if channels is None:
        return images
    if images.is_contiguous():
        return images.index_select(1, channels)
    pixels = images.permute(0, 2, 3, 1)
    return pixels.gather(3, channels.expand(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)


def _place(
    images: Tensor, channels: Tensor, count: int, others: Tensor | None, channels_last: bool
) -> Tensor:
    """Undo `_select`. The channels that were left out get their value in `others`, or zero."""
    whole = allocate_images(images, (len(images), count, *images.shape[2:]), channels_last)
    whole = whole.zero_() if others is None else whole.copy_(others[:, None, None])
    if not channels_last:
        return whole.index_copy_(1, channels, images)
    pixels = images.permute(0, 2, 3, 1)
    whole.permute(0, 2, 3, 1).scatter_(3, channels.expand(pixels.shape), pixels)
    return whole


CONVOLUTION.register(
    ConvolutionKernels(_forward, _backward), serves=_serves, priority=100, stock=True
)
