"""Products of a single sample with a sparse pattern: a plain walk over its indices.

Python's overhead dominates such a short call, so each job is built once and cached.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from maskgrad.kernels.backends import Gradients
from maskgrad.kernels.cpu.jit import (
    KINDS,
    Bytes,
    Fields,
    Floats,
    Indices,
    Job,
    Pointer,
    advance,
    claim_task,
    index_at,
    inlined,
    is_given,
    kernel_family,
    launch,
    read_job,
    readable,
    value_at,
)
from maskgrad.kernels.cpu.rowwise.bitmap import count_tasks
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.precision import as_dtype

_ENTRY_COST, _ROW_COST = 4, 40  # In elements of a bitmap.


class _IndexedRows(NamedTuple):
    tasks: int
    columns: int
    task_starts: Indices  # The first row of each task.
    starts: Indices
    entry_columns: Bytes


class SampleOperands(NamedTuple):
    """What the kernels for one sample read and write."""

    bitmap: Bytes
    values: Bytes
    x: Floats
    bias: Floats
    y: Floats  # Or its gradient.
    grad_x: Floats  # A row for each task, so that no two add to one number.
    grad_values: Floats


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`ProductKernels.forward` for one sample."""
    x, values, bias = as_dtype(x, torch.float32), readable(values), as_dtype(bias, torch.float32)
    y = x.new_empty(1, matrix.rows)
    launch(_job(matrix, values.dtype, False), (None, values, x, bias, y, None, None))
    return y


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    """`ProductKernels.backward` for one sample."""
    values = None if values is None else readable(values)
    job = _job(matrix, torch.float32 if values is None else values.dtype, True)
    return launch_backward(job, matrix, None, grad, x, values)


def launch_backward(
    job: Job[Fields],
    matrix: CompressedRows,
    bitmap: Tensor | None,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
) -> Gradients:
    """Run a backward kernel that takes `SampleOperands`, and add up its tasks' input gradients."""
    grad, x = as_dtype(grad, torch.float32), as_dtype(x, torch.float32)
    grad_x = None if values is None else grad.new_empty(job.tasks, matrix.columns)
    grad_values = None if x is None else grad.new_empty(matrix.entries)
    launch(job, (bitmap, values, x, None, grad, grad_x, grad_values))
    if grad_x is not None and job.tasks > 1:
        grad_x = grad_x.sum(0, keepdim=True)
    return grad_x, grad_values


def _job(matrix: CompressedRows, dtype: torch.dtype, is_backward: bool) -> Job[_IndexedRows]:
    key = (_job, dtype, is_backward, torch.get_num_threads())
    if (job := matrix.cache.get(key)) is None:
        rows = torch.arange(matrix.rows + 1, device="cpu")
        work = _ENTRY_COST * matrix.starts.long() + _ROW_COST * rows
        tasks = count_tasks(matrix.rows, int(work[-1]), one_per_thread=is_backward)
        shares = torch.arange(tasks + 1, device="cpu") * work[-1] // tasks
        task_starts = torch.searchsorted(work, shares, out_int32=True)
        columns = matrix.narrow_columns
        fields = _IndexedRows(tasks, matrix.columns, task_starts, matrix.starts, columns)
        kernel = _backward_kernel if is_backward else _forward_kernel
        job = matrix.cache[key] = Job(kernel(KINDS[dtype], columns.element_size()), fields, tasks)
    return job


@kernel_family
def _forward_kernel(kind: int, size: int) -> Callable[..., None]:
    def indexed_forward(header: Pointer[int]) -> None:
        plan, data = read_job(header, _IndexedRows, SampleOperands)
        task = claim_task(header)
        while task < plan.tasks:
            for row in range(plan.task_starts[task], plan.task_starts[task + 1]):
                entry, end = plan.starts[row] + 0, plan.starts[row + 1]
                # Several sums, or each addition would wait for the one before.
                first = data.bias[row] if is_given(data.bias) else float32(0)
                second = third = fourth = float32(0)
                while entry + 4 <= end:
                    first += _term(plan, data, entry, kind, size)
                    second += _term(plan, data, entry + 1, kind, size)
                    third += _term(plan, data, entry + 2, kind, size)
                    fourth += _term(plan, data, entry + 3, kind, size)
                    entry += 4
                while entry < end:
                    first += _term(plan, data, entry, kind, size)
                    entry += 1
                data.y[row] = (first + second) + (third + fourth)
            task = claim_task(header)

    return indexed_forward


@inlined
def _term(plan: _IndexedRows, data: SampleOperands, entry: int, kind: int, size: int) -> float:
    return value_at(data.values, entry, kind) * data.x[index_at(plan.entry_columns, entry, size)]


@kernel_family
def _backward_kernel(kind: int, size: int) -> Callable[..., None]:
    def indexed_backward(header: Pointer[int]) -> None:
        plan, data = read_job(header, _IndexedRows, SampleOperands)
        task = claim_task(header)
        while task < plan.tasks:
            grad_x = advance(data.grad_x, task * plan.columns)
            for column in range(plan.columns if is_given(data.grad_x) else 0):
                grad_x[column] = 0.0
            for row in range(plan.task_starts[task], plan.task_starts[task + 1]):
                grad = data.y[row]
                for entry in range(plan.starts[row], plan.starts[row + 1]):
                    column = index_at(plan.entry_columns, entry, size)
                    if is_given(data.grad_x):
                        grad_x[column] += grad * value_at(data.values, entry, kind)
                    if is_given(data.grad_values):
                        data.grad_values[entry] = grad * data.x[column]
            task = claim_task(header)

    return indexed_backward
