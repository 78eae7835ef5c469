"""Max pooling of contiguous images. Torch's kernel for that format is not vectorised."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import float32
from torch import Tensor

from maskgrad.kernels.cpu.fused.panels import Axis2d, describe_axes
from maskgrad.kernels.cpu.jit import (
    Floats,
    Job,
    Pointer,
    advance,
    claim_task,
    inlined,
    keep_rolled,
    kernel_family,
    launch,
    read_job,
    scratch_memory,
)
from maskgrad.kernels.window import Window


class _Pooling(NamedTuple):
    tasks: int
    planes: int
    down: Axis2d
    across: Axis2d
    line: int  # Floats in a padded line of the input. Each task has scratch for two.


class _PoolOperands(NamedTuple):
    x: Floats
    y: Floats
    scratch: Floats


def max_pool_into(x: Tensor, y: Tensor, window: Window) -> None:
    """Fill `y` with the maximum of each window of `x`. The caller has checked both."""
    job = _plan(x.shape, window, torch.get_num_threads())
    launch(job, (x, y, scratch_memory(2 * job.tasks * job.fields.line)))


@functools.lru_cache(maxsize=256)
def _plan(shape: torch.Size, window: Window, threads: int) -> Job[_Pooling]:
    planes, (down, across) = shape[0] * shape[1], describe_axes(window, shape[2], shape[3])
    # The spare cache line keeps the tasks' scratch apart.
    tasks, line = min(threads, planes), across.inputs + 2 * across.padding + 16
    return Job(_pool_kernel(), _Pooling(tasks, planes, down, across, line), tasks)


@kernel_family
def _pool_kernel() -> Callable[..., None]:
    def pool(header: Pointer[int]) -> None:
        plan, data = read_job(header, _Pooling, _PoolOperands)
        down, across, task = plan.down, plan.across, claim_task(header)
        starts = (across.outputs - 1) * across.stride + 1
        while task < plan.tasks:
            columns = advance(data.scratch, 2 * task * plan.line)
            windows = advance(columns, plan.line)
            first, end = plan.planes * task // plan.tasks, plan.planes * (task + 1) // plan.tasks
            for line in range(first * down.outputs, end * down.outputs):
                plane, y = divmod(line, down.outputs)
                for at in range(2 * plan.line):
                    columns[at] = float32(-math.inf)
                for tap in range(down.taps):
                    row = y * down.stride - down.padding + tap * down.dilation
                    if 0 <= row < down.inputs:
                        pixels = advance(data.x, (plane * down.inputs + row) * across.inputs)
                        _keep_larger(advance(columns, across.padding), pixels, across.inputs)
                for tap in range(across.taps):
                    _keep_larger(windows, advance(columns, tap * across.dilation), starts)
                for at in range(across.outputs):
                    keep_rolled()
                    data.y[line * across.outputs + at] = windows[at * across.stride]
            task = claim_task(header)

    return pool


@inlined
def _keep_larger(largest: Pointer[float], others: Pointer[float], count: int) -> None:
    """NaN counts as the largest number, as in torch."""
    for at in range(count):
        own, other = largest[at], others[at]
        largest[at] = other if (other > own) | (other != other) else own
