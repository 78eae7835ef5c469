"""The back end for any device and real dtype: torch's convolution with the expanded weight."""

import functools

import torch
from torch import Tensor

from maskgrad.kernels.backends.dense import from_dense, to_dense, zeros_are_harmless
from maskgrad.kernels.backends.interfaces import CONVOLUTION, Gradients, ProductKernels
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.precision import is_autocast
from maskgrad.kernels.window import Geometry, Shape, Window, allocate_batch, choose_format

_FEW_CHANNELS = 16  # One cache line holds them, so checking all costs no more than one.


def convolve_dense(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Run torch's convolution in the dtype of its operands, even under autocast."""
    if is_autocast(x):
        with torch.autocast(x.device.type, enabled=False):
            return convolve_dense(x, weight, bias, geometry)
    window, _, channels_last = geometry
    y = torch.conv2d(
        x.contiguous(memory_format=_choose_working_format(x, weight, channels_last)),
        weight,
        bias,
        *window[1:],
    )
    return y.contiguous(memory_format=choose_format(channels_last))


def dense_gradients(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    geometry: Geometry,
    needs_input: bool,
) -> Gradients:
    """Return the gradient of the input if `needs_input`, and of the weight if `x` is given."""
    (_, stride, padding, dilation, groups), shape, channels_last = geometry
    working = _choose_working_format(grad, weight, channels_last)
    if x is None:
        # Torch then reads only the shape and the format of the input.
        images = allocate_batch(grad, shape, working == torch.channels_last)
    else:
        images = x.contiguous(memory_format=working)
    needs = (needs_input, x is not None, False)
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
        grad, images, weight, None, stride, padding, dilation, False, (0, 0), groups, needs
    )
    return (
        grad_x.contiguous(memory_format=choose_format(channels_last)) if needs_input else None,
        None if x is None else grad_weight,
    )


def _choose_working_format(
    batch: Tensor, weight: Tensor, channels_last: bool
) -> torch.memory_format:
    """Avoid channels-last for a small batch, which is quicker to convert than the weight."""
    is_small = batch.is_cpu and weight.shape[2:] != (1, 1) and 4 * batch.numel() < weight.numel()
    return choose_format(channels_last and not is_small)


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    weight = to_dense(matrix, values).view(matrix.rows, -1, *geometry.window.kernel_size)
    y = convolve_dense(x, weight, bias, geometry)
    if zeros_are_harmless(matrix, finiteness_probe(x, y, geometry)):
        return y
    backend = CONVOLUTION.choose(matrix, x, geometry, "forward", False)
    return backend.forward(matrix, x, values, bias, geometry)


def finiteness_probe(x: Tensor, y: Tensor, geometry: Geometry) -> Tensor:
    """Return a small tensor that holds inf or NaN if the input `x` of the convolution `y` does."""
    window, shape, channels_last = geometry
    if shape[1] <= _FEW_CHANNELS:
        return x
    return y[_covering_outputs(window, shape, y.shape[1], channels_last)]


@functools.lru_cache(maxsize=1024)
def _covering_outputs(
    window: Window, shape: Shape, rows: int, channels_last: bool
) -> tuple[slice, ...]:
    """Index a few outputs that together read every input, and so show any inf or NaN in it.

    Reading the whole input instead would take up to half as long as the convolution.
    """
    channels = slice(None, None, rows // window.groups)
    if window.groups == 1 or not channels_last:
        return slice(None), channels
    axes = zip(window.output_size(shape[2], shape[3]), *window[:4], strict=True)
    return slice(None), channels, *(_cover_axis(*axis) for axis in axes)


def _cover_axis(outputs: int, size: int, stride: int, padding: int, dilation: int) -> slice:
    """Choose outputs along one axis whose windows together cover the input."""
    step = max(size // stride, 1) if dilation == 1 else 1
    for first in range(min(padding // stride, step - 1, outputs - 1) + 1):
        # The last window may stop short of the padding's end by less than a stride.
        if (outputs - 1 - first) % step <= max(padding - stride + 1, 0) // stride:
            return slice(first, None, step)
    return slice(None)


def _backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    geometry: Geometry,
) -> Gradients:
    if values is None:
        weight = grad.new_empty(matrix.rows, matrix.columns)
    else:
        weight = to_dense(matrix, values)
    weight = weight.view(matrix.rows, -1, *geometry.window.kernel_size)
    needs_input = values is not None
    grad_x, dense = dense_gradients(grad, x, weight, geometry, needs_input)
    # One channel of a group reads all of the group's output gradient.
    if grad_x is None or zeros_are_harmless(matrix, grad_x[:, :: weight.shape[1]]):
        return grad_x, None if dense is None else from_dense(matrix, dense.contiguous())
    backend = CONVOLUTION.choose(matrix, grad, geometry, "backward", False)
    return backend.backward(matrix, grad, x, values, geometry)


def _serves(
    matrix: CompressedRows,
    batch: Tensor,
    geometry: Geometry,
    direction: str,
    is_finite: bool,
) -> bool:
    return is_finite


CONVOLUTION.register(
    ProductKernels(_forward, _backward), serves=_serves, priority=10, torch_only=True
)
