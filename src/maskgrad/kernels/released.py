"""Operators that nothing calls any more, but that programs exported by release 0.1 may name.

They count the entries by the length of `positions`, which a bitmap does not allow.
"""

from torch import Tensor

from maskgrad.kernels.operators import define_alias
from maskgrad.kernels.products import linear_gradients
from maskgrad.kernels.rows import sum_rows_operator


def linear_backward(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    positions: Tensor,
    rows: int,
    columns: int,
) -> tuple[Tensor, Tensor]:
    """Now `linear_gradients`, which does not widen the gradient of the input."""
    pattern = (positions, rows, columns, positions.shape[0])
    grad_x, grad_values = linear_gradients(grad, x, values, *pattern)
    return grad_x.to(grad_values.dtype), grad_values


def scatter_rows(grad: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    """Now `sum_rows`."""
    return sum_rows_operator(grad, ids, positions, rows, columns, positions.shape[0])


define_alias(linear_backward)
define_alias(scatter_rows)
