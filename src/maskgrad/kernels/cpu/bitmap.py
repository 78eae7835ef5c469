"""The kernel for well-filled patterns, which reads one bit for each element instead of an index.

Eight columns share a byte, which picks the shuffle between their values and their dense places.
The last few values of a row go by index, since a vector could reach past its end.
"""

import functools
from typing import Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu.compiler import inlined, kernel_family
from maskgrad.kernels.cpu.launcher import Bytes, Floats, Indices, Job, launch
from maskgrad.kernels.cpu.pointers import advance, claim_task, is_given, read_job
from maskgrad.kernels.cpu.vectors import add, broadcast, keep, load, multiply, shuffle, store, total

# Bits of the kernel's mode. The first two copy a dense block; the others serve a single sample.
EXPAND, COLLECT, FORWARD, INPUT_GRADIENT, VALUE_GRADIENT = 1, 2, 4, 8, 16


class Sweep(NamedTuple):
    """Which rows to visit. Each task takes an equal share of them."""

    tasks: int
    first_row: int
    rows: int
    columns: int
    starts: Indices
    entry_columns: Indices
    bitmap: Bytes
    spreading: Indices  # For each byte and column, which of the next values it has, or -1.
    packing: Indices  # For each byte and value, its column.
    counts: Indices


class Arrays(NamedTuple):
    values: Floats = None
    dense: Floats = None  # The block of rows, or the one input sample.
    bias: Floats = None
    outputs: Floats = None  # The one output sample, or its gradient.
    grad_inputs: Floats = None  # A row of zeros for each task.
    grad_values: Floats = None


def make_sweep(matrix: CompressedRows, first_row: int, rows: int, tasks: int) -> Sweep:
    if "bitmap" not in matrix.memo:
        columns, width = matrix.entry_columns, (matrix.columns + 7) // 8
        bitmap = columns.new_zeros(matrix.rows * width, dtype=torch.uint8)
        places = matrix.entry_rows().long().mul_(width).add_(columns >> 3)
        matrix.memo["bitmap"] = bitmap.index_add_(0, places, (1 << (columns & 7)).byte())
    pattern = (matrix.starts, matrix.entry_columns, matrix.memo["bitmap"])
    return Sweep(tasks, first_row, rows, matrix.columns, *pattern, *_shuffle_tables())


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """The product with one sample."""
    y = x.new_empty(1, matrix.rows)
    launch(_plan(matrix, FORWARD, 0, matrix.rows), Arrays(values, x, bias, y))
    return y


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients for one sample."""
    mode = INPUT_GRADIENT * (values is not None) | VALUE_GRADIENT * (x is not None)
    plan = _plan(matrix, mode, 0, matrix.rows)
    grad_x = None if values is None else grad.new_zeros(plan.tasks, matrix.columns)
    grad_values = None if x is None else grad.new_empty(matrix.entries)
    launch(plan, Arrays(values, x, None, grad, grad_x, grad_values))
    return None if grad_x is None else grad_x.sum(0, keepdim=True), grad_values


def expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    """Fill a block of dense rows."""
    launch(_plan(matrix, EXPAND, first_row, len(block)), Arrays(values, block))


def collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    """Write the entries of a block of dense rows to `values`."""
    launch(_plan(matrix, COLLECT, first_row, len(block)), Arrays(dense=block, grad_values=values))


def _plan(matrix: CompressedRows, mode: int, first_row: int, rows: int) -> Job[Sweep]:
    tasks = min(torch.get_num_threads(), rows) if rows * matrix.columns > 160_000 else 1
    key = ("bitmap", mode, first_row, rows, tasks)
    if key not in matrix.memo:
        sweep = make_sweep(matrix, first_row, rows, tasks)
        matrix.memo[key] = Job(sweep_kernel(mode), sweep, tasks)
    return matrix.memo[key]


@functools.cache
def _shuffle_tables() -> tuple[Tensor, Tensor, Tensor]:
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    spreading = bits.cumsum(1) * bits - 1
    packing = bits.argsort(dim=1, descending=True, stable=True)
    return spreading.int(), packing.int(), bits.sum(1).int()


@kernel_family
def sweep_kernel(mode: int) -> Any:
    def sweep(header: Any) -> None:
        plan, data = read_job(header, Sweep, Arrays)
        task = claim_task(header)
        while task < plan.tasks:
            for row in range(plan.rows * task // plan.tasks, plan.rows * (task + 1) // plan.tasks):
                dense = advance(data.dense, row * plan.columns if mode & (EXPAND | COLLECT) else 0)
                grad_inputs = advance(data.grad_inputs, task * plan.columns)
                _sweep_row(plan, data, plan.first_row + row, dense, grad_inputs, mode)
            task = claim_task(header)

    return sweep


@inlined
def _sweep_row(
    plan: Sweep, data: Arrays, row: int, dense: Any, grad_inputs: Any, mode: int
) -> None:
    bits = advance(plan.bitmap, row * ((plan.columns + 7) // 8))
    entry, end, column = plan.starts[row] + 0, plan.starts[row + 1], 0
    grad = data.outputs[row] if mode & (INPUT_GRADIENT | VALUE_GRADIENT) else float32(1)
    grads, sums = broadcast(grad, 8), broadcast(0.0, 8)
    while entry + 8 <= end:
        byte = bits[column >> 3]
        if mode & (EXPAND | FORWARD | INPUT_GRADIENT):
            spreading = advance(plan.spreading, 8 * byte)
            weights = shuffle(load(data.values, entry, 8), spreading)
            # Absent columns are cleared after multiplying, since 0 times inf would be NaN.
            if mode & EXPAND:
                store(dense, column, keep(weights, spreading))
            elif mode & FORWARD:
                sums = add(sums, keep(multiply(weights, load(dense, column, 8)), spreading))
            else:
                terms = keep(multiply(weights, grads), spreading)
                store(grad_inputs, column, add(load(grad_inputs, column, 8), terms))
        if mode & (COLLECT | VALUE_GRADIENT):
            packed = shuffle(load(dense, column, 8), advance(plan.packing, 8 * byte))
            store(data.grad_values, entry, multiply(packed, grads))
        entry += plan.counts[byte]
        column += 8
    if mode & EXPAND:
        for rest in range(column, plan.columns):
            dense[rest] = 0.0
    result = total(sums)
    for last in range(entry, end):
        column = plan.entry_columns[last]
        if mode & EXPAND:
            dense[column] = data.values[last]
        if mode & FORWARD:
            result += data.values[last] * dense[column]
        if mode & INPUT_GRADIENT:
            grad_inputs[column] += data.values[last] * grad
        if mode & (COLLECT | VALUE_GRADIENT):
            data.grad_values[last] = dense[column] * grad
    if mode & FORWARD:
        data.outputs[row] = result + data.bias[row] if is_given(data.bias) else result
