"""Dense products with a fixed matrix in which a few entries are trainable.

An eager call writes the values into the matrix just before each product, forward and backward, so
it is never copied. Nothing reads those entries without writing them first, so any number of forward
passes may precede a backward one. An operator in a graph may not write to its inputs, and patches a
copy instead, a block of rows at a time.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from maskgrad._torch import is_needed
from maskgrad.kernels.compressed import compress
from maskgrad.kernels.dense import blocks, torch_product
from maskgrad.kernels.forms import check_shape
from maskgrad.kernels.operators import Context, define_operator
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import as_dtype, is_autocast, working_dtype
from maskgrad.kernels.products import as_matrix, linear_gradients


def patched_product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Tensor,
    pattern: Pattern,
    *,
    transpose: bool,
) -> Tensor:
    """`x @ W.T + bias` if `transpose`, else `x @ W + bias`, where W is `matrix` with the values.

    `matrix` is contiguous.
    """
    if is_autocast(x):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    product = _patched_linear if transpose else _patched_matmul
    y = product(as_matrix(x), values, bias, matrix, pattern.data, pattern.data, *pattern.shape)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def patch_(matrix: Tensor, pattern: Pattern, values: Tensor) -> Tensor:
    """Write `values` to the pattern's entries of the contiguous `matrix`, and return it."""
    if matrix.is_meta:
        return matrix
    places = compress(pattern.data, *pattern.shape, matrix.device).places()
    return write_entries(matrix, places, values)


def write_entries(matrix: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """`patch_` for flat positions on the device of the matrix."""
    if matrix.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return write_entries(matrix, places, values)
    check_shape("values", values, places.shape)
    # Through `.data`, so that autograd still notices writes to the fixed entries, and only those.
    matrix.data.view(-1).scatter_(0, places, values.detach().to(matrix.dtype))
    return matrix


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
    """`x @ W.T + bias`. `positions` is a pattern's data in any form, and `places` is not read."""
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
    """`x @ W + bias`."""
    y, term = (
        x.new_zeros(len(x), columns, dtype=working_dtype(x.dtype)),
        x.new_empty(len(x), columns),
    )
    for part, block in _patched_blocks(x, values, matrix, positions):
        y += torch_product(x[:, part], block, None if part.start else as_dtype(bias, x.dtype), term)
    return y.to(x.dtype)


def _patched_blocks(
    x: Tensor, values: Tensor, matrix: Tensor, data: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of rows, each with a patched copy of them in the dtype of `x`."""
    rows, columns = matrix.shape
    compressed = compress(data, rows, columns, matrix.device)
    check_shape("values", values, (compressed.entries,))
    for part, block in blocks(rows, columns, x):
        entries = compressed.entries_of(part.start, len(block))
        offsets = compressed.places()[entries] - part.start * columns
        yield (
            part,
            write_entries(block.copy_(matrix[part]), offsets, values[entries].to(matrix.dtype)),
        )


def _patch_in_place(
    transpose: bool,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Tensor,
    _: Tensor,
    data: Tensor,
    rows: int,
    columns: int,
) -> Tensor:
    places = compress(data, rows, columns, matrix.device).places()
    weight = write_entries(matrix, places, values).to(x.dtype)
    weight = weight.T if transpose else weight
    return torch_product(x, weight, as_dtype(bias, x.dtype), x.new_empty(len(x), weight.shape[1]))


def _fake(
    transpose: bool, x: Tensor, values: Tensor, bias: Tensor | None, matrix: Tensor, *_: object
) -> Tensor:
    return x.new_empty(x.shape[0], matrix.shape[0 if transpose else 1])


def _save(
    ctx: Context,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor, int, int],
    output: Tensor,
) -> None:
    x, values, _, matrix, _, data, rows, columns = inputs
    ctx.sizes = rows, columns
    ctx.save_for_backward(x if values.requires_grad else None, values, matrix, data)


def _differentiate(transpose: bool, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, matrix, data = ctx.saved_tensors
    rows, columns = ctx.sizes
    grad_x = grad_values = grad_bias = None
    if is_needed(ctx, 0):
        adjoint = _patched_matmul if transpose else _patched_linear
        grad_x = adjoint(grad, values, None, matrix, data, data, rows, columns)
    if is_needed(ctx, 1):
        by_row, by_column = (grad, x) if transpose else (x, grad)
        entries = values.shape[0]
        grad_values = linear_gradients(by_row, by_column, None, data, rows, columns, entries)[1]
    if is_needed(ctx, 2):
        grad_bias = grad.sum(0, dtype=working_dtype(grad.dtype))
    return grad_x, grad_values, grad_bias, None, None, None, None, None


_patched_linear, _patched_matmul = (
    define_operator(
        compute,
        fake=partial(_fake, transpose),
        save=_save,
        backward=partial(_differentiate, transpose),
        eager=partial(_patch_in_place, transpose),
    )
    for compute, transpose in ((patched_linear, True), (patched_matmul, False))
)
