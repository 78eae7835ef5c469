"""The back end's interface: allocates results and scratch, and launches the right kernel."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu import rules
from maskgrad.kernels.cpu.host import host
from maskgrad.kernels.cpu.launcher import Job, launch
from maskgrad.kernels.cpu.schedule import make_schedule
from maskgrad.kernels.cpu.walk import (
    PRODUCT,
    SAMPLED,
    SCATTERED,
    TRANSPOSED,
    UNROLLED,
    Operands,
    Tiling,
    walk_kernel,
)

_KEPT_SCRATCH_FLOATS = 8 << 20
_KEPT_PLANS = 1024
_per_thread = threading.local()


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    return _walk(matrix, x.shape[0], PRODUCT, x, None, values, bias)[0]


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    samples, mode = grad.shape[0], 0 if x is None else SAMPLED
    if values is None:
        return _walk(matrix, samples, mode, x, grad, None)
    if rules.should_scatter(matrix, samples, host()):
        return _walk(matrix, samples, mode | SCATTERED, x, grad, values)
    return _walk(matrix.transposed, samples, mode | PRODUCT | TRANSPOSED, grad, x, values)


def _walk(
    matrix: CompressedRows,
    samples: int,
    mode: int,
    gathered: Tensor | None,
    paired: Tensor | None,
    values: Tensor | None,
    bias: Tensor | None = None,
) -> tuple[Any, Any]:
    """The product and the sampled product, or None for one that `mode` leaves out."""
    plan = _plan(_plan_walk, matrix, samples, mode)
    groups, ranges = plan.fields.groups, plan.fields.ranges
    product = sampled = None
    if mode & PRODUCT:
        product = _empty(samples, matrix.rows)
    elif mode & SCATTERED:
        product = _empty(ranges * samples, matrix.columns)
    if mode & SAMPLED:
        sampled = _empty(groups * matrix.entries)
    scratch = _scratch(plan.tasks * plan.fields.task_floats)
    launch(plan, Operands(gathered, paired, values, bias, product, sampled, scratch))
    return _merge(product, ranges if mode & SCATTERED else 1), _merge(sampled, groups)


def _merge(stacked: Tensor | None, parts: int) -> Tensor | None:
    """The sum of the tasks' partial results, always in the same order."""
    if stacked is None or parts == 1:
        return stacked
    first, second, *others = stacked.chunk(parts)
    return functools.reduce(Tensor.add_, others, first + second)


def _plan(make: Callable[..., Job[Any]], matrix: CompressedRows, *arguments: int) -> Job[Any]:
    """`make(matrix, threads, *arguments)`, remembered with the pattern."""
    plans, threads = matrix.memo.setdefault("plans", {}), torch.get_num_threads()
    key = (make, threads, arguments)
    if (plan := plans.get(key)) is None:
        if len(plans) >= _KEPT_PLANS:
            plans.clear()
        plan = plans[key] = make(matrix, threads, *arguments)
    return plan


def _plan_walk(matrix: CompressedRows, threads: int, samples: int, mode: int) -> Job[Tiling]:
    split = rules.choose_split(matrix, samples, mode, threads, host())
    unrolled = UNROLLED if rules.should_unroll(split.tile, mode, host()) else 0
    kernel = walk_kernel(split.tile, min(split.tile, host().lanes), mode | unrolled)
    schedule = make_schedule(matrix, samples, mode, split, host())
    return Job(kernel, schedule, split.groups * split.ranges)


def _scratch(floats: int) -> Tensor:
    """Memory for the calling thread's next kernel, kept because fresh pages are slow to touch."""
    scratch = getattr(_per_thread, "scratch", None)
    if scratch is None or scratch.shape[0] < floats:
        scratch = _empty(floats)
        if floats <= _KEPT_SCRATCH_FLOATS:
            _per_thread.scratch = scratch
    return scratch


_empty = functools.partial(torch.empty, dtype=torch.float32, device=torch.device("cpu"))
