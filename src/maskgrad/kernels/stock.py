"""The back ends of last resort, for any real dtype, made of stock torch operations.

None of these operations is differentiated by torch, whose own formulas for them are slower than
the dense product or allocate the dense matrix.
"""

import functools
import warnings

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels import bits, dense
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.interfaces import (
    BLOCKS,
    LINEAR,
    LOOKUP,
    BlockKernels,
    Gradients,
    LinearKernels,
    LookupKernels,
)
from maskgrad.kernels.precision import working_dtype

_CROSSOVER_DENSITY = 0.25  # Measured on a CPU, where it varies little with the batch.
_GATHERED_ELEMENTS = 1 << 22


def _prefers_dense(matrix: CompressedRows, batch: Tensor, *_: object) -> bool:
    is_faster = batch.is_cpu and matrix.density > _CROSSOVER_DENSITY
    return is_faster and dense.may_multiply_zeros(matrix, batch)


def _forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    product = _multiply(matrix.starts, _columns(matrix), x.t().contiguous(), values)
    return product if bias is None else product.add_(bias)


def _backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    grad_by_feature = grad.t().contiguous()
    grad_x = grad_values = None
    if values is not None:
        starts, order = _sort_by_column(matrix)
        rows = _sorted_rows(matrix, order)
        grad_x = _multiply(starts, rows, grad_by_feature, values.index_select(0, order))
    if x is not None:
        sample = _sample if x.device.type in ("cpu", "cuda") else sample_by_gathering
        grad_values = sample(matrix, grad_by_feature, x.t().contiguous())
    return grad_x, grad_values


def _expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    block.zero_().view(-1).scatter_(0, offsets, values[entries].to(block.dtype))


def _collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    torch.gather(block.view(-1), 0, offsets, out=values[entries])


def _gather_rows(matrix: CompressedRows, values: Tensor, ids: Tensor) -> Tensor:
    entries, offsets = _find_entries(matrix, ids)
    rows = values.new_zeros(*ids.shape, matrix.columns)
    rows.view(-1).scatter_(0, offsets, values.index_select(0, entries))
    return rows


def _scatter_rows(matrix: CompressedRows, grad: Tensor, ids: Tensor) -> Tensor:
    entries, offsets = _find_entries(matrix, ids)
    columns = matrix.columns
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
    return entries, owners.mul_(matrix.columns).add_(matrix.narrow_columns.index_select(0, entries))


def sample_by_gathering(matrix: CompressedRows, by_row: Tensor, by_column: Tensor) -> Tensor:
    """The sampled product for devices that lack `sampled_addmm`, in pieces of bounded size."""
    step = max(_GATHERED_ELEMENTS // by_row.shape[1], 1)
    pieces = zip(matrix.entry_rows().split(step), _columns(matrix).split(step), strict=True)
    products = (by_row.index_select(0, r) * by_column.index_select(0, c) for r, c in pieces)
    return torch.cat([product.sum(1) for product in products])


def _columns(matrix: CompressedRows) -> Tensor:
    """On an accelerator, memory is dearer than deriving them again."""
    if matrix.starts.is_cpu:
        return matrix.entry_columns
    return matrix.read_columns(matrix.starts.dtype)


def _sorted_rows(matrix: CompressedRows, order: Tensor) -> Tensor:
    if (rows := matrix.memo.get("sorted rows")) is None:
        rows = matrix.entry_rows().index_select(0, order)
        if rows.is_cpu:
            matrix.memo["sorted rows"] = rows
    return rows


def _sort_by_column(matrix: CompressedRows) -> tuple[Tensor, Tensor]:
    """Where each column starts among the entries in that order, and the order."""
    if "by column" not in matrix.memo:
        columns, dtype = _columns(matrix), matrix.starts.dtype
        starts = columns.new_zeros(matrix.columns + 1)
        starts[1:] = columns.bincount(minlength=matrix.columns).cumsum(0)
        matrix.memo["by column"] = starts, columns.argsort(stable=True).to(dtype)
    return matrix.memo["by column"]


def _multiply(starts: Tensor, columns: Tensor, by_column: Tensor, values: Tensor) -> Tensor:
    by_row = torch.nn.functional.embedding_bag(
        columns,
        by_column.detach(),
        starts,
        mode="sum",
        per_sample_weights=values.detach(),
        include_last_offset=True,
    )
    return by_row.new_empty(by_row.shape[::-1]).copy_(by_row.t())


def _sample(matrix: CompressedRows, by_row: Tensor, by_column: Tensor) -> Tensor:
    _spend_beta_warning()
    sampled = by_row.new_zeros(matrix.entries)
    shape = (matrix.rows, matrix.columns)
    template = torch.sparse_csr_tensor(
        matrix.starts, _columns(matrix), sampled, shape, check_invariants=False
    )
    # Copied, because torch would treat the values as a view of the sparse result.
    return sampled.copy_(torch.sparse.sampled_addmm(template, by_row, by_column.t()).values())


@functools.cache
def _spend_beta_warning() -> None:
    """Torch warns about the first CSR tensor of a process, which here is not the user's doing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def _block_entries(matrix: CompressedRows, first_row: int, rows: int) -> tuple[slice, Tensor]:
    """Which entries some rows have, and where they lie in a dense block of those rows."""
    entries, width = matrix.entries_of(first_row, rows), bits.row_bytes(matrix.columns)
    # Found anew for each call, since they would outweigh the values.
    bitmap = matrix.bitmap()[first_row * width : (first_row + rows) * width]
    return entries, bits.unpack_positions(
        bitmap, rows, matrix.columns, entries.stop - entries.start
    )


LINEAR.register(dense.make_kernels(), serves=_prefers_dense, priority=1, stock=True)
LINEAR.register(LinearKernels(_forward, _backward), stock=True)
LOOKUP.register(LookupKernels(_gather_rows, _scatter_rows), stock=True)
BLOCKS.register(BlockKernels(_expand, _collect), stock=True)
