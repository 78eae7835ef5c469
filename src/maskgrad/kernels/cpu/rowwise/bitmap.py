"""Copies between values and dense rows by way of a bitmap, which takes one bit for each element.

The bitmap is the user's memory and may have been overwritten. So every loop over it is bounded by
the number of columns and by `starts`, which are not.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from maskgrad.kernels.cpu.jit import (
    BFLOAT16,
    FLOAT32,
    KINDS,
    Bytes,
    Floats,
    Indices,
    Job,
    Kernel,
    Pointer,
    advance,
    broadcast,
    claim_task,
    count_bits,
    helper,
    inlined,
    kernel_family,
    launch,
    load,
    multiply,
    prefetch,
    read_job,
    spread,
    squeeze,
    store_as,
    value_at,
)
from maskgrad.kernels.formats import CompressedRows

_MIN_PARALLEL_ELEMENTS = 160_000
_TASKS_PER_THREAD = 4
_PREFETCH_BYTES = 1024


class BitmapPart(NamedTuple):
    """Which rows of a bitmap to visit. Each task takes an equal share of them."""

    tasks: int
    first_row: int
    rows: int
    columns: int
    entries: int
    samples: int
    starts: Indices


class _Copy(NamedTuple):
    bitmap: Bytes
    values: Bytes
    block: Floats


def count_tasks(rows: int, work: int, *, one_per_thread: bool = False) -> int:
    """Choose the number of tasks: several per thread, so that a delayed thread holds none up."""
    threads = torch.get_num_threads()
    if threads == 1 or work < _MIN_PARALLEL_ELEMENTS:
        return 1
    return min(threads if one_per_thread else threads * _TASKS_PER_THREAD, rows)


def make_job(
    kernel: Kernel, matrix: CompressedRows, tasks: int, rows: range | None = None, samples: int = 1
) -> Job[BitmapPart]:
    """Build a job over some rows, or over all."""
    first, count = (0, matrix.rows) if rows is None else (rows.start, len(rows))
    part = BitmapPart(tasks, first, count, matrix.columns, matrix.entries, samples, matrix.starts)
    return Job(kernel, part, tasks)


def expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    """Fill a block of dense rows, which is float32 or has the dtype of the values."""
    # Nothing is computed, so float16 can be copied as if it were bf16.
    kinds = (KINDS[values.dtype], FLOAT32) if block.dtype == torch.float32 else (BFLOAT16,) * 2
    _copy(_expand_kernel(*kinds), matrix, values, first_row, block)


def collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    """Write the entries of a block of dense rows to `values`."""
    if values.dtype == torch.float32:
        _copy(_collect_kernel(), matrix, values, first_row, block)
    else:
        wide = values.float()
        _copy(_collect_kernel(), matrix, wide, first_row, block.float())
        values.copy_(wide)


def _copy(
    kernel: Kernel, matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor
) -> None:
    rows = range(first_row, first_row + block.shape[0])
    job = make_job(kernel, matrix, count_tasks(len(rows), block.numel()), rows)
    launch(job, _Copy(matrix.bitmap_memory(), values, block))


@kernel_family
def _expand_kernel(kind: int, block_kind: int) -> Callable[..., None]:
    def expand_block(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, _Copy)
        task = claim_task(header)
        while task < part.tasks:
            for index in range(*task_rows(part, task)):
                row, start = part.first_row + index, index * part.columns
                expand_row(part, data.bitmap, data.values, row, data.block, start, kind, block_kind)
            task = claim_task(header)

    return expand_block


@kernel_family
def _collect_kernel() -> Callable[..., None]:
    def collect_block(header: Pointer[int]) -> None:
        part, data = read_job(header, BitmapPart, _Copy)
        task = claim_task(header)
        while task < part.tasks:
            for index in range(*task_rows(part, task)):
                row, dense = part.first_row + index, advance(data.block, index * part.columns)
                collect_row(part, data.bitmap, data.values, row, dense, float32(1))
            task = claim_task(header)

    return collect_block


@inlined
def task_rows(part: BitmapPart, task: int) -> tuple[int, int]:
    """The first and the end of a task's rows, counted from `part.first_row`."""
    return part.rows * task // part.tasks, part.rows * (task + 1) // part.tasks


