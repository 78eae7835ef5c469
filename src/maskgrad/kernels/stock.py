"""The back end for any device and real dtype, made of stock torch operations.

None of these operations is differentiated by torch, whose own formulas for them are slower than
the dense product or allocate the dense matrix.
"""

import functools
import warnings

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows

_CROSSOVER_DENSITY = 0.25  # Measured on a CPU, where it varies little with the batch.
_GATHERED_ELEMENTS = 1 << 22


def prefers_dense(matrix: CompressedRows, samples: int) -> bool:
    return matrix.density > _CROSSOVER_DENSITY


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    product = _multiply(matrix, x.t().contiguous(), values)
    return product if bias is None else product.add_(bias)


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    grad_by_feature = grad.t().contiguous()
    grad_x = grad_values = None
    if values is not None:
        transposed = matrix.transposed
        assert transposed.order is not None
        grad_x = _multiply(transposed, grad_by_feature, values.index_select(0, transposed.order))
    if x is not None:
        sample = _sample if x.device.type in ("cpu", "cuda") else sample_by_gathering
        grad_values = sample(matrix, grad_by_feature, x.t().contiguous())
    return grad_x, grad_values


def expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    block.zero_().view(-1).scatter_(0, offsets, values[entries])


def collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    torch.gather(block.view(-1), 0, offsets, out=values[entries])


def sample_by_gathering(matrix: CompressedRows, by_row: Tensor, by_column: Tensor) -> Tensor:
    """The sampled product for devices that lack `sampled_addmm`, in pieces of bounded size."""
    step = max(_GATHERED_ELEMENTS // by_row.shape[1], 1)
    pieces = zip(matrix.entry_rows().split(step), matrix.entry_columns.split(step), strict=True)
    return torch.cat([(by_row[rows] * by_column[columns]).sum(1) for rows, columns in pieces])


def _multiply(matrix: CompressedRows, by_column: Tensor, values: Tensor) -> Tensor:
    by_row = torch.nn.functional.embedding_bag(
        matrix.entry_columns,
        by_column.detach(),
        matrix.starts,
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
        matrix.starts, matrix.entry_columns, sampled, shape, check_invariants=False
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
    key = ("block", first_row, rows)
    if key not in matrix.memo:
        starts = matrix.starts[first_row : first_row + rows + 1].long()
        entries = slice(int(starts[0]), int(starts[-1]))
        offsets = (
            torch.repeat_interleave(starts.diff()) * matrix.columns + matrix.entry_columns[entries]
        )
        matrix.memo[key] = entries, offsets
    return matrix.memo[key]
