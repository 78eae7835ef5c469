"""The sparse convolution and its sampled weight gradient, differentiable to any order.

`convolution_backward` is bilinear like `convolution`, so the derivatives of each are made of these.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskgrad._torch import is_needed, is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels import convolve
from maskgrad.kernels.compute import check_device
from maskgrad.kernels.convolution_arguments import ConvolutionCall, Sizes, read_call
from maskgrad.kernels.interfaces import Gradients
from maskgrad.kernels.operators import Context, define_operator
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.window import Window, allocate_images


class LayerContext(Context):
    """The context of a convolution's operators; a type only."""

    layer: tuple[object, ...]  # The arguments of `convolution_backward` after its tensors.


def convolution(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None = None,
    *,
    kernel_size: Sequence[int],
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    """`conv1d` or `conv2d`, by the length of `kernel_size`, with a weight that has this pattern.

    The pattern is that of `weight.flatten(1)`. Dtypes are as in `linear`. The result has the memory
    format of `x`, unless `memory_format` names one.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, convolution
    >>> pattern = Pattern(torch.tensor([0, 2]), (1, 3))
    >>> x, values = torch.tensor([[1.0, 10.0, 100.0, 1000.0]]), torch.tensor([2.0, 3.0])
    >>> convolution(x, values, pattern, kernel_size=(3,))
    tensor([[ 302., 3020.]])
    """
    call = read_call(x, pattern, kernel_size, stride, padding, dilation, groups, memory_format)
    images, dtype = call.images, x.dtype
    if is_autocast(x):
        dtype = torch.get_autocast_dtype(x.device.type)
        # The CPU computes in float32 anyway, so its input is not rounded first.
        images = images if x.is_cpu else images.to(dtype)
    if x.is_complex() or values.is_complex() or is_transforming():
        return call.restore(convolve_plainly(call, pattern.to_dense(values), bias, dtype))
    layer = (pattern.data, pattern.rows, pattern.columns, call.window, call.channels_last)
    y = _convolution(images, values, bias, *layer)
    return call.restore(y if y.dtype == dtype else y.to(dtype))


def sampled_convolution(
    x: Tensor,
    grad: Tensor,
    pattern: Pattern,
    *,
    kernel_size: Sequence[int],
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `convolution`'s values, given that of its output. It is at least float32.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, sampled_convolution
    >>> pattern = Pattern(torch.tensor([0, 2]), (1, 3))
    >>> x, grad = torch.tensor([[1.0, 10.0, 100.0, 1000.0]]), torch.tensor([[2.0, 3.0]])
    >>> sampled_convolution(x, grad, pattern, kernel_size=(3,))
    tensor([  32., 3200.])
    """
    call = read_call(x, pattern, kernel_size, stride, padding, dilation, groups)
    images, window = call.images, Window.unflatten(call.window)
    shape = (images.shape[0], pattern.rows, *window.output_size(*images.shape[2:]))
    if grad.dim() != x.dim() or call.as_images(grad).shape != shape:
        expected = call.restore(torch.empty(shape, device="meta")).shape
        raise MaskError(
            f"The output gradient has shape {tuple(grad.shape)}, but the output has "
            f"{tuple(expected)}. Pass a tensor of that shape."
        )
    grad = call.as_images(grad)
    if x.is_complex() or grad.is_complex() or is_transforming():
        return _sample_densely(images, grad, pattern, window)
    layer = (pattern.data, pattern.rows, pattern.columns, call.window, call.channels_last)
    return convolution_backward(grad, images, None, *layer, len(pattern), *images.shape[2:])[1]


def convolve_plainly(
    call: ConvolutionCall, matrix: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """With a dense `matrix` and torch's own derivatives. A real result gets `dtype`."""
    window, common = (
        Window.unflatten(call.window),
        torch.promote_types(call.images.dtype, matrix.dtype),
    )
    weight = matrix.to(common).unflatten(1, (-1, *window.kernel_size))
    y = torch.nn.functional.conv2d(call.images.to(common), weight, None, *window[1:])
    y = y if bias is None else y + bias[:, None, None]
    return y if y.is_complex() else y.to(dtype)


def _sample_densely(x: Tensor, grad: Tensor, pattern: Pattern, window: Window) -> Tensor:
    dtype = working_dtype(torch.promote_types(x.dtype, grad.dtype))
    size, stride, padding, dilation, groups = window
    patches = torch.nn.functional.unfold(x.to(dtype).conj(), size, dilation, padding, stride)
    patches, grad = (each.unflatten(1, (groups, -1)) for each in (patches, grad.flatten(2)))
    dense = (grad.to(dtype) @ patches.mT).sum(0).flatten()
    return dense[pattern.positions.to(x.device)]


def _fake_convolution(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    data: Tensor,
    rows: int,
    columns: int,
    window: Sequence[int],
    channels_last: bool,
) -> Tensor:
    # This also runs if any operand is on the meta device, where it must not invent a real result.
    for name, tensor in (("values", values), ("bias", bias)):
        if tensor is not None:
            check_device(name, tensor, x)
    size = Window.unflatten(window).output_size(*x.shape[2:])
    return allocate_images(x, (x.shape[0], rows, *size), channels_last)


def _save_convolution(ctx: LayerContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, data, *layer = inputs
    ctx.layer = (*layer, values.shape[0], *x.shape[2:])
    # Each factor is needed only for the other's gradient.
    ctx.save_for_backward(
        x if values.requires_grad else None, values if x.requires_grad else None, data
    )


def _differentiate_convolution(ctx: LayerContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, data = ctx.saved_tensors
    x, values = x if is_needed(ctx, 1) else None, values if is_needed(ctx, 0) else None
    grad_bias = None
    if ctx.needs_input_grad[2]:
        grad_bias = grad.sum((0, 2, 3), dtype=working_dtype(grad.dtype))
    return *_pull_back(grad, x, values, (data, *ctx.layer)), grad_bias, *[None] * 5


def _pull_back(
    grad: Tensor, x: Tensor | None, values: Tensor | None, layer: tuple[object, ...]
) -> Gradients:
    """`convolution_backward`, with None for what was not asked for."""
    if x is None and values is None:
        return None, None
    grad_x, grad_values = convolution_backward(grad, x, values, *layer)
    return None if values is None else grad_x, None if x is None else grad_values


def _fake_backward(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    data: Tensor,
    rows: int,
    columns: int,
    window: Sequence[int],
    channels_last: bool,
    entries: int,
    height: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    shape = (grad.shape[0], Window.unflatten(window).count_inputs(columns), height, width)
    return (
        grad.new_empty(0) if values is None else allocate_images(grad, shape, channels_last),
        grad.new_empty(0 if x is None else entries, dtype=working_dtype(grad.dtype)),
    )


def _save_backward(
    ctx: LayerContext, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]
) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.layer = inputs[4:]
    ctx.set_materialize_grads(False)


def _differentiate_backward(
    ctx: LayerContext, like_x: Tensor | None, like_values: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad, x, values, data = ctx.saved_tensors
    like_x, like_values = None if values is None else like_x, None if x is None else like_values
    needs_grad, needs_x, needs_values = ctx.needs_input_grad[:3]
    grad_grad = None
    for images, weights in ((like_x, values), (x, like_values)):
        if needs_grad and images is not None and weights is not None:
            term = _convolution(images, weights, None, data, *ctx.layer[:4])
            grad_grad = term if grad_grad is None else grad_grad + term
    factors = like_x if needs_values else None, like_values if needs_x else None
    return grad_grad, *_pull_back(grad, *factors, (data, *ctx.layer)), *[None] * 8


_convolution = define_operator(
    convolve.convolution,
    fake=_fake_convolution,
    save=_save_convolution,
    backward=_differentiate_convolution,
)
convolution_backward = define_operator(
    convolve.convolution_backward,
    fake=_fake_backward,
    save=_save_backward,
    backward=_differentiate_backward,
)
