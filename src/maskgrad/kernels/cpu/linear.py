"""Registers the CPU's back ends for `linear`, and chooses between them.

Each choice follows from the pattern, the batch, the dtypes and the processor, never from a timing,
so that a run can be repeated to the bit.
"""

import functools
import math

import torch
from torch import Tensor

from maskgrad._torch import has_onednn_linear, onednn_linear
from maskgrad.kernels.backends import BLOCKS, LINEAR, BlockKernels, Direction, ProductKernels, dense
from maskgrad.kernels.cpu.jit import KINDS, host, target_features
from maskgrad.kernels.cpu.rowwise import bitmap, bitmap_batches, bitmap_sample, indexed_sample
from maskgrad.kernels.cpu.tiled import calls
from maskgrad.kernels.formats import CompressedRows

# Pairs of a largest batch size and the density below which the index kernels are the fastest.
_FORWARD_CROSSOVERS = ((4, 0.28), (8, 0.4), (math.inf, 0.55))
_BACKWARD_CROSSOVERS = ((1, 0.33), (16, 0.47), (64, 0.4), (math.inf, 0.47))
_HALF_FACTOR = 0.65  # With a few samples, the bitmap kernels gain more from half-precision values.
_ALWAYS_INDEXED_DENSITY = 0.1  # Below 10% density, always use the index kernels.
# Values and indices may take this share of the dense bytes in inference.
_INDEX_BUDGET = 0.8
_TRANSPOSED_BYTES = 6  # For each entry of a transposed pattern.
# For larger batches, it is faster to expand the matrix and call BLAS.
_MAX_BITMAP_SAMPLES, _MAX_BACKWARD_ELEMENTS = 128, 1 << 19
_MAX_FULL_SAMPLES = 48  # Up to here the bitmap kernel beats BLAS even on a full matrix.
# From this density and batch size on, native bf16 products beat the float32 kernels.
_MIN_BF16_DENSITY, _MIN_BF16_SAMPLES = 0.28, 32
# oneDNN beats MKL for a few samples, unless the matrix is so small that its overhead dominates.
_ONEDNN_SAMPLES, _MIN_ONEDNN_ELEMENTS = range(3, 64), 1 << 18


@functools.cache
def has_bf16_product() -> bool:
    """Whether the processor has bf16 instructions. Without them, float32 is much faster."""
    return "+avx512bf16" in target_features().split(",") and torch.backends.mkldnn.is_available()


def _prefers_indices(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    """Whether the index kernels are the fastest for this call, and their indices small enough."""
    if matrix.density <= _ALWAYS_INDEXED_DENSITY:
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
    return batch.shape[0] == 1 and matrix.fits_int32


def _bitmap_sample_serves(matrix: CompressedRows, batch: Tensor, values: Tensor, _: str) -> bool:
    return _is_one_sample(matrix, batch) and not _is_dense_already(matrix, values)


def _bf16_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    return (
        direction == "forward"
        and batch.dtype is values.dtype
        and batch.shape[0] >= _MIN_BF16_SAMPLES
        and matrix.density > _MIN_BF16_DENSITY
        and has_bf16_product()
        and matrix.fits_int32
        and dense.zeros_are_harmless(matrix, batch)
    )


def _tiles_serve(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    return matrix.fits_int32 and (
        _prefers_indices(matrix, batch, values, direction)
        or (direction != "forward" and not dense.zeros_are_harmless(matrix, batch))
    )


def _bitmap_batch_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, direction: Direction
) -> bool:
    samples = batch.shape[0]
    if not matrix.fits_int32:
        return False
    if _is_dense_already(matrix, values):
        return 1 < samples <= _MAX_FULL_SAMPLES
    if direction == "forward":
        return samples <= _MAX_BITMAP_SAMPLES or not dense.zeros_are_harmless(matrix, batch)
    return samples <= _MAX_BITMAP_SAMPLES and samples * matrix.columns <= _MAX_BACKWARD_ELEMENTS


def _is_dense_already(matrix: CompressedRows, values: Tensor) -> bool:
    return matrix.density == 1 and values.dtype is torch.float32


def _blocks_serve(matrix: CompressedRows, values: Tensor, block: Tensor) -> bool:
    return matrix.fits_int32 and block.dtype in (torch.float32, values.dtype)


def _fastest_product(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """A `dense.MatrixProduct` by MKL, as torch would do it, or by oneDNN where that is faster."""
    is_faster = left.shape[0] in _ONEDNN_SAMPLES or host().blas_lanes < host().lanes
    if not (is_faster and right.numel() >= _MIN_ONEDNN_ELEMENTS and has_onednn_linear()):
        return dense.torch_product(left, right, addend, out)
    if addend is out:
        return out.add_(onednn_linear(left, right.t(), None))
    return out.copy_(onednn_linear(left, right.t(), addend))


INDEXED_SAMPLE = ProductKernels(
    indexed_sample.forward, indexed_sample.backward, takes_any_dtype=True
)
TILES = ProductKernels(calls.forward, calls.backward)
BITMAP_SAMPLE = ProductKernels(bitmap_sample.forward, bitmap_sample.backward, takes_any_dtype=True)
BITMAP_BATCH = ProductKernels(bitmap_batches.forward, bitmap_batches.backward, takes_any_dtype=True)
DENSE = dense.make_kernels(_fastest_product)
DENSE_BF16 = dense.make_kernels(keeps_half=True)

_register = functools.partial(LINEAR.register, device="cpu", dtypes=tuple(KINDS))
_register(INDEXED_SAMPLE, serves=_indexed_sample_serves, priority=60)
_register(BITMAP_SAMPLE, serves=_bitmap_sample_serves, priority=50)
_register(DENSE_BF16, serves=_bf16_serves, priority=40, dtypes=[torch.bfloat16])
_register(TILES, serves=_tiles_serve, priority=30)
_register(BITMAP_BATCH, serves=_bitmap_batch_serves, priority=20)
# The back ends above take every batch in which inf or NaN could meet a pruned element.
_register(DENSE, serves=lambda matrix, *_: matrix.fits_int32, priority=10)
BLOCKS.register(
    BlockKernels(bitmap.expand, bitmap.collect),
    device="cpu",
    dtypes=tuple(KINDS),
    serves=_blocks_serve,
    priority=10,
)
