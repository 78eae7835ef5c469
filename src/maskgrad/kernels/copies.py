"""The operators between a pattern's values and the dense matrix. Each is the other's derivative."""

from torch import Tensor

from maskgrad.kernels import dense
from maskgrad.kernels.compressed import compress
from maskgrad.kernels.compute import refuse_count
from maskgrad.kernels.forms import check_shape
from maskgrad.kernels.operators import Context, define_operator


def expand_values(values: Tensor, data: Tensor, rows: int, columns: int) -> Tensor:
    """The matrix that has the values at the entries, and zeros elsewhere."""
    matrix = compress(data, rows, columns, values.device)
    check_shape("values", values, (matrix.entries,))
    if not matrix.entries:
        return values.new_zeros(rows, columns)
    if matrix.entries == rows * columns:
        return values.new_empty(rows, columns).copy_(values.reshape(rows, columns))
    return dense.to_dense(matrix, values.contiguous().resolve_neg().resolve_conj())


def collect_values(weight: Tensor, data: Tensor, rows: int, columns: int, entries: int) -> Tensor:
    """The elements of a matrix at the entries."""
    matrix = compress(data, rows, columns, weight.device)
    if entries != matrix.entries:
        refuse_count(matrix.entries, entries)
    check_shape("The weight", weight, (rows, columns))
    if entries in (0, rows * columns):
        return weight.flatten()[:entries].clone()
    return dense.from_dense(matrix, weight.contiguous().resolve_neg().resolve_conj())


def _save_expand(ctx: Context, inputs: tuple[Tensor, Tensor, int, int], output: Tensor) -> None:
    values, data, rows, columns = inputs
    ctx.save_for_backward(data)
    ctx.sizes = rows, columns, values.shape[0]


def _save_collect(
    ctx: Context, inputs: tuple[Tensor, Tensor, int, int, int], output: Tensor
) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[2:4]


def _differentiate_expand(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    return collect(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None


def _differentiate_collect(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    return expand(grad, *ctx.saved_tensors, *ctx.sizes), None, None, None, None


expand = define_operator(
    expand_values,
    fake=lambda values, data, rows, columns: values.new_empty(rows, columns),
    save=_save_expand,
    backward=_differentiate_expand,
)
collect = define_operator(
    collect_values,
    fake=lambda weight, data, rows, columns, entries: weight.new_empty(entries),
    save=_save_collect,
    backward=_differentiate_collect,
)
