"""Registers the CPU's back ends for `linear`, with the density at which each takes over."""

import torch
from torch import Tensor

from maskgrad.kernels import dense
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu import bitmap, tuned
from maskgrad.kernels.cpu.host import Host, host
from maskgrad.kernels.interfaces import BLOCKS, LINEAR, BlockKernels, LinearKernels

_BITMAP_DENSITY = 0.4
_CROSSOVER_DENSITY = 0.42  # With many samples, against a BLAS that uses the same registers.
# What does not grow with the batch, as a number of samples.
_SPARSE_OVERHEAD, _DENSE_OVERHEAD = 8, 20


def should_go_dense(matrix: CompressedRows, samples: int, host: Host) -> bool:
    """Whether expanding the values and calling BLAS would beat the sparse kernels."""
    if samples == 1 or matrix.density == 1:
        return samples > 1
    # Both costs are for one element, relative to dense arithmetic with many samples.
    sparse = matrix.density * (samples + _SPARSE_OVERHEAD) * host.blas_lanes / host.lanes
    return sparse > _CROSSOVER_DENSITY * (samples + _DENSE_OVERHEAD)


def _fits(matrix: CompressedRows, batch: Tensor) -> bool:
    return matrix.starts.dtype == torch.int32


def _prefers_dense(matrix: CompressedRows, batch: Tensor) -> bool:
    is_faster = _fits(matrix, batch) and should_go_dense(matrix, batch.shape[0], host())
    return is_faster and dense.may_multiply_zeros(matrix, batch)


def _prefers_bitmap(matrix: CompressedRows, batch: Tensor) -> bool:
    return batch.shape[0] == 1 and matrix.density > _BITMAP_DENSITY and _fits(matrix, batch)


_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
for kernels, serves, priority in [
    (dense.KERNELS, _prefers_dense, 30),
    (LinearKernels(bitmap.forward, bitmap.backward), _prefers_bitmap, 20),
    (LinearKernels(tuned.forward, tuned.backward), _fits, 10),
]:
    LINEAR.register(kernels, device="cpu", dtypes=_DTYPES, serves=serves, priority=priority)
BLOCKS.register(
    BlockKernels(bitmap.expand, bitmap.collect),
    device="cpu",
    dtypes=[torch.float32],
    serves=_fits,
    priority=10,
)
