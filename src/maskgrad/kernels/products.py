"""The sparse product and the sampled product, differentiable to any order.

`linear_gradients` is bilinear like `linear`, so the derivatives of each are made of these two.
"""

import torch
from torch import Tensor

from maskgrad._torch import is_needed, is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels import compute
from maskgrad.kernels.interfaces import Gradients, run_backward, run_forward
from maskgrad.kernels.operators import Context, define_operator, eager_function
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.repeats import CheckedOperands, remember

_WORK_WORTH_SKIPPING = 1 << 22


class _RepeatContext(Context):
    last: CheckedOperands


def linear(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None = None,
    *,
    transpose: bool = True,
) -> Tensor:
    """`x @ pattern.to_dense(values).T + bias`, for `x` with any leading dimensions.

    With `transpose=False` it is `x @ pattern.to_dense(values) + bias`.
    The result has the dtype of `x`, or autocast's. `values` and `bias` may have another, as with
    float32 values over a bf16 model, and their gradients are never rounded to that of `x`.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, linear
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> linear(torch.tensor([1.0, 10.0, 100.0]), torch.tensor([2.0, 3.0, 4.0]), pattern)
    tensor([ 20., 403.])
    """
    is_eager = transpose and not (torch.compiler.is_compiling() or is_transforming())
    if is_eager and (last := pattern.last_call) and last.fits(pattern.data, x, values, bias):
        batch = x if x.dim() == 2 else as_matrix(x)
        if torch.is_grad_enabled():
            y = _repeat_linear(batch, values, bias, pattern.data, last)
        else:
            y = run_forward(last.matrix, batch, values, bias)
        return y if batch is x else y.view(*x.shape[:-1], pattern.rows)
    outputs, inputs = pattern.shape if transpose else pattern.shape[::-1]
    batch, dtype = _as_batch("input", x, inputs), x.dtype
    if is_autocast(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        # The CPU computes in float32 anyway, so its input is not rounded first.
        batch = batch if x.is_cpu else batch.to(dtype)
    if dtype.is_complex or values.is_complex() or is_transforming():
        y = _multiply_by_indexing(batch, values, bias, pattern, transpose)
    elif transpose:
        y = _linear(batch, values, bias, pattern.data, outputs, inputs)
        if is_eager and type(y) is Tensor and 0 < y.shape[0] * len(pattern) <= _WORK_WORTH_SKIPPING:
            pattern.last_call = remember(pattern.data, outputs, inputs, x, values, bias)
    else:
        y = linear_gradients(batch, None, values, pattern.data, inputs, outputs, pattern.entries)[0]
        y = y if bias is None else y + bias
    if y.dtype != dtype and not y.is_complex():
        y = y.to(dtype)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], outputs)


def _multiply_by_indexing(
    batch: Tensor, values: Tensor, bias: Tensor | None, pattern: Pattern, transpose: bool
) -> Tensor:
    """For what the operators do not serve: complex numbers, and `torch.func`."""
    pattern.check_values(values)
    rows, columns = (axis.to(batch.device) for axis in pattern.coordinates())
    targets, sources = (rows, columns) if transpose else (columns, rows)
    terms, outputs = batch[:, sources] * values, pattern.rows if transpose else pattern.columns
    y = terms.new_zeros(batch.shape[0], outputs).index_add(1, targets, terms)
    return y if bias is None else y + bias


def sampled_product(x: Tensor, grad: Tensor, pattern: Pattern) -> Tensor:
    """The entries of `grad.T @ x.conj()` at the pattern: the gradient of `linear`'s values.

    The leading dimensions of `x` and `grad` are summed over. The result is at least float32.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, sampled_product
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> sampled_product(torch.tensor([1.0, 10.0, 100.0]), torch.tensor([2.0, 3.0]), pattern)
    tensor([ 20.,   3., 300.])
    """
    x = _as_batch("input", x, pattern.columns)
    grad = _as_batch("the output gradient", grad, pattern.rows)
    if x.is_complex() or grad.is_complex() or is_transforming():
        rows, columns = (axis.to(x.device) for axis in pattern.coordinates())
        return (grad[:, rows].to(working_dtype(grad.dtype)) * x[:, columns].conj()).sum(0)
    return linear_gradients(grad, x, None, pattern.data, *pattern.shape, pattern.entries)[1]


def as_matrix(tensor: Tensor) -> Tensor:
    """One row for each sample. It names no size, which a trace would record as a constant."""
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def _as_batch(name: str, tensor: Tensor, features: int) -> Tensor:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise MaskError(
            f"{name} is a sparse or nested tensor, but a sparse layer needs a dense one. Convert "
            "it with .to_dense() or .to_padded_tensor(0)."
        )
    if not tensor.dim() or tensor.shape[-1] != features:
        raise MaskError(
            f"{name} has shape {tuple(tensor.shape)}, but the layer needs (..., {features}). Put "
            "the features on the last axis."
        )
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise MaskError(
            f"{name} has dtype {tensor.dtype}, but the layer needs floating point. Convert it with "
            ".float()."
        )
    return tensor if tensor.dim() == 2 else as_matrix(tensor)


