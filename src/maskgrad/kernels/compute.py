"""The two product operators on tensors with data: checks, precision, and the choice of method.

A back end is a module with `prefers_dense`, `forward`, `backward`, `expand` and `collect`. It gets
contiguous, non-empty matrices of one dtype, whose shapes have been checked here.
"""

import functools
from types import ModuleType

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels import dense, stock
from maskgrad.kernels.backend import allows_tuned_kernels
from maskgrad.kernels.compressed import CompressedRows, compress
from maskgrad.kernels.pattern import check_shape


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision is widened: sums lose less, and the float32 kernels serve it."""
    return dtype if dtype.itemsize >= 4 else torch.float32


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
    backend = _backend(matrix, x)
    if backend.prefers_dense(matrix, samples) and _may_multiply_zeros(matrix, x):
        y = dense.forward(backend, matrix, x, values, bias)
    else:
        y = backend.forward(matrix, x, values, bias)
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
        backend = _backend(matrix, grad)
        if backend.prefers_dense(matrix, samples) and _may_multiply_zeros(matrix, grad):
            grad_x, grad_values = dense.backward(backend, matrix, grad, x, values)
        else:
            grad_x, grad_values = backend.backward(matrix, grad, x, values)
    return (
        grad.new_empty(0) if grad_x is None else grad_x,
        grad.new_empty(0) if grad_values is None else grad_values,
    )


def check_device(name: str, tensor: Tensor, leader: Tensor) -> None:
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


def _backend(matrix: CompressedRows, batch: Tensor) -> ModuleType:
    fits = batch.is_cpu and batch.dtype == torch.float32 and matrix.starts.dtype == torch.int32
    return _tuned_backend() if fits and allows_tuned_kernels() else stock


@functools.cache
def _tuned_backend() -> ModuleType:
    import numba

    if numba.config.DISABLE_JIT:
        return stock
    from maskgrad.kernels.cpu import tuned

    return tuned


def _may_multiply_zeros(matrix: CompressedRows, batch: Tensor) -> bool:
    """Zero times inf or NaN would reach units that are not connected to it.

    On other devices the test would make the host wait, and is left out.
    """
    return matrix.density == 1 or not batch.is_cpu or bool(batch.sum().isfinite())
