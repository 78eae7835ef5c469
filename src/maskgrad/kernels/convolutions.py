"""Convolutions with a sparse weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskgrad._torch import is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels.convolution_arguments import ConvolutionCall, Sizes, read_call
from maskgrad.kernels.ops import PATCHED_CONVOLUTION, SPARSE_CONVOLUTION, is_exporting_onnx
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.window import Window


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
    if x.is_complex() or values.is_complex() or is_transforming() or is_exporting_onnx():
        return call.restore(_convolve_with_torch(call, pattern.to_dense(values), bias, dtype))
    layer = (pattern.data, pattern.rows, pattern.columns, call.window, call.channels_last)
    y = SPARSE_CONVOLUTION.forward(images, values, bias, *layer)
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
    sizes = (len(pattern), *images.shape[2:])
    return SPARSE_CONVOLUTION.gradients(grad, images, None, *layer, *sizes)[1]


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
        return call.restore(_convolve_with_torch(call, flat.view(pattern.shape), bias, x.dtype))
    layer = (*pattern.shape, call.window, call.channels_last, len(pattern), *call.images.shape[2:])
    y = PATCHED_CONVOLUTION.forward(call.images, values, bias, weight, pattern.data, *layer)
    return call.restore(y)


def _convolve_with_torch(
    call: ConvolutionCall, matrix: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Convolve with a dense `matrix`, so that torch differentiates. A real result gets `dtype`."""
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
