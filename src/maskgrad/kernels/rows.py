"""Looks up dense rows of a sparse matrix, at a cost that does not grow with the other rows."""

from typing import Any

import torch
from torch import Tensor

from maskgrad._torch import is_transforming
from maskgrad.errors import MaskError
from maskgrad.kernels.compressed import CompressedRows, compress
from maskgrad.kernels.compute import check_device, working_dtype
from maskgrad.kernels.operators import define_operator
from maskgrad.kernels.pattern import Pattern, check_shape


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
    return _gather_rows(values, ids, pattern.positions, pattern.rows, pattern.columns)


def gather_rows(values: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    matrix = compress(positions, rows, columns, values.device)
    check_shape("values", values, (matrix.entries,))
    check_device("values", values, ids)
    entries, offsets = _find_entries(matrix, ids)
    dense = values.new_zeros(*ids.shape, columns)
    dense.view(-1).scatter_(0, offsets, values.index_select(0, entries))
    return dense


def scatter_rows(grad: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    """The adjoint of `gather_rows`: each entry's sum over the looked-up rows that hold it."""
    matrix = compress(positions, rows, columns, grad.device)
    check_shape("the output gradient", grad, (*ids.shape, columns))
    entries, offsets = _find_entries(matrix, ids)
    # Indexing reads an expanded or transposed gradient where it lies; flattening would copy it.
    if grad.is_contiguous():
        terms = grad.view(-1).index_select(0, offsets)
    else:
        terms = grad.reshape(ids.numel(), columns)[offsets // columns, offsets % columns]
    terms = terms.to(working_dtype(grad.dtype))
    return terms.new_zeros(matrix.entries).index_add_(0, entries, terms)


def _find_entries(matrix: CompressedRows, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of the rows `ids`, one row after another, and their flat places in the output."""
    ids = ids.reshape(-1).long()
    if len(ids):
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= matrix.rows:
            raise MaskError(
                f"ids holds {lowest if lowest < 0 else highest}, but the table's rows are 0 to "
                f"{matrix.rows - 1}. Pass ids in that range."
            )
    ends = matrix.starts[ids + 1]
    counts = (ends - matrix.starts[ids]).long()
    owners = torch.repeat_interleave(counts)
    entries = (ends - counts.cumsum(0)).index_select(0, owners)
    entries += torch.arange(len(owners), device=ids.device)
    return entries, owners.mul_(matrix.columns).add_(matrix.entry_columns.index_select(0, entries))


def _fake_gather(values: Tensor, ids: Tensor, _: Tensor, rows: int, columns: int) -> Tensor:
    check_device("values", values, ids)
    return values.new_empty(*ids.shape, columns)


def _fake_scatter(grad: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    return grad.new_empty(positions.shape, dtype=working_dtype(grad.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ids, positions, *ctx.shape = inputs
    ctx.save_for_backward(ids, positions)


def _differentiate_gather(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _scatter_rows(grad, *ctx.saved_tensors, *ctx.shape), None, None, None, None


def _differentiate_scatter(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gather_rows(grad, *ctx.saved_tensors, *ctx.shape), None, None, None, None


_gather_rows = define_operator(
    gather_rows, fake=_fake_gather, save=_save, backward=_differentiate_gather
)
_scatter_rows = define_operator(
    scatter_rows, fake=_fake_scatter, save=_save, backward=_differentiate_scatter
)