@inlined
def bits_of(part: BitmapPart, bitmap: Pointer[int], row: int) -> Pointer[int]:
    """Where a row of the bitmap starts."""
    return advance(bitmap, row * ((part.columns + 7) >> 3))


@inlined
def count_steps(part: BitmapPart, entry: int) -> int:
    """Count the steps of 32 columns that a row can take without reading past the last value."""
    return min(part.columns, part.entries - entry) >> 5


@inlined
def has_bit(bits: Pointer[int], column: int) -> bool:
    """Whether a row has an entry in this column."""
    return (bits[column >> 3] >> (column & 7)) & 1 != 0


@inlined
def prefetch_values(values: Pointer[int], entry: int, kind: int) -> None:
    """Prefetch the next values. The hardware prefetcher stops at each page boundary."""
    prefetch(values, entry * (4 if kind == FLOAT32 else 2) + _PREFETCH_BYTES)


@helper
def expand_row(
    part: BitmapPart,
    bitmap: Pointer[int],
    values: Pointer[int],
    row: int,
    dense: Pointer[float],
    start: int,
    kind: int,
    dense_kind: int,
) -> None:
    """Write a row to `dense[start:]`."""
    bits, entry, column = bits_of(part, bitmap, row), part.starts[row] + 0, 0
    for _ in range(count_steps(part, entry)):
        prefetch_values(values, entry, kind)
        for octet in range(4):
            byte = bits[(column >> 3) + octet]
            at = start + column + 8 * octet
            store_as(dense, at, spread(values, entry, byte, kind), dense_kind)
            entry += count_bits(byte)
        column += 32
    while column + 8 <= part.columns and entry + 8 <= part.entries:
        byte = bits[column >> 3]
        store_as(dense, start + column, spread(values, entry, byte, kind), dense_kind)
        entry += count_bits(byte)
        column += 8
    for rest in range(column, part.columns):
        is_entry = has_bit(bits, rest)
        value = value_at(values, min(entry, part.entries - 1), kind)
        store_as(dense, start + rest, value if is_entry else float32(0), dense_kind)
        entry += is_entry


@helper
def collect_row(
    part: BitmapPart,
    bitmap: Pointer[int],
    values: Pointer[int],
    row: int,
    dense: Pointer[float],
    scale: float,
) -> None:
    """Write a dense row's entries, times `scale`, to float32 values."""
    bits, entry, end = bits_of(part, bitmap, row), part.starts[row] + 0, part.starts[row + 1]
    scales, column = broadcast(scale, 8), 0
    # A vector may not reach into the next row, which another thread may have written.
    while column + 8 <= part.columns and entry + 8 <= end:
        byte = bits[column >> 3]
        store_as(values, entry, multiply(squeeze(load(dense, column, 8), byte), scales), FLOAT32)
        entry += count_bits(byte)
        column += 8
    # To avoid a branch, write every column; the next one overwrites it unless it is an entry.
    while column < part.columns and entry < end:
        store_as(values, entry, dense[column] * scale, FLOAT32)
        entry += has_bit(bits, column)
        column += 1


@helper
def dot_rest(
    part: BitmapPart,
    bits: Pointer[int],
    values: Pointer[int],
    row: int,
    column: int,
    entry: int,
    x: Pointer[float],
    kind: int,
) -> float:
    """A row's product with `x` from a column and its entry on, without multiplying any zero."""
    end, result = part.starts[row + 1], float32(0)
    while column < part.columns and entry < end:
        is_entry = has_bit(bits, column)
        term = value_at(values, entry, kind) * x[column]
        result += term if is_entry else float32(0)
        entry += is_entry
        column += 1
    return result
