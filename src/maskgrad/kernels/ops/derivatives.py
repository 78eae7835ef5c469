"""The autograd formulas that all operators share. Each is differentiable to any order.

Every formula reads only the tensors and sizes that its forward pass saved.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from maskgrad._torch import is_needed
from maskgrad.kernels.backends import Gradients
from maskgrad.kernels.ops.registration import Context, define_operator
from maskgrad.kernels.precision import working_dtype

SMALL_PRODUCT = 1 << 22
"""Up to this many multiply-adds, the time spent in Python matters as much as the arithmetic."""


class Implementation(NamedTuple):
    """What `define_operator` needs besides the derivative."""

    compute: Callable[..., Any]
    fake: Callable[..., Any]
    eager: Callable[..., Any] | None = None

    def define(self, save: Callable[..., None], backward: Callable[..., Any]) -> Callable[..., Any]:
        """Register the operator, and return the function that calls it."""
        return define_operator(
            self.compute, fake=self.fake, eager=self.eager, save=save, backward=backward
        )


class SparseProduct:
    """The two operators of a product that is linear in its input and in its values.

    Attributes:
        forward: Takes `(x, values, bias, data, *sizes)`. Channels are on axis 1.
        gradients: Takes `(grad, x, values, data, *sizes, entries, *x.shape[2:])`, and returns the
            gradients of `x` and of `values`. It is linear in each operand too, so its own
            derivatives are made of these two operators.
    """

    def __init__(self, forward: Implementation, gradients: Implementation) -> None:
        self.forward = forward.define(self._save, self._backward)
        self.gradients = gradients.define(self._save_gradients, self._double_backward)

    def needed_gradients(
        self, grad: Tensor, x: Tensor | None, values: Tensor | None, *others: object
    ) -> Gradients:
        """Call `gradients`, and return None in place of a gradient whose factor is None."""
        if x is None and values is None:
            return None, None
        grad_x, grad_values = self.gradients(grad, x, values, *others)
        return None if values is None else grad_x, None if x is None else grad_values

    def _save(self, ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, values, _, data, *sizes = inputs
        ctx.sizes = (*sizes, values.shape[0], *x.shape[2:])
        save_factors(ctx, x, values, data)

    def _backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values, data = ctx.saved_tensors
        # `is_needed` takes as long as a small linear product. Traced sizes must not be compared.
        if grad.dim() > 2 or (type(grad) is Tensor and len(grad) * ctx.sizes[2] > SMALL_PRODUCT):
            x, values = x if is_needed(ctx, 1) else None, values if is_needed(ctx, 0) else None
        grad_x, grad_values = self.needed_gradients(grad, x, values, data, *ctx.sizes)
        return _pad(ctx, grad_x, grad_values, bias_gradient(ctx, grad))

    def _save_gradients(self, ctx: Context, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.sizes = inputs[4:]
        ctx.set_materialize_grads(False)

    def _double_backward(
        self, ctx: Context, grad_grad_x: Tensor | None, grad_grad_values: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        grad, x, values, data = ctx.saved_tensors
        grad_grad_x = None if values is None else grad_grad_x
        grad_grad_values = None if x is None else grad_grad_values
        needs_grad, needs_x, needs_values = ctx.needs_input_grad[:3]
        # Without the number of entries and the input's spatial sizes.
        forward_sizes = ctx.sizes[: 1 - grad.dim()]
        grad_grad = None
        for batch, weights in ((grad_grad_x, values), (x, grad_grad_values)):
            if needs_grad and batch is not None and weights is not None:
                term = self.forward(batch, weights, None, data, *forward_sizes)
                grad_grad = term if grad_grad is None else grad_grad + term
        factors = grad_grad_x if needs_values else None, grad_grad_values if needs_x else None
        return _pad(ctx, grad_grad, *self.needed_gradients(grad, *factors, data, *ctx.sizes))


class PatchedProduct:
    """The two operators of a dense product with a fixed weight, in which only the values train.

    Both take `(x, values, bias, weight, *others)`, where the first `tensors` arguments are tensors.
    Each gives the gradient of the other's input. `values_gradient` takes `(outputs, inputs,
    values, *others)`, where `outputs` has a channel for each row of the weight.
    """

    def __init__(
        self,
        forward: Implementation,
        transposed: Implementation,
        values_gradient: Callable[..., Tensor],
        tensors: int,
    ) -> None:
        self._values_gradient, self._tensors = values_gradient, tensors
        self.forward = forward.define(self._save, lambda ctx, g: self._backward(ctx, g, False))
        self.transposed = transposed.define(self._save, lambda ctx, g: self._backward(ctx, g, True))

    def _save(self, ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, values = inputs[:2]
        ctx.sizes = inputs[self._tensors :]
        ctx.save_for_backward(
            x if values.requires_grad else None, values, *inputs[3 : self._tensors]
        )

    def _backward(
        self, ctx: Context, grad: Tensor, is_transposed: bool
    ) -> tuple[Tensor | None, ...]:
        x, values, weight, *others = *ctx.saved_tensors, *ctx.sizes
        grad_x = grad_values = None
        if is_needed(ctx, 0):
            adjoint = self.forward if is_transposed else self.transposed
            grad_x = adjoint(grad, values, None, weight, *others)
        if is_needed(ctx, 1):
            outputs, inputs = (x, grad) if is_transposed else (grad, x)
            grad_values = self._values_gradient(outputs, inputs, values, *others)
        return _pad(ctx, grad_x, grad_values, bias_gradient(ctx, grad))


class LinearMap:
    """The two operators of a linear function of the values. Each is the other's derivative.

    Attributes:
        forward: Takes `(values, *index_tensors, rows, columns)`.
        adjoint: Takes `(grad, *index_tensors, rows, columns, entries)`.
    """

    def __init__(self, forward: Implementation, adjoint: Implementation) -> None:
        self.forward = forward.define(self._save_forward, self._backward_of_forward)
        self.adjoint = adjoint.define(self._save_adjoint, self._backward_of_adjoint)

    def _save_forward(self, ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:-2])
        ctx.sizes = (*inputs[-2:], inputs[0].shape[0])

    def _save_adjoint(self, ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:-3])
        ctx.sizes = inputs[-3:-1]

    def _backward_of_forward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _pad(ctx, self.adjoint(grad, *ctx.saved_tensors, *ctx.sizes))

    def _backward_of_adjoint(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _pad(ctx, self.forward(grad, *ctx.saved_tensors, *ctx.sizes))


def save_factors(ctx: Context, x: Tensor, values: Tensor, data: Tensor) -> None:
    """Save the pattern's data, and each factor only if the other one needs a gradient."""
    ctx.save_for_backward(
        x if values.requires_grad else None, values if x.requires_grad else None, data
    )


def bias_gradient(ctx: Context, grad: Tensor) -> Tensor | None:
    """Return the gradient of the bias, an operator's third input, if it needs one."""
    if not ctx.needs_input_grad[2]:
        return None
    return grad.sum(0 if grad.dim() == 2 else (0, 2, 3), dtype=working_dtype(grad.dtype))


def _pad(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """Append None for each further input."""
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))
