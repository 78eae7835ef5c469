"""A fast path for a small eager linear product whose operands are like those of the last call.

Checking the operands takes longer than such a product, so one guard replaces the checks.
"""

import torch
from torch import Tensor

from maskgrad._torch import make_guard, may_skip_dispatcher, write_stamp
from maskgrad.kernels.backends import run_backward, run_forward
from maskgrad.kernels.formats import compressed_rows
from maskgrad.kernels.ops.derivatives import bias_gradient, save_factors
from maskgrad.kernels.ops.products import SPARSE_LINEAR
from maskgrad.kernels.ops.registration import Context, eager_function


class CheckedOperands:
    """The shapes, strides and dtypes of a batch and two optional operands that passed the checks.

    Attributes:
        gradient: The same for the product's backward pass.
    """

    def __init__(self, data: Tensor, rows: int, columns: int, *operands: Tensor | None) -> None:
        self.matrix = compressed_rows(data, rows, columns, data.device)
        self.gradient: CheckedOperands | None = None
        self._stamp, self._missing = write_stamp(data), (operands[1] is None, operands[2] is None)
        self._guard = make_guard(*(tensor for tensor in operands if tensor is not None))

    def matches(
        self, data: Tensor, batch: Tensor, one: Tensor | None, other: Tensor | None
    ) -> bool:
        """Whether these operands are like the checked ones, and the pattern is unchanged."""
        if self._guard is None or (one is None, other is None) != self._missing:
            return False
        given = [tensor for tensor in (batch, one, other) if tensor is not None]
        return self._guard(*given) and write_stamp(data) == self._stamp

    def linear(self, x: Tensor, values: Tensor, bias: Tensor | None, data: Tensor) -> Tensor:
        """Compute the product of operands that match, without checking them."""
        if torch.is_grad_enabled():
            return _apply(x, values, bias, data, self)
        return run_forward(self.matrix, x, values, bias)


def remember_operands(
    data: Tensor, rows: int, columns: int, *operands: Tensor | None
) -> CheckedOperands | None:
    """Describe the operands of a finished product, or return None if they had to be converted."""
    if torch.is_autocast_enabled("cpu") or not may_skip_dispatcher(data, *operands):
        return None
    for tensor in (data, *operands):
        if tensor is not None and (
            tensor.is_neg() or not (tensor.is_cpu and tensor.is_contiguous())
        ):
            return None
    return CheckedOperands(data, rows, columns, *operands)


class _RepeatContext(Context):
    checked: CheckedOperands


def _forward(
    ctx: _RepeatContext,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    data: Tensor,
    checked: CheckedOperands,
) -> Tensor:
    ctx.checked = checked
    save_factors(ctx, x, values, data)
    return run_forward(checked.matrix, x, values, bias)


def _backward(ctx: _RepeatContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, values, data), checked = ctx.saved_tensors, ctx.checked
    matrix, last = checked.matrix, checked.gradient
    if last and not torch.is_grad_enabled() and last.matches(data, grad, x, values):
        grad_x, grad_values = run_backward(matrix, grad, x, values)
    else:
        pattern = data, matrix.rows, matrix.columns
        grad_x, grad_values = SPARSE_LINEAR.needed_gradients(
            grad, x, values, *pattern, matrix.entries
        )
        if x is not None or values is not None:
            checked.gradient = remember_operands(*pattern, grad, x, values)
    return grad_x, grad_values, bias_gradient(ctx, grad), None, None


_apply = eager_function("SparseLinear", _forward, _backward)
