"""The two product operators on tensors with data: checks, precision, and the call of a back end."""

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.compressed import compress
from maskgrad.kernels.interfaces import LINEAR
from maskgrad.kernels.pattern import check_shape
from maskgrad.kernels.precision import working_dtype


def linear(
    x: Tensor, values: Tensor, bias: Tensor | None, positions: Tensor, rows: int, columns: int
) -> Tensor:
    """`x @ matrix.T + bias`, in the dtype of `x`."""
    matrix = compress(positions, rows, columns, x.device)
    samples, dtype, result_dtype = x.shape[0], working_dtype(x.dtype), x.dtype
    x = _prepare("input", x, (samples, columns), dtype, x)
    values = _prepare("values", values, (matrix.entries,), dtype, x)
    if bias is not None:
        bias = _prepare("bias", bias, (rows,), dtype, x)
    if not samples or not matrix.entries:
        y = x.new_zeros(samples, rows)
        return (y if bias is None else y.add_(bias)).to(result_dtype)
    y = LINEAR.choose(matrix, x).forward(matrix, x, values, bias)
    return y if dtype == result_dtype else y.to(result_dtype)


def linear_backward(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    positions: Tensor,
    rows: int,
    columns: int,
) -> tuple[Tensor, Tensor]:
    """`grad @ matrix` if `values` is given, and the entries of `grad.T @ x` if `x` is.

    Both are in the working dtype. One that was not asked for is an empty tensor.
    """
    matrix = compress(positions, rows, columns, grad.device)
    samples, dtype = grad.shape[0], working_dtype(grad.dtype)
    grad = _prepare("the output gradient", grad, (samples, rows), dtype, grad)
    if x is not None:
        x = _prepare("input", x, (samples, columns), dtype, grad)
    if values is not None:
        values = _prepare("values", values, (matrix.entries,), dtype, grad)
    if not samples or not matrix.entries or (x is None and values is None):
        grad_x = None if values is None else grad.new_zeros(samples, columns)
        grad_values = None if x is None else grad.new_zeros(matrix.entries)
    else:
        grad_x, grad_values = LINEAR.choose(matrix, grad).backward(matrix, grad, x, values)
    return (
        grad.new_empty(0) if grad_x is None else grad_x,
        grad.new_empty(0) if grad_values is None else grad_values,
    )


def check_device(name: str, tensor: Tensor, leader: Tensor) -> None:
    """Refuse an operand that is on another device than the batch, `leader`."""
    if tensor.device != leader.device:
        raise MaskError(
            f"{name} is on {tensor.device}, but the batch is on {leader.device}. Move the layer or "
            "the batch with .to(), so that both are on one device."
        )


def _prepare(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, leader: Tensor
) -> Tensor:
    # The usual case makes no call, which would be much of a small layer's time.
    is_plain = tensor.is_cpu and leader.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    if is_plain and tensor.dtype is dtype and tensor.shape == shape:
        return tensor
    check_shape(name, tensor, shape)
    check_device(name, tensor, leader)
    return tensor.to(dtype).contiguous().resolve_neg()
