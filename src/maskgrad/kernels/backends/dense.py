"""A back end with dense products, for patterns so full that skipping the zeros is slower.

On the CPU the matrix is formed a block of rows at a time, in a buffer that stays in cache. Writing
all of it to fresh memory would take as long as the product itself. On other devices blocks only
keep the scratch for a huge matrix within bounds.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from maskgrad.kernels.backends.interfaces import BLOCKS, Gradients, ProductKernels
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.precision import as_dtype, working_dtype

_BLOCK_ELEMENTS = 1 << 20
_DEVICE_BLOCK_ELEMENTS = 1 << 28
_LARGE_BATCH = 128
_SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS = 256, 1024

MatrixProduct = Callable[[Tensor, Tensor, Tensor | None, Tensor], object]
"""`(left, right, addend, out)` sets `out = left @ right + addend`; `addend` may be `out`."""


def torch_product(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """A `MatrixProduct` by torch. With `out=`, an autocast around it cannot change the dtype."""
    if addend is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(addend, left, right, out=out)


def make_kernels(
    product: MatrixProduct = torch_product, *, keeps_half: bool = False
) -> ProductKernels:
    """Build the dense back end. With `keeps_half`, products are in the dtype of the batch."""
    forward = partial(_forward, product, keeps_half)
    return ProductKernels(forward, partial(_backward, product, keeps_half), takes_any_dtype=True)


def zeros_are_harmless(matrix: CompressedRows, batch: Tensor) -> bool:
    """Whether a dense product gives the sparse result, which it does not if zero meets inf or NaN.

    On accelerators the test would make the host wait, so the answer there is always True.
    """
    if matrix.density == 1 or not batch.is_cpu:
        return True
    return abs(batch.sum(dtype=working_dtype(batch.dtype)).item()) < torch.inf


def to_dense(matrix: CompressedRows, values: Tensor) -> Tensor:
    """Return the dense matrix of contiguous `values`, as a view if the pattern is full."""
    if _is_full(matrix):
        return values.view(matrix.rows, matrix.columns)
    weight = values.new_empty(matrix.rows, matrix.columns)
    BLOCKS.choose(matrix, values, weight).expand(matrix, values, 0, weight)
    return weight


def from_dense(matrix: CompressedRows, weight: Tensor) -> Tensor:
    """Return the entries of a contiguous, dense `weight`, as a view if the pattern is full."""
    if _is_full(matrix):
        return weight.view(-1)
    values, block = weight.new_empty(matrix.entries), weight.view(matrix.rows, matrix.columns)
    BLOCKS.choose(matrix, values, block).collect(matrix, values, 0, block)
    return values


def row_blocks(rows: int, columns: int, batch: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield ranges of rows, each with a view of one scratch buffer in the dtype of the batch."""
    # BLAS packs the batch again for each block, so a large batch needs large blocks.
    min_rows = _LARGE_BATCH_ROWS if len(batch) >= _LARGE_BATCH else _SMALL_BATCH_ROWS
    if batch.is_cpu:
        count = max(rows // max(_BLOCK_ELEMENTS // max(columns, 1), min_rows), 1)
    else:
        count = max(-(-rows * columns // _DEVICE_BLOCK_ELEMENTS), 1)
    step = max(-(-rows // count), 1)
    buffer = batch.new_empty(step, columns)
    for first in range(0, rows, step):
        yield slice(first, first + step), buffer[: rows - first]


def _forward(
    product: MatrixProduct,
    keeps_half: bool,
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
) -> Tensor:
    dtype = x.dtype if keeps_half else working_dtype(x.dtype)
    x, bias = as_dtype(x, dtype), as_dtype(bias, dtype)
    y = x.new_empty(x.shape[0], matrix.rows)
    if _is_full(matrix) and values.dtype is dtype:
        product(x, values.view(matrix.rows, matrix.columns).t(), bias, y)
        return y
    for rows, weight in _expanded(matrix, values, x):
        product(x, weight.t(), None if bias is None else bias[rows], y[:, rows])
    return y


def _backward(
    product: MatrixProduct,
    keeps_half: bool,
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
) -> Gradients:
    grad = grad if keeps_half else as_dtype(grad, working_dtype(grad.dtype))
    grad_x = grad_values = None
    if values is not None:
        grad_x = grad.new_empty(len(grad), matrix.columns)
        for rows, weight in _expanded(matrix, values, grad):
            product(grad[:, rows], weight, grad_x if rows.start else None, grad_x)
    if x is not None:
        x, grad_values = as_dtype(x, grad.dtype), grad.new_empty(matrix.entries)
        if _is_full(matrix):
            product(grad.t(), x, None, grad_values.view(matrix.rows, matrix.columns))
            return grad_x, grad_values
        for rows, block in row_blocks(matrix.rows, matrix.columns, grad):
            product(grad[:, rows].t(), x, None, block)
            kernels = BLOCKS.choose(matrix, grad_values, block)
            kernels.collect(matrix, grad_values, rows.start, block)
    return grad_x, grad_values


def _is_full(matrix: CompressedRows) -> bool:
    return matrix.entries == matrix.rows * matrix.columns


def _expanded(
    matrix: CompressedRows, values: Tensor, batch: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield ranges of rows with their dense blocks. A full pattern yields a view of `values`."""
    if _is_full(matrix) and values.dtype == batch.dtype:
        yield slice(0, matrix.rows), values.view(matrix.rows, matrix.columns)
        return
    for rows, block in row_blocks(matrix.rows, matrix.columns, batch):
        BLOCKS.choose(matrix, values, block).expand(matrix, values, rows.start, block)
        yield rows, block
