"""Dense convolutions with a fixed weight in which a few entries are trainable.

As in `patched`, an eager call writes the values into the weight just before each product. The
operators themselves must leave their inputs alone, and so patch a copy.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maskgrad._torch import is_needed, is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels.compressed import compress
from maskgrad.kernels.convolution_arguments import Sizes, read_call
from maskgrad.kernels.convolutions import LayerContext, convolution_backward, convolve_plainly
from maskgrad.kernels.dense_convolution import convolve_dense, pull_back_dense
from maskgrad.kernels.operators import define_operator
from maskgrad.kernels.patched import write_entries
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import as_dtype, is_autocast, working_dtype
from maskgrad.kernels.window import Window, allocate_images


def patched_convolution(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    weight: Tensor,
    pattern: Pattern,
    *,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    """`conv1d` or `conv2d` with `weight` and the values in it; only those get a gradient.

    `weight` is contiguous, and the pattern is that of `weight.flatten(1)`.
    """
    if not weight.is_contiguous() or (len(weight), weight.shape[1:].numel()) != pattern.shape:
        raise MaskError(
            f"weight has shape {tuple(weight.shape)} and strides {weight.stride()}, but the "
            f"pattern needs a contiguous one that flattens to {pattern.shape}. Pass one."
        )
    if is_autocast(x):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    size = tuple(int(taps) for taps in weight.shape[2:])
    call = read_call(x, pattern, size, stride, padding, dilation, groups, memory_format)
    if x.is_complex() or weight.is_complex() or is_transforming():
        flat = (
            weight.detach()
            .flatten()
            .index_put((pattern.positions.to(x.device),), values.to(weight.dtype))
        )
        return call.restore(convolve_plainly(call, flat.view(pattern.shape), bias, x.dtype))
    layer = (*pattern.shape, call.window, call.channels_last, len(pattern), *call.images.shape[2:])
    return call.restore(_convolve(call.images, values, bias, weight, pattern.data, *layer))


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
    """The convolution of `x`."""
    layer = (rows, columns, window, channels_last, entries, height, width)
    return _patch_in_place(False, x, values, bias, weight.clone(), data, *layer)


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
    """The gradient of `patched_conv`'s input, where `x` is that of its output. It has no bias."""
    layer = (rows, columns, window, channels_last, entries, height, width)
    return _patch_in_place(True, x, values, bias, weight.clone(), data, *layer)


def _patch_in_place(
    is_transposed: bool,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    weight: Tensor,
    data: Tensor,
    *layer: Any,
) -> Tensor:
    rows, columns, sizes, channels_last, _, *extent = layer
    window = Window.unflatten(sizes)
    write_entries(weight, compress(data, rows, columns, weight.device).places(), values)
    weight = weight.view(rows, -1, *window.kernel_size).to(x.dtype)
    if not is_transposed:
        return convolve_dense(x, weight, as_dtype(bias, x.dtype), window, channels_last)
    shape = (len(x), window.count_inputs(columns), *extent)
    result, _ = pull_back_dense(x, None, weight, window, shape, channels_last, needs_input=True)
    assert result is not None
    return result


def _fake(is_transposed: bool, x: Tensor, *others: Any) -> Tensor:
    *_, rows, columns, window, channels_last, _, height, width = others
    moves = Window.unflatten(window)
    if is_transposed:
        shape = (moves.count_inputs(columns), height, width)
    else:
        shape = (rows, *moves.output_size(height, width))
    return allocate_images(x, (x.shape[0], *shape), channels_last)


def _save(ctx: LayerContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, weight, data, *layer = inputs
    ctx.layer = tuple(layer)
    ctx.save_for_backward(x if values.requires_grad else None, values, weight, data)


def _differentiate(
    is_transposed: bool, ctx: LayerContext, grad: Tensor
) -> tuple[Tensor | None, ...]:
    x, values, weight, data = ctx.saved_tensors
    grad_x = grad_values = grad_bias = None
    if is_needed(ctx, 0):
        adjoint = _convolve if is_transposed else _convolve_transposed
        grad_x = adjoint(grad, values, None, weight, data, *ctx.layer)
    if is_needed(ctx, 1):
        outputs, inputs = (x, grad) if is_transposed else (grad, x)
        grad_values = convolution_backward(outputs, inputs, None, data, *ctx.layer)[1]
    if is_needed(ctx, 2):
        grad_bias = grad.sum((0, 2, 3), dtype=working_dtype(grad.dtype))
    return grad_x, grad_values, grad_bias, *[None] * 9


_convolve, _convolve_transposed = (
    define_operator(
        compute,
        fake=partial(_fake, is_transposed),
        save=_save,
        eager=partial(_patch_in_place, is_transposed),
        backward=partial(_differentiate, is_transposed),
    )
    for compute, is_transposed in ((patched_conv, False), (patched_conv_transpose, True))
)
