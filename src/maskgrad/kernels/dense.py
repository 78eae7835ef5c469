"""Dense arithmetic for patterns so full that skipping zeros costs more than multiplying them.

The matrix is formed a block of rows at a time, in a buffer that stays in cache. Writing all of it
to fresh memory would take as long as the product itself.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.interfaces import BLOCKS, Gradients, LinearKernels

_BLOCK_ELEMENTS = 1 << 20
_LARGE_BATCH = 128
_SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS = 256, 1024


def may_multiply_zeros(matrix: CompressedRows, batch: Tensor) -> bool:
    """Zero times inf or NaN would reach units that are not connected to it.

    On other devices the test would make the host wait, and is left out.
    """
    return matrix.density == 1 or not batch.is_cpu or bool(batch.sum().isfinite())


def to_dense(matrix: CompressedRows, values: Tensor) -> Tensor:
    """The whole matrix, for contiguous `values`; a view of them if it is full."""
    if _is_full(matrix):
        return values.view(matrix.rows, matrix.columns)
    weight = values.new_empty(matrix.rows, matrix.columns)
    BLOCKS.choose(matrix, values).expand(matrix, values, 0, weight)
    return weight


def from_dense(matrix: CompressedRows, weight: Tensor) -> Tensor:
    """The entries of a contiguous `weight` that has the matrix's elements; a view if it is full."""
    if _is_full(matrix):
        return weight.view(-1)
    values = weight.new_empty(matrix.entries)
    BLOCKS.choose(matrix, values).collect(matrix, values, 0, weight.view(matrix.rows, -1))
    return values


def _forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty(len(x), matrix.rows)
    for rows, weight in _blocks(matrix, values, len(x)):
        if not _is_full(matrix):
            BLOCKS.choose(matrix, values).expand(matrix, values, rows.start, weight)
        if bias is None:
            torch.mm(x, weight.t(), out=y[:, rows])
        else:
            torch.addmm(bias[rows], x, weight.t(), out=y[:, rows])
    return y


def _backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    grad_x = grad_values = None
    if values is not None:
        grad_x = grad.new_empty(len(grad), matrix.columns)
        for rows, weight in _blocks(matrix, values, len(grad)):
            if not _is_full(matrix):
                BLOCKS.choose(matrix, values).expand(matrix, values, rows.start, weight)
            grad_x.addmm_(grad[:, rows], weight, beta=1 if rows.start else 0)
    if x is not None:
        grad_values = grad.new_empty(matrix.entries)
        for rows, grad_weight in _blocks(matrix, grad_values, len(grad)):
            torch.mm(grad[:, rows].t(), x, out=grad_weight)
            if not _is_full(matrix):
                BLOCKS.choose(matrix, grad_values).collect(
                    matrix, grad_values, rows.start, grad_weight
                )
    return grad_x, grad_values


KERNELS = LinearKernels(_forward, _backward)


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
