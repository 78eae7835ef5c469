"""Looks up dense rows of a sparse matrix, at a cost that does not grow with the other rows."""

import torch
from torch import Tensor

from maskgrad._torch import is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels.compressed import compress
from maskgrad.kernels.compute import check_device, refuse_count
from maskgrad.kernels.forms import check_shape
from maskgrad.kernels.interfaces import LOOKUP
from maskgrad.kernels.operators import Context, define_operator
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import working_dtype


def lookup(ids: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
    """`pattern.to_dense(values)[ids]`, for `ids` of any shape.

    >>> import torch
    >>> from maskgrad.kernels import Pattern, lookup
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> lookup(torch.tensor([1]), torch.tensor([2.0, 3.0, 4.0]), pattern)
    tensor([[3., 0., 4.]])
    """
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise MaskError(
            f"ids is of type {kind}, but rows are looked up by an int64 or int32 tensor. Convert "
            "it with torch.as_tensor(ids).long()."
        )
    if is_transforming():
        return torch.nn.functional.embedding(ids, pattern.to_dense(values))
    return _gather_rows(values, ids, pattern.data, pattern.rows, pattern.columns)


def gather_rows(values: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    """`matrix[ids]`. `positions` is a pattern's data in any form."""
    matrix = compress(positions, rows, columns, values.device)
    check_shape("values", values, (matrix.entries,))
    check_device("values", values, ids)
    return LOOKUP.choose(matrix, values, ids).gather(matrix, values, ids)


def sum_rows(
    grad: Tensor, ids: Tensor, data: Tensor, rows: int, columns: int, entries: int
) -> Tensor:
    """The adjoint of `gather_rows`: each entry's sum over the looked-up rows that hold it."""
    matrix = compress(data, rows, columns, grad.device)
    if entries != matrix.entries:
        refuse_count(matrix.entries, entries)
    check_shape("the output gradient", grad, (*ids.shape, columns))
    return LOOKUP.choose(matrix, grad, ids).scatter(matrix, grad, ids)


def _fake_gather(values: Tensor, ids: Tensor, _: Tensor, rows: int, columns: int) -> Tensor:
    check_device("values", values, ids)
    return values.new_empty(*ids.shape, columns)


def _fake_sum(
    grad: Tensor, ids: Tensor, _: Tensor, rows: int, columns: int, entries: int
) -> Tensor:
    return grad.new_empty(entries, dtype=working_dtype(grad.dtype))


def _save_gather(
    ctx: Context, inputs: tuple[Tensor, Tensor, Tensor, int, int], output: Tensor
) -> None:
    values, ids, data, rows, columns = inputs
    ctx.save_for_backward(ids, data)
    ctx.sizes = rows, columns, values.shape[0]


def _save_sum(
    ctx: Context, inputs: tuple[Tensor, Tensor, Tensor, int, int, int], output: Tensor
) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.sizes = inputs[3:5]


def _differentiate_gather(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    ids, data = ctx.saved_tensors
    return sum_rows_operator(grad, ids, data, *ctx.sizes), None, None, None, None


def _differentiate_sum(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    ids, data = ctx.saved_tensors
    return _gather_rows(grad, ids, data, *ctx.sizes), None, None, None, None, None


_gather_rows = define_operator(
    gather_rows, fake=_fake_gather, save=_save_gather, backward=_differentiate_gather
)
sum_rows_operator = define_operator(
    sum_rows, fake=_fake_sum, save=_save_sum, backward=_differentiate_sum
)
