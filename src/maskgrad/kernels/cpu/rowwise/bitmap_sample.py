"""Products of one sample with a well-filled pattern, which read its bitmap and no index.

Reading the values is most of the work, so they stay in their own dtype. The zeros between them are
multiplied too. Where that gives NaN, as zero times inf does, the row is done again without them.
"""

from collections.abc import Callable

import torch
from numba import float32
from torch import Tensor

from maskgrad.kernels.backends import Gradients
from maskgrad.kernels.cpu.jit import (
    KINDS,
    Job,
    Pointer,
    Vector,
    add,
    advance,
    broadcast,
    claim_task,
    count_bits,
    inlined,
    is_given,
    kernel_family,
    launch,
    load,
    multiply_add,
    read_job,
    readable,
    spread,
    store,
    total,
    value_at,
)
from maskgrad.kernels.cpu.rowwise.bitmap import (
    BitmapPart,
    bits_of,
    collect_row,
    count_steps,
    count_tasks,
    dot_rest,
    has_bit,
    make_job,
    prefetch_values,
    task_rows,
)
from maskgrad.kernels.cpu.rowwise.indexed_sample import SampleOperands, launch_backward
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.precision import as_dtype


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`ProductKernels.forward` for one sample."""
    x, values, bias = as_dtype(x, torch.float32), readable(values), as_dtype(bias, torch.float32)
    y = x.new_empty(1, matrix.rows)
    operands = SampleOperands(matrix.bitmap_memory(), values, x, bias, y, None, None)
    launch(_job(matrix, values.dtype, False), operands)
    return y


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    """`ProductKernels.backward` for one sample."""
    values = None if values is None else readable(values)
    job = _job(matrix, torch.float32 if values is None else values.dtype, True)
    return launch_backward(job, matrix, matrix.bitmap(), grad, x, values)


def _job(matrix: CompressedRows, dtype: torch.dtype, is_backward: bool) -> Job[BitmapPart]:
    key = (_job, dtype, is_backward, torch.get_num_threads())
    if (job := matrix.cache.get(key)) is None:
        tasks = count_tasks(matrix.rows, matrix.rows * matrix.columns, one_per_thread=is_backward)
        kernel = _backward_kernel if is_backward else _forward_kernel
        job = matrix.cache[key] = make_job(kernel(KINDS[dtype]), matrix, tasks)
    return job


@kernel_family
def _forward_kernel(kind: int) -> Callable[..., None]:
    def bitmap_forward(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, SampleOperands)
        task = claim_task(header)
        while task < part.tasks:
            for row in range(*task_rows(part, task)):
                result = _dot_row(part, data, row, kind)
                data.y[row] = result + data.bias[row] if is_given(data.bias) else result
            task = claim_task(header)

    return bitmap_forward


@inlined
def _dot_row(part: BitmapPart, data: SampleOperands, row: int, kind: int) -> float:
    bits, entry, octet = bits_of(part, data.bitmap, row), part.starts[row] + 0, 0
    if entry == part.starts[row + 1]:
        return float32(0)
    first = second = third = fourth = broadcast(0.0, 8)
    for _ in range(count_steps(part, entry)):
        prefetch_values(data.values, entry, kind)
        first, entry = _add_octet(data, bits, octet, entry, first, kind)
        second, entry = _add_octet(data, bits, octet + 1, entry, second, kind)
        third, entry = _add_octet(data, bits, octet + 2, entry, third, kind)
        fourth, entry = _add_octet(data, bits, octet + 3, entry, fourth, kind)
        octet += 4
    while octet < part.columns >> 3 and entry + 8 <= part.entries:
        first, entry = _add_octet(data, bits, octet, entry, first, kind)
        octet += 1
    result, column = total(add(add(first, second), add(third, fourth))), 8 * octet
    if result != result:
        result, column, entry = float32(0), 0, part.starts[row] + 0
    return result + dot_rest(part, bits, data.values, row, column, entry, data.x, kind)


@inlined
def _add_octet(
    data: SampleOperands, bits: Pointer[int], octet: int, entry: int, sums: Vector, kind: int
) -> tuple[Vector, int]:
    byte = bits[octet]
    weights = spread(data.values, entry, byte, kind)
    return multiply_add(weights, load(data.x, 8 * octet, 8), sums), entry + count_bits(byte)


@kernel_family
def _backward_kernel(kind: int) -> Callable[..., None]:
    def bitmap_backward(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, SampleOperands)
        task = claim_task(header)
        while task < part.tasks:
            grad_x = advance(data.grad_x, task * part.columns)
            for column in range(part.columns if is_given(data.grad_x) else 0):
                grad_x[column] = 0.0
            for row in range(*task_rows(part, task)):
                if is_given(data.grad_x):
                    _add_row(part, data, row, grad_x, kind)
                if is_given(data.grad_values):
                    collect_row(part, data.bitmap, data.grad_values, row, data.x, data.y[row])
            task = claim_task(header)

    return bitmap_backward


@inlined
def _add_row(
    part: BitmapPart, data: SampleOperands, row: int, grad_x: Pointer[float], kind: int
) -> None:
    bits, entry, end = bits_of(part, data.bitmap, row), part.starts[row] + 0, part.starts[row + 1]
    grad, column = data.y[row], 0
    grads, stop = broadcast(grad, 8), min(end, part.entries - 7) if grad * 0 == 0 else 0
    while column + 8 <= part.columns and entry < stop:
        byte = bits[column >> 3]
        weights = spread(data.values, entry, byte, kind)
        store(grad_x, column, multiply_add(weights, grads, load(grad_x, column, 8)))
        entry += count_bits(byte)
        column += 8
    while column < part.columns and entry < end:
        is_entry = has_bit(bits, column)
        term = grad * value_at(data.values, entry, kind)
        grad_x[column] += term if is_entry else float32(0)
        entry += is_entry
        column += 1
