"""The operators of dense products with a fixed weight, in which a few entries are trainable.

An eager call writes the values into the weight just before each product, forward and backward, so
the weight is never copied. Every product writes those entries before it reads them, so any number
of forward passes may precede a backward pass. An operator in a graph must not write to its inputs,
so it patches a copy instead.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maskgrad.kernels.backends import convolve_dense, dense_gradients, row_blocks, torch_product
from maskgrad.kernels.formats import check_shape, compressed_rows
from maskgrad.kernels.ops.derivatives import Implementation, PatchedProduct
from maskgrad.kernels.ops.products import (
    SPARSE_CONVOLUTION,
    SPARSE_LINEAR,
    empty_input,
    empty_output,
)
from maskgrad.kernels.precision import as_dtype, working_dtype
from maskgrad.kernels.window import Geometry, Window


def write_values(weight: Tensor, values: Tensor, data: Tensor, rows: int, columns: int) -> Tensor:
    """Write `values` to the pattern's entries of the contiguous `weight`, and return it."""
    positions = compressed_rows(data, rows, columns, weight.device).cached_positions()
    return _write_at(weight, positions, values)


def _write_at(weight: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    if weight.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return _write_at(weight, positions, values)
    check_shape("values", values, positions.shape)
    # Through `.data`, so that autograd still notices writes to the fixed entries, and only those.
    weight.data.view(-1).scatter_(0, positions, values.detach().to(weight.dtype))
    return weight


def patched_linear(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Tensor,
    places: Tensor,
    positions: Tensor,
    rows: int,
    columns: int,
) -> Tensor:
    """Return `x @ W.T + bias`. `positions` is a pattern's data, and `places` is not read."""
    y, bias = x.new_empty(len(x), rows), as_dtype(bias, x.dtype)
    for part, block in _patched_blocks(x, values, matrix, positions):
        torch_product(x, block.T, None if bias is None else bias[part], y[:, part])
    return y


def patched_matmul(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Tensor,
    places: Tensor,
    positions: Tensor,
    rows: int,
    columns: int,
) -> Tensor:
    """Return `x @ W + bias`."""
    y = x.new_zeros(len(x), columns, dtype=working_dtype(x.dtype))
    term = x.new_empty(len(x), columns)
    for part, block in _patched_blocks(x, values, matrix, positions):
        y += torch_product(x[:, part], block, None if part.start else as_dtype(bias, x.dtype), term)
    return y.to(x.dtype)


def _patched_blocks(
    x: Tensor, values: Tensor, weight: Tensor, data: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield ranges of rows, each with a patched copy of those rows in the dtype of `x`."""
    rows, columns = weight.shape
    matrix = compressed_rows(data, rows, columns, weight.device)
    check_shape("values", values, (matrix.entries,))
    for part, block in row_blocks(rows, columns, x):
        entries = matrix.entries_of(part.start, len(block))
        offsets = matrix.cached_positions()[entries] - part.start * columns
        yield part, _write_at(block.copy_(weight[part]), offsets, values[entries].to(weight.dtype))


def _multiply_in_place(
    is_transposed: bool, x: Tensor, values: Tensor, bias: Tensor | None, weight: Tensor, *rest: Any
) -> Tensor:
    weight = write_values(weight, values, *rest[1:]).to(x.dtype)
    weight = weight if is_transposed else weight.T
    return torch_product(x, weight, as_dtype(bias, x.dtype), x.new_empty(len(x), weight.shape[1]))


def patched_conv(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    weight: Tensor,
    data: Tensor,
    rows: int,
    columns: int,
    window: Sequence[int],
    channels_last: bool,
    entries: int,
    height: int,
    width: int,
) -> Tensor:
    """Return the convolution of `x`."""
    sizes = (rows, columns, window, channels_last, entries, height, width)
    return _convolve_in_place(False, x, values, bias, weight.clone(), data, *sizes)


def patched_conv_transpose(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    weight: Tensor,
    data: Tensor,
    rows: int,
    columns: int,
    window: Sequence[int],
    channels_last: bool,
    entries: int,
    height: int,
    width: int,
) -> Tensor:
    """Return the gradient of `patched_conv`'s input, given its output's as `x`. It has no bias."""
    sizes = (rows, columns, window, channels_last, entries, height, width)
    return _convolve_in_place(True, x, values, bias, weight.clone(), data, *sizes)


def _convolve_in_place(
    is_transposed: bool, x: Tensor, values: Tensor, bias: Tensor | None, weight: Tensor, *rest: Any
) -> Tensor:
    data, rows, columns, sizes, channels_last, _, height, width = rest
    window = Window.unflatten(sizes)
    weight = write_values(weight, values, data, rows, columns)
    weight = weight.view(rows, -1, *window.kernel_size).to(x.dtype)
    geometry = Geometry(
        window, (len(x), window.count_inputs(columns), height, width), channels_last
    )
    if not is_transposed:
        return convolve_dense(x, weight, as_dtype(bias, x.dtype), geometry)
    grad_x, _ = dense_gradients(x, None, weight, geometry, needs_input=True)
    assert grad_x is not None
    return grad_x


def _linear_values_gradient(outputs: Tensor, inputs: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return SPARSE_LINEAR.gradients(outputs, inputs, None, *rest[1:], values.shape[0])[1]


def _conv_values_gradient(outputs: Tensor, inputs: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return SPARSE_CONVOLUTION.gradients(outputs, inputs, None, *rest)[1]


def _fake_conv(x: Tensor, *others: Any) -> Tensor:
    rows, _, window, channels_last = others[4:8]
    return empty_output(x, rows, window, channels_last)


PATCHED_LINEAR = PatchedProduct(
    Implementation(
        patched_linear,
        lambda x, *others: empty_output(x, others[-2]),
        partial(_multiply_in_place, False),
    ),
    Implementation(
        patched_matmul,
        lambda x, *others: empty_input(x, others[-1]),
        partial(_multiply_in_place, True),
    ),
    _linear_values_gradient,
    tensors=6,
)
PATCHED_CONVOLUTION = PatchedProduct(
    Implementation(patched_conv, _fake_conv, partial(_convolve_in_place, False)),
    Implementation(
        patched_conv_transpose,
        lambda x, *others: empty_input(x, *others[-6:]),
        partial(_convolve_in_place, True),
    ),
    _conv_values_gradient,
    tensors=5,
)
