"""The back end of last resort: a linear product with the input's patches.

It serves batches with inf or NaN, which torch's convolution would multiply by the pruned zeros.
"""

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows, from_data
from maskgrad.kernels.convolve import CONVOLUTION, ConvolutionKernels, Shape
from maskgrad.kernels.interfaces import Gradients, run_backward, run_forward
from maskgrad.kernels.window import Window, choose_format


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
) -> Tensor:
    y = run_forward(_join_groups(matrix, window.groups), _unfold(x, window), values, bias)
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
    pixels = grad.permute(0, 2, 3, 1).contiguous().view(-1, matrix.rows)
    patches = None if x is None else _unfold(x, window)
    terms, sampled = run_backward(_join_groups(matrix, window.groups), pixels, patches, values)
    if terms is None:
        return None, sampled
    size, stride, padding, dilation, _ = window
    terms = terms.unflatten(0, (len(grad), -1)).mT
    grad_x = torch.nn.functional.fold(terms, shape[2:], size, dilation, padding, stride)
    return grad_x.contiguous(memory_format=choose_format(channels_last)), sampled


def _unfold(x: Tensor, window: Window) -> Tensor:
    size, stride, padding, dilation, _ = window
    patches = torch.nn.functional.unfold(x, size, dilation, padding, stride)
    return patches.mT.contiguous().flatten(0, 1)


def _join_groups(matrix: CompressedRows, groups: int) -> CompressedRows:
    """The pattern over the channels of all groups."""
    if groups == 1:
        return matrix
    rows, width = matrix.entry_rows().long(), matrix.columns * groups
    positions = rows * width + rows // (matrix.rows // groups) * matrix.columns
    return from_data(positions + matrix.read_columns(torch.int64), matrix.rows, width, is_own=True)


CONVOLUTION.register(ConvolutionKernels(_forward, _backward), stock=True)
