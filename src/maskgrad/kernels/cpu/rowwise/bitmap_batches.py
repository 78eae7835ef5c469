"""Products of a small batch with a well-filled pattern, which read its bitmap and no index.

A few rows at a time are expanded into a buffer that stays in cache, and multiplied there. BLAS
would first copy them again, which takes too long for a small batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32
from numba.extending import register_jitable
from torch import Tensor

from maskgrad.kernels.backends import Gradients
from maskgrad.kernels.cpu.jit import (
    FLOAT32,
    KINDS,
    Bytes,
    Floats,
    Pointer,
    advance,
    claim_task,
    helper,
    host,
    inlined,
    is_given,
    kernel_family,
    launch,
    read_job,
    readable,
)
from maskgrad.kernels.cpu.rowwise.bitmap import (
    BitmapPart,
    bits_of,
    collect_row,
    count_tasks,
    dot_rest,
    expand_row,
    make_job,
)
from maskgrad.kernels.cpu.rowwise.dense_rows import DOT_ROWS, add_combinations, dot_rows
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.precision import as_dtype

_LINE = 16  # Floats. One spare cache line keeps rows out of each other's cache sets.
_BACKWARD_ROWS, _BACKWARD_COLUMNS = 32, 48
_CACHED_FLOATS = 1 << 15  # Of the batch, that stay in the level 2 cache beside the expanded rows.


class _BatchOperands(NamedTuple):
    bitmap: Bytes
    values: Bytes
    x: Floats  # Padded.
    bias: Floats
    y: Floats  # Or its gradient.
    buffers: Floats  # One for each task.
    grad_x: Floats = None  # Padded, and one for each task, so that no two add to one number.
    grad_values: Floats = None
    factors: Floats = None  # For each task, the part of the output gradient that it works on.


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`ProductKernels.forward`, for two samples or more. Inf and NaN reach connected units only."""
    x, values, bias = as_dtype(x, torch.float32), readable(values), as_dtype(bias, torch.float32)
    samples, width = x.shape[0], _round_up(matrix.columns, _LINE)
    if width != matrix.columns:
        x = torch.constant_pad_nd(x, (0, width - matrix.columns))
    height = _forward_rows(samples, width)
    tasks = count_tasks(-(-matrix.rows // height), matrix.rows * width * samples // 2)
    y, buffers = x.new_empty(samples, matrix.rows), x.new_empty(tasks, height, width + _LINE)
    kernel = _forward_kernel(KINDS[values.dtype], host().lanes)
    operands = _BatchOperands(matrix.bitmap_memory(), values, x, bias, y, buffers)
    launch(make_job(kernel, matrix, tasks, samples=samples), operands)
    return y


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    """`ProductKernels.backward`. It multiplies `grad` by the zeros too."""
    grad, values = as_dtype(grad, torch.float32), None if values is None else readable(values)
    samples, stride = grad.shape[0], _backward_stride(matrix.columns)
    if x is not None:
        x = torch.constant_pad_nd(as_dtype(x, torch.float32), (0, stride - matrix.columns))
    groups = -(-matrix.rows // _BACKWARD_ROWS)
    tasks = count_tasks(groups, matrix.rows * stride * samples, one_per_thread=True)
    buffers = grad.new_empty(tasks, _BACKWARD_ROWS, stride)
    grad_x = None if values is None else grad.new_empty(tasks, _round_up(samples, 4), stride)
    factors = grad.new_zeros(tasks, _round_up(samples, 4), _BACKWARD_ROWS)
    grad_values = None if x is None else grad.new_empty(matrix.entries)
    kernel = _backward_kernel(FLOAT32 if values is None else KINDS[values.dtype], host().lanes)
    operands = _BatchOperands(
        matrix.bitmap_memory(), values, x, None, grad, buffers, grad_x, grad_values, factors
    )
    launch(make_job(kernel, matrix, tasks, samples=samples), operands)
    return None if grad_x is None else grad_x[:, :samples, : matrix.columns].sum(0), grad_values


@register_jitable
def _round_up(count: int, size: int) -> int:
    return (count + size - 1) // size * size


@register_jitable
def _forward_rows(samples: int, width: int) -> int:
    """Choose the rows per group: more for a batch that is too large to stay in cache."""
    return DOT_ROWS if samples * width <= 2 * _CACHED_FLOATS else 4 * DOT_ROWS


@register_jitable
def _backward_stride(columns: int) -> int:
    """Round up to an odd number of cache lines, to avoid cache conflicts."""
    return _round_up(columns, _BACKWARD_COLUMNS) | _LINE


@kernel_family
def _forward_kernel(kind: int, lanes: int) -> Callable[..., None]:
    def batch_forward(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, _BatchOperands)
        width = _round_up(part.columns, _LINE)
        stride, height = width + _LINE, _forward_rows(part.samples, width)
        groups, task = (part.rows + height - 1) // height, claim_task(header)
        while task < part.tasks:
            buffer = advance(data.buffers, task * height * stride)
            _clear(buffer, height * stride)
            for group in range(groups * task // part.tasks, groups * (task + 1) // part.tasks):
                first = group * height
                rows = min(part.rows - first, height)
                _expand_rows(part, data, first, rows, buffer, stride, kind)
                _multiply_rows(part, data, first, rows, buffer, width, lanes)
                _finish_rows(part, data, width, first, rows, kind)
            task = claim_task(header)

    return batch_forward


@kernel_family
def _backward_kernel(kind: int, lanes: int) -> Callable[..., None]:
    def batch_backward(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, _BatchOperands)
        width, stride = part.columns, _backward_stride(part.columns)
        samples, groups = (
            _round_up(part.samples, 4),
            (part.rows + _BACKWARD_ROWS - 1) // _BACKWARD_ROWS,
        )
        task = claim_task(header)
        while task < part.tasks:
            buffer = advance(data.buffers, task * _BACKWARD_ROWS * stride)
            grad_x = advance(data.grad_x, task * samples * stride)
            grad = advance(data.factors, task * samples * _BACKWARD_ROWS)
            _clear(buffer, _BACKWARD_ROWS * stride)
            _clear(grad_x, samples * stride if is_given(data.grad_x) else 0)
            for group in range(groups * task // part.tasks, groups * (task + 1) // part.tasks):
                first = group * _BACKWARD_ROWS
                rows = min(part.rows - first, _BACKWARD_ROWS)
                for sample in range(part.samples):
                    for row in range(rows):
                        at = sample * part.rows + first + row
                        grad[sample * _BACKWARD_ROWS + row] = data.y[at]
                if is_given(data.grad_x):
                    _expand_rows(part, data, first, rows, buffer, stride, kind)
                    by_sample = (part.samples, rows, _BACKWARD_ROWS, 1)
                    add_combinations(grad, by_sample, buffer, grad_x, width, stride, True, lanes)
                if is_given(data.grad_values):
                    by_row = (rows, part.samples, 1, _BACKWARD_ROWS)
                    add_combinations(grad, by_row, data.x, buffer, width, stride, False, lanes)
                    for row in range(rows):
                        dense, one = advance(buffer, row * stride), float32(1)
                        collect_row(part, data.bitmap, data.grad_values, first + row, dense, one)
            task = claim_task(header)

    return batch_backward


@helper
def _clear(floats: Pointer[float], count: int) -> None:
    for index in range(count):
        floats[index] = 0.0


@inlined
def _expand_rows(
    part: BitmapPart,
    data: _BatchOperands,
    first_row: int,
    rows: int,
    buffer: Pointer[float],
    stride: int,
    kind: int,
) -> None:
    for index in range(rows):
        row, start = first_row + index, index * stride
        expand_row(part, data.bitmap, data.values, row, buffer, start, kind, FLOAT32)


@inlined
def _multiply_rows(
    part: BitmapPart,
    data: _BatchOperands,
    first_row: int,
    rows: int,
    buffer: Pointer[float],
    width: int,
    lanes: int,
) -> None:
    stride, step, sample = width + _LINE, 6 * max(_CACHED_FLOATS // (6 * width), 1), 0
    while sample < part.samples:
        # `dot_rows` needs at least two samples, so never leave just one.
        samples = step if part.samples - sample > step + 1 else part.samples - sample
        x, y = advance(data.x, sample * width), advance(data.y, sample * part.rows + first_row)
        for row in range(0, rows, DOT_ROWS):
            weights, outputs = advance(buffer, row * stride), advance(y, row)
            dot_rows(weights, stride, rows - row, x, width, samples, outputs, part.rows, lanes)
        sample += samples


@inlined
def _finish_rows(
    part: BitmapPart, data: _BatchOperands, width: int, first_row: int, rows: int, kind: int
) -> None:
    """Add the bias. A NaN may be zero times inf, so its sum is done again without the zeros."""
    for sample in range(part.samples):
        x, y = advance(data.x, sample * width), advance(data.y, sample * part.rows)
        for row in range(first_row, first_row + rows):
            result = y[row]
            if result != result:
                bits, entry = bits_of(part, data.bitmap, row), part.starts[row] + 0
                result = dot_rest(part, bits, data.values, row, 0, entry, x, kind)
            y[row] = result + data.bias[row] if is_given(data.bias) else result
