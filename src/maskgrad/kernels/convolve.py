"""The convolution operators on tensors with data: checks, precision, and the back end's call."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.backend import Registry
from maskgrad.kernels.compressed import CompressedRows, compress
from maskgrad.kernels.compute import check_device, refuse_count
from maskgrad.kernels.interfaces import Gradients
from maskgrad.kernels.pattern import check_shape
from maskgrad.kernels.precision import as_dtype, working_dtype
from maskgrad.kernels.window import Pair, Window, allocate_images, choose_format

Shape = tuple[int, ...]


class ConvolutionKernels(NamedTuple):
    """A back end. Its batches are not empty, and contiguous in one of the two memory formats.

    `serves` gets `(matrix, x or grad, window, the input's shape, is_backward, is_finite)`. The last
    is false once the dense back end has met inf or NaN, and hands the call on.
    """

    forward: Callable[[CompressedRows, Tensor, Tensor, Tensor | None, Window, bool], Tensor]
    """`(matrix, x, values, bias, window, channels_last)` gives the output in that format."""
    backward: Callable[
        [CompressedRows, Tensor, Tensor | None, Tensor | None, Window, Shape, bool], Gradients
    ]
    """`(matrix, grad, x, values, window, shape, channels_last)` gives the gradients.

    Each is None if its factor is. The input and its gradient have that shape and format.
    """


CONVOLUTION = Registry[ConvolutionKernels]()


def convolution(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    data: Tensor,
    rows: int,
    columns: int,
    window: Sequence[int],
    channels_last: bool,
) -> Tensor:
    """The 2-D convolution of a batch, in the dtype of `x`."""
    matrix, shape = compress(data, rows, columns, x.device), x.shape
    moves, size = _read_window(tuple(window), rows, columns, shape)
    dtype, result_dtype = _choose_dtype(x), x.dtype
    x = _prepare_images(x, dtype, channels_last)
    values = _prepare_vector("values", values, matrix.entries, x)
    if bias is not None:
        bias = _prepare_vector("bias", bias, rows, x)
    if not shape[0] or not matrix.entries:
        y = allocate_images(x, (shape[0], rows, *size), channels_last).zero_()
        return (y if bias is None else y.add_(bias[:, None, None])).to(result_dtype)
    backend = CONVOLUTION.choose(matrix, x, moves, shape, False, True)
    return as_dtype(backend.forward(matrix, x, values, bias, moves, channels_last), result_dtype)


def convolution_backward(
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
    """The gradient of the input if `values` is given, and that of the values if `x` is.

    The first has the dtype of `grad`, the second at least float32. One that was not asked for is an
    empty tensor.
    """
    matrix = compress(data, rows, columns, grad.device)
    if entries != matrix.entries:
        refuse_count(matrix.entries, entries)
    shape = (grad.shape[0], Window.unflatten(window).count_inputs(columns), height, width)
    moves, size = _read_window(tuple(window), rows, columns, shape)
    check_shape("the output gradient", grad, (shape[0], rows, *size))
    dtype, result_dtype = _choose_dtype(grad), grad.dtype
    grad = _prepare_images(grad, dtype, channels_last)
    if x is not None:
        check_shape("input", x, shape)
        check_device("input", x, grad)
        x = x.contiguous(memory_format=choose_format(channels_last))
        x = _prepare_images(x, dtype, channels_last)
    if values is not None:
        values = _prepare_vector("values", values, matrix.entries, grad)
    if not shape[0] or not matrix.entries or (x is None and values is None):
        grad_x = None if values is None else allocate_images(grad, shape, channels_last).zero_()
        grad_values = None if x is None else grad.new_zeros(matrix.entries)
    else:
        backend = CONVOLUTION.choose(matrix, grad, moves, shape, True, True)
        grad_x, grad_values = backend.backward(matrix, grad, x, values, moves, shape, channels_last)
    return (
        as_dtype(grad.new_empty(0) if grad_x is None else grad_x, result_dtype),
        as_dtype(grad.new_empty(0) if grad_values is None else grad_values, working_dtype(dtype)),
    )


@functools.lru_cache(maxsize=1024)
def _read_window(sizes: Shape, rows: int, columns: int, shape: Shape) -> tuple[Window, Pair]:
    """The window and the output's size. A damaged program must not send a kernel astray."""
    size, stride, padding, dilation, groups = window = Window.unflatten(sizes)
    if (
        min(*size, *stride, *dilation, groups) >= 1
        and min(padding) >= 0
        and not (rows % groups or columns % window.taps)
        and len(shape) == 4
        and shape[1] == window.count_inputs(columns)
        and min(*shape[2:], *(result := window.output_size(shape[2], shape[3]))) >= 1
    ):
        return window, result
    raise MaskError(
        f"An input of shape {tuple(shape)} does not fit a pattern of shape ({rows}, {columns}) and "
        f"{window}. Call maskgrad.kernels.convolution, which says why."
    )


def _choose_dtype(batch: Tensor) -> torch.dtype:
    """Accelerators have fast convolutions in half precision, which sum in float32 themselves."""
    return working_dtype(batch.dtype) if batch.is_cpu else batch.dtype


def _prepare_images(images: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if not (images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last)):
        images = images.contiguous(memory_format=choose_format(channels_last))
    return (
        images if images.dtype is dtype and not images.is_neg() else images.to(dtype).resolve_neg()
    )


def _prepare_vector(name: str, vector: Tensor, length: int, batch: Tensor) -> Tensor:
    # The usual case makes no call, which would be much of a small layer's time.
    is_plain = vector.is_cpu and batch.is_cpu and vector.is_contiguous() and not vector.is_neg()
    if is_plain and vector.dtype is batch.dtype and vector.shape == (length,):
        return vector
    check_shape(name, vector, (length,))
    check_device(name, vector, batch)
    return vector.to(batch.dtype).contiguous().resolve_neg()
