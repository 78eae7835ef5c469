"""The operators of the sparse linear product and of the sparse convolution.

Their arguments `positions` and `data` are a pattern's data, in either form.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.backends import run_backward, run_forward
from maskgrad.kernels.formats import CompressedRows, check_shape, compressed_rows
from maskgrad.kernels.ops.checks import check_device, check_entries, prepare
from maskgrad.kernels.ops.derivatives import Implementation, SparseProduct
from maskgrad.kernels.precision import as_dtype, working_dtype
from maskgrad.kernels.window import Geometry, Shape, Window, allocate_batch, choose_format


def linear(
    x: Tensor, values: Tensor, bias: Tensor | None, positions: Tensor, rows: int, columns: int
) -> Tensor:
    """Return `x @ matrix.T + bias`, in the dtype of `x`."""
    matrix, samples = compressed_rows(positions, rows, columns, x.device), x.shape[0]
    return _forward(matrix, x, values, bias, (samples, columns), (samples, rows))


def linear_gradients(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    data: Tensor,
    rows: int,
    columns: int,
    entries: int,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `linear`'s input and values. See `_gradients`."""
    matrix, samples = compressed_rows(data, rows, columns, grad.device), grad.shape[0]
    return _gradients(matrix, grad, x, values, entries, (samples, columns), (samples, rows))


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
    """Return the 2-D convolution of a batch, in the dtype of `x`."""
    matrix = compressed_rows(data, rows, columns, x.device)
    geometry, outputs = _check_geometry(tuple(window), rows, columns, x.shape, channels_last)
    return _forward(matrix, x, values, bias, geometry.shape, outputs, geometry)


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
    """Return the gradients of `convolution`'s input and values. See `_gradients`."""
    matrix = compressed_rows(data, rows, columns, grad.device)
    inputs = (grad.shape[0], Window.unflatten(window).count_inputs(columns), height, width)
    geometry, outputs = _check_geometry(tuple(window), rows, columns, inputs, channels_last)
    if x is not None:
        # The back ends expect the input in the format of its gradient.
        check_shape("input", x, inputs)
        x = x.contiguous(memory_format=choose_format(channels_last))
    return _gradients(matrix, grad, x, values, entries, inputs, outputs, geometry)


def _forward(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    input_shape: Shape,
    output_shape: Shape,
    *geometry: Geometry,
) -> Tensor:
    channels_last = bool(geometry) and geometry[0].channels_last
    x = prepare("input", x, input_shape, x, channels_last)
    values = prepare("values", values, (matrix.entries,), x)
    if bias is not None:
        bias = prepare("bias", bias, (matrix.rows,), x)
    if input_shape[0] and matrix.entries:
        return run_forward(matrix, x, values, bias, *geometry)
    y = allocate_batch(x, output_shape, channels_last).zero_()
    if bias is not None:
        y.movedim(1, -1).add_(bias)
    return y


def _gradients(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    entries: int,
    input_shape: Shape,
    output_shape: Shape,
    *geometry: Geometry,
) -> tuple[Tensor, Tensor]:
    """Return the input's gradient if `values` is given, and the values' gradient if `x` is.

    The first has the dtype of `grad`, and the second at least float32. An operator cannot return
    None, so a gradient that was not asked for is an empty tensor.
    """
    check_entries(matrix, entries)
    channels_last, dtype = bool(geometry) and geometry[0].channels_last, working_dtype(grad.dtype)
    grad = prepare("the output gradient", grad, output_shape, grad, channels_last)
    if x is not None:
        x = prepare("input", x, input_shape, grad, channels_last)
    if values is not None:
        values = prepare("values", values, (entries,), grad)
    if input_shape[0] and entries and not (x is None and values is None):
        grad_x, grad_values = run_backward(matrix, grad, x, values, *geometry)
    else:
        grad_x = (
            None if values is None else allocate_batch(grad, input_shape, channels_last).zero_()
        )
        grad_values = None if x is None else grad.new_zeros(entries, dtype=dtype)
    return (
        grad.new_empty(0) if grad_x is None else as_dtype(grad_x, grad.dtype),
        grad.new_empty(0, dtype=dtype) if grad_values is None else as_dtype(grad_values, dtype),
    )


@functools.lru_cache(maxsize=1024)
def _check_geometry(
    sizes: Shape, rows: int, columns: int, shape: Shape, channels_last: bool
) -> tuple[Geometry, Shape]:
    """Return the geometry and the output's shape, or raise if the sizes do not fit together."""
    size, stride, padding, dilation, groups = window = Window.unflatten(sizes)
    if (
        min(*size, *stride, *dilation, groups) >= 1
        and min(padding) >= 0
        and not (rows % groups or columns % window.taps)
        and len(shape) == 4
        and shape[1] == window.count_inputs(columns)
        and min(*shape[2:], *(result := window.output_size(shape[2], shape[3]))) >= 1
    ):
        return Geometry(window, shape, channels_last), (shape[0], rows, *result)
    raise MaskError(
        f"An input of shape {tuple(shape)} does not fit a pattern of shape ({rows}, {columns}) and "
        f"{window}. Call maskgrad.kernels.convolution, which says why."
    )


def empty_output(
    x: Tensor, rows: int, window: Sequence[int] | None = None, channels_last: bool = False
) -> Tensor:
    """Allocate the output of a linear product, or with a `window` that of a convolution."""
    size = () if window is None else Window.unflatten(window).output_size(*x.shape[2:])
    return allocate_batch(x, (x.shape[0], rows, *size), channels_last)


def empty_input(grad: Tensor, columns: int, *convolution: Any) -> Tensor:
    """Allocate the input's gradient. A convolution passes its operator's last five arguments."""
    if not convolution:
        return grad.new_empty(grad.shape[0], columns)
    window, channels_last, _, height, width = convolution
    shape = (grad.shape[0], Window.unflatten(window).count_inputs(columns), height, width)
    return allocate_batch(grad, shape, channels_last)


def _fake_forward(
    x: Tensor, values: Tensor, bias: Tensor | None, _: Tensor, rows: int, columns: int, *others: Any
) -> Tensor:
    # This also runs if only a weight is on the meta device, where it must not invent a result.
    check_device("values", values, x)
    check_device("bias", bias, x)
    return empty_output(x, rows, *others)


def _fake_gradients(
    grad: Tensor, x: Tensor | None, values: Tensor | None, _: Tensor, rows: int, *sizes: Any
) -> tuple[Tensor, Tensor]:
    is_linear = grad.dim() == 2
    entries = sizes[1 if is_linear else 3]
    return (
        grad.new_empty(0) if values is None else empty_input(grad, *sizes[: 1 if is_linear else 6]),
        grad.new_empty(0 if x is None else entries, dtype=working_dtype(grad.dtype)),
    )


SPARSE_LINEAR, SPARSE_CONVOLUTION = (
    SparseProduct(Implementation(forward, _fake_forward), Implementation(backward, _fake_gradients))
    for forward, backward in ((linear, linear_gradients), (convolution, convolution_backward))
)
