"""Dense products with a fixed matrix in which a few entries are trainable.

The values are written into the matrix just before each product, forward and backward, so it is
never copied. Nothing reads those entries without writing them first, which is why the operators
can pass for pure and why any number of forward passes may precede a backward one.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from maskgrad._torch import is_needed
from maskgrad.kernels.operators import define_operator
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.products import linear_backward


def patched_product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Tensor,
    places: Tensor,
    pattern: Pattern,
    *,
    transpose: bool,
) -> Tensor:
    """`x @ W.T + bias` if `transpose`, else `x @ W + bias`, where W is `matrix` with the values.

    `matrix` is contiguous, and `places` are the pattern's positions on its device.
    """
    if is_autocast(x):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    product = _patched_linear if transpose else _patched_matmul
    batch = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    y = product(batch, values, bias, matrix, places, pattern.data, *pattern.shape)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def patch_(matrix: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """Write `values` to the flat `places` of the contiguous `matrix`, and return it."""
    if matrix.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return patch_(matrix, places, values)
    # Through `.data`, so that autograd still notices writes to the fixed entries, and only those.
    matrix.data.view(-1).index_copy_(0, places, values.detach().to(matrix.dtype))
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
    return _affine(x, patch_(matrix, places, values).T, bias)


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
    return _affine(x, patch_(matrix, places, values), bias)


def _affine(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    matrix = matrix.to(x.dtype)
    # With `out=`, an autocast around the backward pass cannot change the dtype.
    y = x.new_empty(len(x), matrix.shape[1])
    if bias is None:
        return torch.mm(x, matrix, out=y)
    return torch.addmm(bias.to(x.dtype), x, matrix, out=y)


def _fake(transpose: bool, x: Tensor, *others: Any) -> Tensor:
    *_, rows, columns = others
    return x.new_empty(x.shape[0], rows if transpose else columns)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, matrix, places, positions, *ctx.shape = inputs
    ctx.save_for_backward(x if values.requires_grad else None, values, matrix, places, positions)


def _differentiate(transpose: bool, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, matrix, places, positions = ctx.saved_tensors
    pattern = (positions, *ctx.shape)
    grad_x = grad_values = grad_bias = None
    if is_needed(ctx, 0):
        adjoint = _patched_matmul if transpose else _patched_linear
        grad_x = adjoint(grad, values, None, matrix, places, *pattern)
    if is_needed(ctx, 1):
        by_row, by_column = (grad, x) if transpose else (x, grad)
        grad_values = linear_backward(by_row, by_column, None, *pattern)[1]
    if is_needed(ctx, 2):
        grad_bias = grad.sum(0, dtype=working_dtype(grad.dtype))
    return grad_x, grad_values, grad_bias, None, None, None, None, None


_patched_linear = define_operator(
    patched_linear, fake=partial(_fake, True), save=_save, backward=partial(_differentiate, True)
)
_patched_matmul = define_operator(
    patched_matmul, fake=partial(_fake, False), save=_save, backward=partial(_differentiate, False)
)
