"""The two product operators on tensors with data: checks, and the call of a back end."""

from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.compressed import compress
from maskgrad.kernels.forms import check_shape
from maskgrad.kernels.interfaces import run_backward, run_forward
from maskgrad.kernels.precision import as_dtype, working_dtype


def linear(
    x: Tensor, values: Tensor, bias: Tensor | None, positions: Tensor, rows: int, columns: int
) -> Tensor:
    """`x @ matrix.T + bias`, in the dtype of `x`. `positions` is a pattern's data in any form."""
    matrix = compress(positions, rows, columns, x.device)
    samples = x.shape[0]
    x = _prepare("input", x, (samples, columns), x)
    values = _prepare("values", values, (matrix.entries,), x)
    if bias is not None:
        bias = _prepare("bias", bias, (rows,), x)
    if samples and matrix.entries:
        return run_forward(matrix, x, values, bias)
    y = x.new_zeros(samples, rows)
    return y if bias is None else y.add_(bias)


def linear_gradients(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    data: Tensor,
    rows: int,
    columns: int,
    entries: int,
) -> tuple[Tensor, Tensor]:
    """`grad @ matrix` if `values` is given, and the entries of `grad.T @ x` if `x` is.

    The first has the dtype of `grad`, the second at least float32. One that was not asked for is an
    empty tensor.
    """
    matrix = compress(data, rows, columns, grad.device)
    if entries != matrix.entries:
        refuse_count(matrix.entries, entries)
    samples, dtype = grad.shape[0], working_dtype(grad.dtype)
    grad = _prepare("the output gradient", grad, (samples, rows), grad)
    if x is not None:
        x = _prepare("input", x, (samples, columns), grad)
    if values is not None:
        values = _prepare("values", values, (entries,), grad)
    if not samples or not entries or (x is None and values is None):
        grad_x = None if values is None else grad.new_zeros(samples, columns)
        grad_values = None if x is None else grad.new_zeros(entries, dtype=dtype)
    else:
        grad_x, grad_values = run_backward(matrix, grad, x, values)
    return (
        grad.new_empty(0) if grad_x is None else as_dtype(grad_x, grad.dtype),
        grad.new_empty(0, dtype=dtype) if grad_values is None else as_dtype(grad_values, dtype),
    )


def refuse_count(found: int, expected: int) -> None:
    """Raise for data that does not hold the number of entries which the compiler was promised."""
    raise MaskError(
        f"The pattern's data has {found} entries, but the call needs {expected}. Build a new "
        "pattern instead of editing one."
    )


def check_device(name: str, tensor: Tensor, leader: Tensor) -> None:
    """Refuse an operand that is on another device than the batch, `leader`."""
    if tensor.device != leader.device:
        raise MaskError(
            f"{name} is on {tensor.device}, but the batch is on {leader.device}. Move the layer or "
            "the batch with .to(), so that both are on one device."
        )


def _prepare(name: str, tensor: Tensor, shape: tuple[int, ...], leader: Tensor) -> Tensor:
    # The usual case makes no call, which would be much of a small layer's time.
    is_plain = tensor.is_cpu and leader.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    if is_plain and tensor.shape == shape:
        return tensor
    check_shape(name, tensor, shape)
    check_device(name, tensor, leader)
    return tensor.contiguous().resolve_neg()
