"""A back end that convolves by a linear product with the unfolded input.

It serves batches with inf or NaN, which torch's convolution would multiply by the pruned zeros.
"""

import torch
from torch import Tensor

from maskgrad.kernels.backends.interfaces import (
    CONVOLUTION,
    Gradients,
    ProductKernels,
    run_backward,
    run_forward,
)
from maskgrad.kernels.formats import CompressedRows, from_data
from maskgrad.kernels.window import Geometry, Window, choose_format


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    window, _, channels_last = geometry
    y = run_forward(_join_groups(matrix, window.groups), _unfold(x, window), values, bias)
    y = y.view(len(x), *window.output_size(*x.shape[2:]), matrix.rows).permute(0, 3, 1, 2)
    return y.contiguous(memory_format=choose_format(channels_last))


def _backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    geometry: Geometry,
) -> Gradients:
    window, shape, channels_last = geometry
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
    """Return the block-diagonal pattern that has the input channels of all groups as columns."""
    if groups == 1:
        return matrix
    rows, width = matrix.entry_rows().long(), matrix.columns * groups
    positions = rows * width + rows // (matrix.rows // groups) * matrix.columns
    return from_data(
        positions + matrix.read_columns(torch.int64), matrix.rows, width, owns_data=True
    )


CONVOLUTION.register(ProductKernels(_forward, _backward), torch_only=True)
