"""The operators that copy values into dense rows, and those that copy them back."""

from torch import Tensor

from maskgrad.kernels.backends import LOOKUP, dense
from maskgrad.kernels.formats import check_shape, compressed_rows
from maskgrad.kernels.ops.checks import check_device, check_entries
from maskgrad.kernels.ops.derivatives import Implementation, LinearMap
from maskgrad.kernels.precision import working_dtype


def expand_values(values: Tensor, data: Tensor, rows: int, columns: int) -> Tensor:
    """Return the matrix that has the values at the entries, and zeros elsewhere."""
    matrix = compressed_rows(data, rows, columns, values.device)
    check_shape("values", values, (matrix.entries,))
    if not matrix.entries:
        return values.new_zeros(rows, columns)
    if matrix.entries == rows * columns:
        return values.new_empty(rows, columns).copy_(values.reshape(rows, columns))
    return dense.to_dense(matrix, values.contiguous().resolve_neg().resolve_conj())


def collect_values(weight: Tensor, data: Tensor, rows: int, columns: int, entries: int) -> Tensor:
    """Return the elements of a matrix at the entries."""
    matrix = compressed_rows(data, rows, columns, weight.device)
    check_entries(matrix, entries)
    check_shape("The weight", weight, (rows, columns))
    if entries in (0, rows * columns):
        return weight.flatten()[:entries].clone()
    return dense.from_dense(matrix, weight.contiguous().resolve_neg().resolve_conj())


def gather_rows(values: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    """Return `matrix[ids]`. `positions` is a pattern's data in either form."""
    matrix = compressed_rows(positions, rows, columns, values.device)
    check_shape("values", values, (matrix.entries,))
    check_device("values", values, ids)
    return LOOKUP.choose(matrix, values, ids).gather(matrix, values, ids)


def sum_rows(
    grad: Tensor, ids: Tensor, data: Tensor, rows: int, columns: int, entries: int
) -> Tensor:
    """Return the gradient of `gather_rows`: each entry's sum over the ids of its row."""
    matrix = compressed_rows(data, rows, columns, grad.device)
    check_entries(matrix, entries)
    check_shape("the output gradient", grad, (*ids.shape, columns))
    return LOOKUP.choose(matrix, grad, ids).scatter(matrix, grad, ids)


def _fake_gather(values: Tensor, ids: Tensor, _: Tensor, rows: int, columns: int) -> Tensor:
    check_device("values", values, ids)
    return values.new_empty(*ids.shape, columns)


def _fake_sum(
    grad: Tensor, ids: Tensor, _: Tensor, rows: int, columns: int, entries: int
) -> Tensor:
    return grad.new_empty(entries, dtype=working_dtype(grad.dtype))


TO_DENSE = LinearMap(
    Implementation(expand_values, lambda values, data, *shape: values.new_empty(shape)),
    Implementation(collect_values, lambda weight, data, *sizes: weight.new_empty(sizes[2])),
)
ROW_LOOKUP = LinearMap(
    Implementation(gather_rows, _fake_gather), Implementation(sum_rows, _fake_sum)
)
