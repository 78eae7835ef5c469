"""Products of a few samples with a well-filled pattern, which read its bitmap and no index.

Reading the values is most of the work, so they stay in their own dtype. The zeros between them are
multiplied too. Where that gives NaN, as zero times inf does, the row is done again without them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu.bitmap import (
    BitmapPart,
    bits_of,
    collect_row,
    count_tasks,
    dot_rest,
    expand_row,
    has_bit,
    make_job,
    prefetch_values,
    share_of,
)
from maskgrad.kernels.cpu.compiler import helper, inlined, kernel_family
from maskgrad.kernels.cpu.host import host
from maskgrad.kernels.cpu.launcher import Bytes, Floats, Job, launch
from maskgrad.kernels.cpu.one_sample import SampleOperands, launch_backward
from maskgrad.kernels.cpu.pointers import Pointer, advance, claim_task, is_given, read_job
from maskgrad.kernels.cpu.values import FLOAT32, KINDS, count_bits, readable, spread, value_at
from maskgrad.kernels.cpu.vectors import Vector, add, broadcast, load, multiply_add, store, total
from maskgrad.kernels.interfaces import Gradients
from maskgrad.kernels.precision import as_dtype

_LINE = 16  # Floats in a cache line, which every vector's length divides.
_PANEL_ROWS = 4
_PANEL_COLUMNS = 1024  # So that this much of a panel stays in the level 1 cache.


class _PanelOperands(NamedTuple):
    bitmap: Bytes
    values: Bytes
    x: Floats  # Each sample is padded with zeros to whole cache lines.
    bias: Floats
    y: Floats
    panels: Floats  # One for each task.


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`LinearKernels.forward`."""
    x, values, bias = as_dtype(x, torch.float32), readable(values), as_dtype(bias, torch.float32)
    samples = x.shape[0]
    y = x.new_empty(samples, matrix.rows)
    if samples == 1:
        job = _sample_job(matrix, values.dtype, False)
        launch(job, (matrix.bitmap(), values, x, bias, y, None, None))
        return y
    if padding := -matrix.columns % _LINE:
        x = torch.constant_pad_nd(x, (0, padding))
    tasks = count_tasks(-(-matrix.rows // _PANEL_ROWS), matrix.rows * matrix.columns * samples // 2)
    panels = x.new_empty(tasks, _PANEL_ROWS, x.shape[1] + _LINE)
    job = make_job(_panel_kernel(KINDS[values.dtype], host().lanes), matrix, tasks, samples=samples)
    launch(job, _PanelOperands(matrix.bitmap(), values, x, bias, y, panels))
    return y


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    """`LinearKernels.backward`, for one sample only."""
    values = None if values is None else readable(values)
    job = _sample_job(matrix, torch.float32 if values is None else values.dtype, True)
    return launch_backward(job, matrix, matrix.bitmap(), grad, x, values)


def _sample_job(matrix: CompressedRows, dtype: torch.dtype, is_backward: bool) -> Job[BitmapPart]:
    key = (_sample_job, dtype, is_backward, torch.get_num_threads())
    if (job := matrix.memo.get(key)) is None:
        tasks = count_tasks(matrix.rows, matrix.rows * matrix.columns, one_per_thread=is_backward)
        kernel = _backward_kernel if is_backward else _forward_kernel
        job = matrix.memo[key] = make_job(kernel(KINDS[dtype]), matrix, tasks)
    return job


@kernel_family
def _forward_kernel(kind: int) -> Callable[..., None]:
    def bitmap_forward(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, SampleOperands)
        task = claim_task(header)
        while task < part.tasks:
            for row in range(*share_of(part, task)):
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
    while octet + 4 <= part.columns >> 3 and entry + 32 <= part.entries:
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
            for row in range(*share_of(part, task)):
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


@kernel_family
def _panel_kernel(kind: int, lanes: int) -> Callable[..., None]:
    """Expands a panel of four rows at a time, and multiplies it with all samples, two or more."""

    def bitmap_panels(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, _PanelOperands)
        width = (part.columns + _LINE - 1) // _LINE * _LINE
        # The spare line keeps the rows of a panel out of each other's cache sets.
        stride, count = width + _LINE, (part.rows + _PANEL_ROWS - 1) // _PANEL_ROWS
        task = claim_task(header)
        while task < part.tasks:
            panel = advance(data.panels, task * _PANEL_ROWS * stride)
            for index in range(_PANEL_ROWS * stride):
                panel[index] = 0.0
            for index in range(count * task // part.tasks, count * (task + 1) // part.tasks):
                first = index * _PANEL_ROWS
                rows = min(part.rows - first, _PANEL_ROWS)
                for row in range(first, first + rows):
                    start = (row - first) * stride
                    expand_row(part, data.bitmap, data.values, row, panel, start, kind, FLOAT32)
                _multiply_panel(part, data, panel, width, first, rows, lanes)
                _finish_rows(part, data, width, first, rows, kind)
            task = claim_task(header)

    return bitmap_panels


@helper
def _multiply_panel(
    part: BitmapPart,
    data: _PanelOperands,
    panel: Pointer[float],
    width: int,
    first_row: int,
    rows: int,
    lanes: int,
) -> None:
    stride, zeros = width + _LINE, broadcast(0.0, lanes)
    for start in range(0, width, _PANEL_COLUMNS):
        end, sample = min(start + _PANEL_COLUMNS, width), 0
        while sample < part.samples:
            # Three samples fill the registers. Pairs mop up, since a single one would be slow.
            left = part.samples - sample
            count = 3 if left == 3 or left > 4 else 2
            x, y = advance(data.x, sample * width), advance(data.y, sample * part.rows + first_row)
            first = second = third = (zeros, zeros, zeros, zeros)
            if count == 3:
                for column in range(start, end, lanes):
                    weights = _load_column(advance(panel, column), stride, lanes)
                    first = _add_products(weights, load(x, column, lanes), first)
                    second = _add_products(weights, load(x, column + width, lanes), second)
                    third = _add_products(weights, load(x, column + 2 * width, lanes), third)
                _add_totals(advance(y, 2 * part.rows), third, rows, start == 0)
            else:
                for column in range(start, end, lanes):
                    weights = _load_column(advance(panel, column), stride, lanes)
                    first = _add_products(weights, load(x, column, lanes), first)
                    second = _add_products(weights, load(x, column + width, lanes), second)
            _add_totals(y, first, rows, start == 0)
            _add_totals(advance(y, part.rows), second, rows, start == 0)
            sample += count


_Four = tuple[Vector, Vector, Vector, Vector]


@inlined
def _load_column(panel: Pointer[float], stride: int, lanes: int) -> _Four:
    return (
        load(panel, 0, lanes),
        load(panel, stride, lanes),
        load(panel, 2 * stride, lanes),
        load(panel, 3 * stride, lanes),
    )


@inlined
def _add_products(weights: _Four, x: Vector, sums: _Four) -> _Four:
    return (
        multiply_add(weights[0], x, sums[0]),
        multiply_add(weights[1], x, sums[1]),
        multiply_add(weights[2], x, sums[2]),
        multiply_add(weights[3], x, sums[3]),
    )


@inlined
def _add_totals(y: Pointer[float], sums: _Four, rows: int, is_first: bool) -> None:
    totals = (total(sums[0]), total(sums[1]), total(sums[2]), total(sums[3]))
    for row in range(_PANEL_ROWS):
        if row < rows:
            y[row] = totals[row] if is_first else y[row] + totals[row]


@inlined
def _finish_rows(
    part: BitmapPart, data: _PanelOperands, width: int, first_row: int, rows: int, kind: int
) -> None:
    for sample in range(part.samples):
        x, y = advance(data.x, sample * width), advance(data.y, sample * part.rows)
        for row in range(first_row, first_row + rows):
            result = y[row]
            if result != result:
                bits, entry = bits_of(part, data.bitmap, row), part.starts[row] + 0
                result = dot_rest(part, bits, data.values, row, 0, entry, x, kind)
            y[row] = result + data.bias[row] if is_given(data.bias) else result
