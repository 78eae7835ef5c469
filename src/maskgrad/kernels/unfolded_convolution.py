"""The back end of last resort: a linear product with the input's patches.

It serves batches with inf or NaN, which torch's convolution would multiply by the pruned zeros.
"""

import torch
from torch import Tensor

from maskgrad.kernels import compute
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.convolve import CONVOLUTION, ConvolutionKernels, Shape
from maskgrad.kernels.interfaces import Gradients
from maskgrad.kernels.window import Window, choose_format


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
) -> Tensor:
    y = compute.linear(_unfold(x, window), values, bias, *_join_groups(matrix, window))
    y = y.view(len(x), *window.output_size(*x.shape[2:]), matrix.rows).permute(0, 3, 1, 2)
    return y.contiguous(memory_format=choose_format(channels_last))


def _backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    window: Window,
    shape: Shape,
    channels_last: bool,
) -> Gradients:
    pixels = grad.permute(0, 2, 3, 1).reshape(-1, matrix.rows)
    patches = None if x is None else _unfold(x, window)
    terms, sampled = compute.linear_backward(pixels, patches, values, *_join_groups(matrix, window))
    grad_x = None
    if values is not None:
        size, stride, padding, dilation, _ = window
        terms = terms.unflatten(0, (len(grad), -1)).mT
        grad_x = torch.nn.functional.fold(terms, shape[2:], size, dilation, padding, stride)
        grad_x = grad_x.contiguous(memory_format=choose_format(channels_last))
    return grad_x, None if x is None else sampled


def _unfold(x: Tensor, window: Window) -> Tensor:
    size, stride, padding, dilation, _ = window
    return torch.nn.functional.unfold(x, size, dilation, padding, stride).mT.flatten(0, 1)


def _join_groups(matrix: CompressedRows, window: Window) -> tuple[Tensor, int, int]:
    """The positions and the shape of the pattern over the channels of all groups."""
    rows, width = matrix.entry_rows().long(), matrix.columns * window.groups
    first_columns = rows // (matrix.rows // window.groups) * matrix.columns
    return rows * width + first_columns + matrix.read_columns(torch.int64), matrix.rows, width


CONVOLUTION.register(ConvolutionKernels(_forward, _backward), stock=True)
