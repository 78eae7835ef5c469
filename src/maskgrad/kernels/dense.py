"""Dense arithmetic for patterns so full that skipping zeros costs more than multiplying them.

The matrix is formed a block of rows at a time, in a buffer that stays in cache. Writing all of it
to fresh memory would take as long as the product itself.
"""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows

_BLOCK_ELEMENTS = 1 << 20
_LARGE_BATCH = 128
_SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS = 256, 1024


def forward(
    backend: ModuleType, matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None
) -> Tensor:
    y = x.new_empty(len(x), matrix.rows)
    for rows, weight in _blocks(matrix, values, len(x)):
        if not _is_full(matrix):
            backend.expand(matrix, values, rows.start, weight)
        if bias is None:
            torch.mm(x, weight.t(), out=y[:, rows])
        else:
            torch.addmm(bias[rows], x, weight.t(), out=y[:, rows])
    return y


def backward(
    backend: ModuleType,
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = grad_values = None
    if values is not None:
        grad_x = grad.new_empty(len(grad), matrix.columns)
        for rows, weight in _blocks(matrix, values, len(grad)):
            if not _is_full(matrix):
                backend.expand(matrix, values, rows.start, weight)
            grad_x.addmm_(grad[:, rows], weight, beta=1 if rows.start else 0)
    if x is not None:
        grad_values = grad.new_empty(matrix.entries)
        for rows, grad_weight in _blocks(matrix, grad_values, len(grad)):
            torch.mm(grad[:, rows].t(), x, out=grad_weight)
            if not _is_full(matrix):
                backend.collect(matrix, grad_values, rows.start, grad_weight)
    return grad_x, grad_values


def _is_full(matrix: CompressedRows) -> bool:
    return matrix.entries == matrix.rows * matrix.columns


def _blocks(matrix: CompressedRows, values: Tensor, samples: int) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of rows, each with a dense matrix to work in; a full pattern's is `values` itself."""
    if _is_full(matrix):
        yield slice(0, matrix.rows), values.view(matrix.rows, matrix.columns)
        return
    # BLAS packs the batch again for each block, so a large batch needs large blocks.
    least_rows = _LARGE_BATCH_ROWS if samples >= _LARGE_BATCH else _SMALL_BATCH_ROWS
    step = min(max(_BLOCK_ELEMENTS // matrix.columns, least_rows), matrix.rows)
    buffer = values.new_empty(step, matrix.columns)
    for first in range(0, matrix.rows, step):
        yield slice(first, first + step), buffer[: matrix.rows - first]
