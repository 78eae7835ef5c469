"""The tile kernels' interface: allocates results and scratch, and launches a job.

To the kernels, a linear layer is a pointwise convolution over one line of channels-last pixels.
"""

import functools

import torch
from torch import Tensor

from maskgrad.kernels.backends import Gradients
from maskgrad.kernels.cpu.jit import Job, host, launch, scratch_memory
from maskgrad.kernels.cpu.tiled import rules
from maskgrad.kernels.cpu.tiled.schedule import TRANSPOSED, make_job
from maskgrad.kernels.cpu.tiled.stencil import Images
from maskgrad.kernels.cpu.tiled.tasks import Operands, Tiling
from maskgrad.kernels.cpu.tiled.walk import PRODUCT, SAMPLED, SCATTERED
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.window import Geometry, Window

_KEPT_JOBS = 64  # For each pattern. More would take much memory beside its values.
_POINTWISE = Window()

# The shape of a batch of two or four dimensions, and whether its channels come last in memory.
_Format = tuple[tuple[int, ...], bool]


def forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias`."""
    y = _empty(x.shape[0], matrix.rows)
    job = _find_job(matrix, _POINTWISE, (x.shape, True), (y.shape, True), PRODUCT)
    _run(job, x, None, values, bias, y)
    return y


def backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    """`grad @ matrix` if there are `values`, and the entries of `grad.T @ x` if there is an `x`."""
    inputs = (grad.shape[0], matrix.columns), True
    return _gradients(matrix, grad, x, values, _POINTWISE, inputs, (grad.shape, True))


def convolve(
    matrix: CompressedRows,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    """Return the convolution of `x`."""
    window, (samples, _, height, width), channels_last = geometry
    outputs = (samples, matrix.rows, *window.output_size(height, width)), channels_last
    y = _allocate(*outputs)
    job = _find_job(matrix, window, (x.shape, not x.is_contiguous()), outputs, PRODUCT)
    _run(job, x, None, values, bias, y)
    return y


def convolve_backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    geometry: Geometry,
) -> Gradients:
    """The gradients of the input if there are `values`, and of the values if there is an `x`."""
    window, shape, channels_last = geometry
    outputs = grad.shape, not grad.is_contiguous()
    return _gradients(matrix, grad, x, values, window, (shape, channels_last), outputs)


def _gradients(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    window: Window,
    inputs: _Format,
    outputs: _Format,
) -> Gradients:
    mode = 0 if x is None else SAMPLED
    if values is None:
        return None, _run(_find_job(matrix, window, inputs, outputs, mode), x, grad)
    (samples, *sizes), channels_last = inputs
    if window.is_pointwise and rules.should_scatter(grad.numel() // matrix.rows, host()):
        job = _find_job(matrix, window, inputs, outputs, mode | SCATTERED)
        ranges = job.fields.visits.ranges
        stacked = _allocate((ranges * samples, *sizes), channels_last)
        grad_values = _run(job, x, grad, values, None, stacked)
        return _merge(stacked, ranges), grad_values
    job = _find_job(matrix, window, inputs, outputs, mode | PRODUCT | TRANSPOSED)
    grad_x = _allocate(*inputs)
    if window.skips_pixels:
        grad_x.zero_()
    return grad_x, _run(job, grad, x, values, None, grad_x)


def _run(
    job: Job[Tiling],
    gathered: Tensor | None,
    paired: Tensor | None,
    values: Tensor | None = None,
    bias: Tensor | None = None,
    product: Tensor | None = None,
) -> Tensor | None:
    """Fill `product`, and return the sampled product if the job has one."""
    plan = job.fields
    sampled = _empty(plan.groups * plan.entries) if plan.mode & SAMPLED else None
    scratch = scratch_memory(job.tasks * plan.scratch.end)
    launch(job, Operands(gathered, paired, values, bias, product, sampled, scratch))
    return None if sampled is None else _merge(sampled, plan.groups)


def _merge(stacked: Tensor, parts: int) -> Tensor:
    """The sum of the tasks' partial results, always in the same order."""
    if parts == 1:
        return stacked
    first, second, *others = stacked.chunk(parts)
    return functools.reduce(Tensor.add_, others, first + second)


def _find_job(
    matrix: CompressedRows, window: Window, inputs: _Format, outputs: _Format, mode: int
) -> Job[Tiling]:
    """Return the job for these shapes, which is cached with the pattern."""
    jobs, threads = matrix.cache.setdefault("jobs", {}), torch.get_num_threads()
    key = (window, inputs, outputs, mode, threads)
    if (job := jobs.get(key)) is None:
        if len(jobs) >= _KEPT_JOBS:
            jobs.clear()
        images = _describe(*inputs), _describe(*outputs)
        job = jobs[key] = make_job(matrix, window, *images, mode, threads, host())
    return job


def _describe(shape: tuple[int, ...], channels_last: bool) -> Images:
    height, width = shape[2:] or (1, 1)
    return Images(shape[0], shape[1], height, width, channels_last or height * width == 1)


def _allocate(shape: tuple[int, ...], channels_last: bool) -> Tensor:
    if channels_last and len(shape) == 4:
        return _empty(shape, memory_format=torch.channels_last)
    return _empty(shape)


_empty = functools.partial(torch.empty, dtype=torch.float32, device=torch.device("cpu"))
