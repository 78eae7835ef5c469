"""The back end's interface: allocates results and scratch, and launches the right kernel."""

import threading

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu.host import host
from maskgrad.kernels.cpu.launcher import Kernel, launch
from maskgrad.kernels.cpu.scalar import Block, Rows, copy_kernel
from maskgrad.kernels.cpu.schedule import choose_split, make_schedule
from maskgrad.kernels.cpu.walk import PRODUCT, SAMPLED, TRANSPOSED, Operands, Schedule, walk_kernel

_KEPT_SCRATCH_FLOATS = 8 << 20
_KEPT_SCHEDULES = 256
_per_thread = threading.local()


def prefers_dense(matrix: CompressedRows, samples: int) -> bool:
    return matrix.density > 0.5


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    product, _ = _walk(matrix, x, None, values, bias)
    assert product is not None
    return product


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if values is None:
        assert x is not None
        return _walk(matrix, x, grad, None, None)
    return _walk(matrix.transposed, grad, x, values, None)


def expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    _copy(copy_kernel(True), matrix, values, first_row, block)


def collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    _copy(copy_kernel(False), matrix, values, first_row, block)


def _copy(
    kernel: Kernel, matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor
) -> None:
    tasks = torch.get_num_threads()
    plan = Rows(tasks, first_row, len(block), matrix.columns, matrix.starts, matrix.entry_columns)
    launch(kernel, plan, Block(values, block), tasks)


def _walk(
    matrix: CompressedRows,
    gathered: Tensor,
    paired: Tensor | None,
    values: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The product if `values` is given, and the sampled product if `paired` is."""
    mode = PRODUCT * (values is not None) + SAMPLED * (paired is not None)
    mode += TRANSPOSED * (matrix.order is not None)
    kernel, plan = _plan(matrix, gathered.shape[0], mode)
    tasks = plan.groups * plan.ranges
    product = None if values is None else gathered.new_empty(plan.samples, plan.rows)
    sampled = None if paired is None else gathered.new_zeros(plan.groups * plan.entries)
    scratch = _scratch(tasks * plan.task_floats)
    launch(kernel, plan, Operands(gathered, paired, values, bias, product, sampled, scratch), tasks)
    if sampled is not None and plan.groups > 1:
        sampled = sampled.view(plan.groups, plan.entries).sum(0)
    return product, sampled


def _plan(matrix: CompressedRows, samples: int, mode: int) -> tuple[Kernel, Schedule]:
    plans = matrix.memo.setdefault("plans", {})
    key = (samples, mode, torch.get_num_threads(), host())
    if (plan := plans.get(key)) is None:
        if len(plans) >= _KEPT_SCHEDULES:
            plans.clear()
        split = choose_split(matrix, *key)
        kernel = walk_kernel(split.tile, min(split.tile, host().lanes), mode)
        plan = plans[key] = kernel, make_schedule(matrix, samples, mode, split, host())
    return plan


def _scratch(floats: int) -> Tensor:
    """Memory for the calling thread's next kernel, kept because fresh pages are slow to touch."""
    scratch = getattr(_per_thread, "scratch", None)
    if scratch is None or scratch.shape[0] < floats:
        scratch = torch.empty(floats, dtype=torch.float32, device="cpu")
        if floats <= _KEPT_SCRATCH_FLOATS:
            _per_thread.scratch = scratch
    return scratch
