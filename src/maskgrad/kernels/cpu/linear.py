"""Registers the CPU's back ends for `linear`, and chooses between them.

Each choice follows from the pattern, the batch, the dtypes and the processor, never from a timing,
so that a run can be repeated to the bit.
"""

import functools
import math

import torch
from torch import Tensor

from maskgrad._torch import has_onednn_linear, onednn_linear
from maskgrad.kernels import dense
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu import bitmap, bitmap_batches, bitmap_sample, indexed_sample, tuned
from maskgrad.kernels.cpu.host import host, target_features
from maskgrad.kernels.cpu.values import KINDS
from maskgrad.kernels.interfaces import BLOCKS, LINEAR, BlockKernels, Direction, LinearKernels

# Up to each number of samples, the density below which indices are the fastest.
_FORWARD_CROSSOVERS = ((4, 0.28), (8, 0.4), (math.inf, 0.55))
_BACKWARD_CROSSOVERS = ((1, 0.33), (16, 0.47), (64, 0.4), (math.inf, 0.47))
_HALF_FACTOR = 0.65  # With a few samples, the bitmap kernels gain more from half-precision values.
_SURELY_SPARSE = 0.1  # Up to here they are so for any call, and fit, which saves asking.
# Values and indices may take this share of the dense bytes, which leaves room for all the rest.
_INDEX_BUDGET = 0.8
_TRANSPOSED_BYTES = 6  # For each entry of a transposed pattern.
# With a larger batch than this, BLAS repays writing the matrix out for it.
_MOST_BITMAP_SAMPLES, _MOST_BACKWARD_ELEMENTS = 128, 1 << 19
_MOST_FULL_SAMPLES = 48  # Up to here BLAS is slower even on a matrix that needs no writing out.
# A processor with bf16 products does them at least twice as fast, which tells from this batch on.
_LEAST_BF16_DENSITY, _LEAST_BF16_SAMPLES = 0.28, 32
# MKL is the slower for a few samples, unless the matrix is too small for oneDNN's cost per call.
_ONEDNN_SAMPLES, _LEAST_ONEDNN_ELEMENTS = range(3, 64), 1 << 18


@functools.cache
def has_bf16_product() -> bool:
    """Whether the processor multiplies bf16 itself. Otherwise float32 is much the faster."""
    return "+avx512bf16" in target_features().split(",") and torch.backends.mkldnn.is_available()


def _prefers_indices(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    """Whether skipping the zeros beats multiplying them, at a price in memory that may be paid."""
    if matrix.density <= _SURELY_SPARSE:
        return True
    crossovers = _FORWARD_CROSSOVERS if direction == "forward" else _BACKWARD_CROSSOVERS
    samples, size, index = batch.shape[0], values.element_size(), matrix.column_dtype.itemsize
    crossover = next(density for most, density in crossovers if samples <= most)
    if matrix.density > crossover * (_HALF_FACTOR if size == 2 and samples <= 4 else 1):
        return False
    if direction == "transposed" and samples > 1:
        index += _TRANSPOSED_BYTES
    return direction == "backward" or matrix.density * (size + index) <= _INDEX_BUDGET * size


def _indexed_sample_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    return _is_one_sample(matrix, batch) and _prefers_indices(matrix, batch, values, direction)


def _is_one_sample(matrix: CompressedRows, batch: Tensor) -> bool:
    return batch.shape[0] == 1 and matrix.is_small


def _bitmap_sample_serves(matrix: CompressedRows, batch: Tensor, values: Tensor, _: str) -> bool:
    return _is_one_sample(matrix, batch) and not _is_dense_already(matrix, values)


def _bf16_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    return (
        direction == "forward"
        and batch.dtype is values.dtype
        and batch.shape[0] >= _LEAST_BF16_SAMPLES
        and matrix.density > _LEAST_BF16_DENSITY
        and has_bf16_product()
        and matrix.is_small
        and dense.may_multiply_zeros(matrix, batch)
    )


def _tiles_serve(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    return matrix.is_small and (
        _prefers_indices(matrix, batch, values, direction)
        or (direction != "forward" and not dense.may_multiply_zeros(matrix, batch))
    )


def _bitmap_batch_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    samples = batch.shape[0]
    if not matrix.is_small:
        return False
    if _is_dense_already(matrix, values):
        return 1 < samples <= _MOST_FULL_SAMPLES
    if direction == "forward":
        return samples <= _MOST_BITMAP_SAMPLES or not dense.may_multiply_zeros(matrix, batch)
    return samples <= _MOST_BITMAP_SAMPLES and samples * matrix.columns <= _MOST_BACKWARD_ELEMENTS


def _is_dense_already(matrix: CompressedRows, values: Tensor) -> bool:
    return matrix.density == 1 and values.dtype is torch.float32


def _blocks_serve(matrix: CompressedRows, values: Tensor, block: Tensor) -> bool:
    return matrix.is_small and block.dtype in (torch.float32, values.dtype)


def _fastest_product(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """A `dense.Product` by MKL, as torch would do it, or by oneDNN where that is faster."""
    is_faster = left.shape[0] in _ONEDNN_SAMPLES or host().blas_lanes < host().lanes
    if not (is_faster and right.numel() >= _LEAST_ONEDNN_ELEMENTS and has_onednn_linear()):
        return dense.torch_product(left, right, addend, out)
    if addend is out:
        return out.add_(onednn_linear(left, right.t(), None))
    return out.copy_(onednn_linear(left, right.t(), addend))


INDEXED_SAMPLE = LinearKernels(indexed_sample.forward, indexed_sample.backward, converts=True)
TILES = LinearKernels(tuned.forward, tuned.backward)
BITMAP_SAMPLE = LinearKernels(bitmap_sample.forward, bitmap_sample.backward, converts=True)
BITMAP_BATCH = LinearKernels(bitmap_batches.forward, bitmap_batches.backward, converts=True)
DENSE = dense.make_kernels(_fastest_product)
DENSE_BF16 = dense.make_kernels(keeps_half=True)

_register = functools.partial(LINEAR.register, device="cpu", dtypes=tuple(KINDS))
_register(INDEXED_SAMPLE, serves=_indexed_sample_serves, priority=60)
_register(BITMAP_SAMPLE, serves=_bitmap_sample_serves, priority=50)
_register(DENSE_BF16, serves=_bf16_serves, priority=40, dtypes=[torch.bfloat16])
_register(TILES, serves=_tiles_serve, priority=30)
_register(BITMAP_BATCH, serves=_bitmap_batch_serves, priority=20)
# What the others leave has no inf or NaN, or else no zero to multiply them with.
_register(DENSE, serves=lambda matrix, *_: matrix.is_small, priority=10)
BLOCKS.register(
    BlockKernels(bitmap.expand, bitmap.collect),
    device="cpu",
    dtypes=tuple(KINDS),
    serves=_blocks_serve,
    priority=10,
)
