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
    Vector,
    advance,
    broadcast,
    claim_task,
    host,
    inlined,
    keep_rolled,
    kernel_family,
    launch,
    load,
    load_alternate,
    read_job,
    scratch_memory,
    store,
    where_less,
    where_nan,
)
from maskgrad.kernels.window import Window


class _Pooling(NamedTuple):
    tasks: int
    planes: int
    down: Axis2d
    across: Axis2d
    line: int  # Floats in a padded input line. Each task keeps one for each output line.


class _PoolOperands(NamedTuple):
    x: Floats
    y: Floats
    scratch: Floats


def max_pool(x: Tensor, window: Window) -> Tensor | None:
    """Return the maximum of each window of a contiguous float32 batch.

    Returns None unless the stride along a line is 1 or 2, and an output line fills a vector.
    """
    size = window.output_size(x.shape[2], x.shape[3])
    if window.stride[1] > 2 or size[0] < 1 or min(size[1], x.shape[3]) < host().lanes:
        return None
    job, y = _plan(x.shape, window, torch.get_num_threads()), x.new_empty(*x.shape[:2], *size)
    launch(job, (x, y, scratch_memory(job.tasks * size[0] * job.fields.line)))
    return y


@functools.lru_cache(maxsize=256)
def _plan(shape: torch.Size, window: Window, threads: int) -> Job[_Pooling]:
    planes, (down, across) = shape[0] * shape[1], describe_axes(window, shape[2], shape[3])
    lanes, tasks = host().lanes, min(threads, planes)
    line = across.inputs + 2 * across.padding
    return Job(_pool_kernel(lanes), _Pooling(tasks, planes, down, across, line), tasks)


@kernel_family
def _pool_kernel(lanes: int) -> Callable[..., None]:
    def pool(header: Pointer[int]) -> None:
        plan, data = read_job(header, _Pooling, _PoolOperands)
        down, across, task = plan.down, plan.across, claim_task(header)
        while task < plan.tasks:
            lines = advance(data.scratch, task * down.outputs * plan.line)
            for at in range(down.outputs * plan.line):
                lines[at] = float32(-math.inf)
            first, end = plan.planes * task // plan.tasks, plan.planes * (task + 1) // plan.tasks
            for plane in range(first, end):
                image = advance(data.x, plane * down.inputs * across.inputs)
                for y in range(down.outputs):
                    line = advance(lines, y * plan.line + across.padding)
                    _pool_down(image, down, y, across.inputs, line, lanes)
                for y in range(down.outputs):
                    target = advance(data.y, (plane * down.outputs + y) * across.outputs)
                    _pool_across(advance(lines, y * plan.line), across, target, lanes)
            task = claim_task(header)

    return pool


@inlined
def _pool_down(
    image: Pointer[float], down: Axis2d, y: int, width: int, line: Pointer[float], lanes: int
) -> None:
    for start in range(0, width, lanes):
        keep_rolled()
        at, largest = min(start, width - lanes), broadcast(-math.inf, lanes)
        for tap in range(down.taps):
            keep_rolled()
            row = y * down.stride - down.padding + tap * down.dilation
            if 0 <= row < down.inputs:
                largest = _larger(largest, load(image, row * width + at, lanes))
        store(line, at, largest)


@inlined
def _pool_across(line: Pointer[float], across: Axis2d, target: Pointer[float], lanes: int) -> None:
    for start in range(0, across.outputs, lanes):
        keep_rolled()
        at, largest = min(start, across.outputs - lanes), broadcast(-math.inf, lanes)
        for tap in range(across.taps):
            keep_rolled()
            first = at * across.stride + tap * across.dilation
            if across.stride == 2:
                largest = _larger(largest, load_alternate(line, first, lanes))
            else:
                largest = _larger(largest, load(line, first, lanes))
        store(target, at, largest)


@inlined
def _larger(one: Vector, other: Vector) -> Vector:
    """NaN counts as the largest number, as in torch."""
    return where_nan(other, other, where_less(one, other, other, one))