def _fake_linear(
    x: Tensor, values: Tensor, bias: Tensor | None, _: Tensor, rows: int, columns: int
) -> Tensor:
    # This also runs if any operand is on the meta device, where it must not invent a real result.
    for name, tensor in (("values", values), ("bias", bias)):
        if tensor is not None:
            compute.check_device(name, tensor, x)
    return x.new_empty(x.shape[0], rows)


def _save_linear(
    ctx: Context, inputs: tuple[Tensor, Tensor, Tensor | None, Tensor, int, int], output: Tensor
) -> None:
    x, values, _, data, rows, columns = inputs
    ctx.sizes = rows, columns, values.shape[0]
    # Each factor is needed only for the other's gradient.
    factors = x if values.requires_grad else None, values if x.requires_grad else None
    ctx.save_for_backward(*factors, data)


def _differentiate_linear(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, data = ctx.saved_tensors
    # Asking the engine takes as long as a small product. Traced sizes must not be compared.
    if type(grad) is Tensor and grad.shape[0] * ctx.sizes[2] > _WORK_WORTH_SKIPPING:
        x, values = x if is_needed(ctx, 1) else None, values if is_needed(ctx, 0) else None
    grad_x, grad_values = _pull_back(grad, x, values, data, ctx.sizes)
    grad_bias = None
    if ctx.needs_input_grad[2]:
        grad_bias = grad.sum(0, dtype=working_dtype(grad.dtype))
    return grad_x, grad_values, grad_bias, None, None, None


def _repeat_forward(
    ctx: _RepeatContext,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    data: Tensor,
    last: CheckedOperands,
) -> Tensor:
    ctx.last = last
    factors = x if values.requires_grad else None, values if x.requires_grad else None
    ctx.save_for_backward(*factors, data)
    return run_forward(last.matrix, x, values, bias)


def _repeat_backward(ctx: _RepeatContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, values, data), last = ctx.saved_tensors, ctx.last
    matrix = last.matrix
    if torch.is_grad_enabled() or not (last.gradient and last.gradient.fits(data, grad, x, values)):
        sizes = matrix.rows, matrix.columns, matrix.entries
        grad_x, grad_values = _pull_back(grad, x, values, data, sizes)
        if x is not None or values is not None:
            last.gradient = remember(data, matrix.rows, matrix.columns, grad, x, values)
    else:
        grad_x, grad_values = run_backward(matrix, grad, x, values)
    grad_bias = grad.sum(0, dtype=working_dtype(grad.dtype)) if ctx.needs_input_grad[2] else None
    return grad_x, grad_values, grad_bias, None, None


def _pull_back(
    grad: Tensor, x: Tensor | None, values: Tensor | None, data: Tensor, sizes: tuple[int, ...]
) -> Gradients:
    """`linear_gradients`, with None for what was not asked for."""
    if x is None and values is None:
        return None, None
    grad_x, grad_values = linear_gradients(grad, x, values, data, *sizes)
    return None if values is None else grad_x, None if x is None else grad_values


def _fake_gradients(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    data: Tensor,
    rows: int,
    columns: int,
    entries: int,
) -> tuple[Tensor, Tensor]:
    dtype = working_dtype(grad.dtype)
    return (
        grad.new_empty((0,) if values is None else (grad.shape[0], columns)),
        grad.new_empty(0 if x is None else entries, dtype=dtype),
    )


def _save_gradients(
    ctx: Context,
    inputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor, int, int, int],
    output: tuple[Tensor, Tensor],
) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.sizes = inputs[4:]
    ctx.set_materialize_grads(False)


def _differentiate_gradients(
    ctx: Context, like_x: Tensor | None, like_values: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad, x, values, data = ctx.saved_tensors
    rows, columns, _ = ctx.sizes
    like_x, like_values = None if values is None else like_x, None if x is None else like_values
    needs_grad, needs_x, needs_values = ctx.needs_input_grad[:3]
    grad_grad = None
    for batch, weights in ((like_x, values), (x, like_values)):
        if needs_grad and batch is not None and weights is not None:
            term = _linear(batch, weights, None, data, rows, columns)
            grad_grad = term if grad_grad is None else grad_grad + term
    grad_x, grad_values = _pull_back(
        grad, like_x if needs_values else None, like_values if needs_x else None, data, ctx.sizes
    )
    return grad_grad, grad_x, grad_values, None, None, None, None


_linear = define_operator(
    compute.linear, fake=_fake_linear, save=_save_linear, backward=_differentiate_linear
)
_repeat_linear = eager_function("SparseLinear", _repeat_forward, _repeat_backward)
linear_gradients = define_operator(
    compute.linear_gradients,
    fake=_fake_gradients,
    save=_save_gradients,
    backward=_differentiate_gradients,
)
