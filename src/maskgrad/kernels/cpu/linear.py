"""Registers the CPU's back ends for `linear`, and chooses between them.

Each choice follows from the pattern, the batch, the dtypes and the processor, never from a timing,
so that a run can be repeated to the bit.
"""

import functools

import torch
from torch import Tensor

from maskgrad._torch import has_onednn_linear, onednn_linear
from maskgrad.kernels import dense
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.cpu import bitmap, bitmap_products, one_sample, tuned
from maskgrad.kernels.cpu.host import host, target_features
from maskgrad.kernels.cpu.values import KINDS
from maskgrad.kernels.interfaces import BLOCKS, LINEAR, BlockKernels, LinearKernels

# The densities up to which indices are fastest: for one sample, and for more in each direction.
_ONE_SAMPLE_DENSITY, _FORWARD_DENSITY, _BACKWARD_DENSITY = 0.25, 0.45, 0.5
# Values and indices may take this share of the dense bytes, which leaves room for all the rest.
_INDEX_BUDGET = 0.8
# With more samples than this, BLAS repays writing the matrix out for it.
_MOST_BITMAP_SAMPLES = 128
# A processor with bf16 products does them at least twice as fast, which tells from this batch on.
_BF16_SPEEDUP, _LEAST_BF16_SAMPLES = 2, 32
# MKL is the slower for a few samples, unless the matrix is too small for oneDNN's cost per call.
_ONEDNN_SAMPLES, _LEAST_ONEDNN_ELEMENTS = range(3, 64), 1 << 18


@functools.cache
def has_bf16_product() -> bool:
    """Whether the processor multiplies bf16 itself. Otherwise float32 is much the faster."""
    return "+avx512bf16" in target_features().split(",") and torch.backends.mkldnn.is_available()


def _has_room_for_indices(matrix: CompressedRows, values: Tensor) -> bool:
    size = values.element_size()
    return matrix.density * (size + matrix.column_dtype.itemsize) <= _INDEX_BUDGET * size


def _one_sample_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, is_backward: bool
) -> bool:
    return matrix.density <= _ONE_SAMPLE_DENSITY and batch.shape[0] == 1 and matrix.is_small


def _bf16_serves(matrix: CompressedRows, batch: Tensor, values: Tensor, is_backward: bool) -> bool:
    return (
        not is_backward
        and batch.dtype is values.dtype
        and batch.shape[0] >= _LEAST_BF16_SAMPLES
        and matrix.density > _FORWARD_DENSITY / _BF16_SPEEDUP
        and has_bf16_product()
        and matrix.is_small
        and dense.may_multiply_zeros(matrix, batch)
    )


def _tiles_serve(matrix: CompressedRows, batch: Tensor, values: Tensor, is_backward: bool) -> bool:
    if batch.shape[0] == 1 or not matrix.is_small:
        return False
    if is_backward:
        return matrix.density <= _BACKWARD_DENSITY or not dense.may_multiply_zeros(matrix, batch)
    return matrix.density <= _FORWARD_DENSITY and _has_room_for_indices(matrix, values)


def _bitmap_serves(
    matrix: CompressedRows, batch: Tensor, values: Tensor, is_backward: bool
) -> bool:
    samples = batch.shape[0]
    if is_backward or not matrix.is_small:
        return samples == 1 and matrix.is_small
    if matrix.density == 1 and values.dtype is torch.float32:
        return False
    return samples <= _MOST_BITMAP_SAMPLES or not dense.may_multiply_zeros(matrix, batch)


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


ONE_SAMPLE = LinearKernels(one_sample.forward, one_sample.backward, converts=True)
TILES = LinearKernels(tuned.forward, tuned.backward)
BITMAP = LinearKernels(bitmap_products.forward, bitmap_products.backward, converts=True)
DENSE = dense.make_kernels(_fastest_product)
DENSE_BF16 = dense.make_kernels(keeps_half=True)

_register = functools.partial(LINEAR.register, device="cpu", dtypes=tuple(KINDS))
_register(ONE_SAMPLE, serves=_one_sample_serves, priority=50)
_register(DENSE_BF16, serves=_bf16_serves, priority=40, dtypes=[torch.bfloat16])
_register(TILES, serves=_tiles_serve, priority=30)
_register(BITMAP, serves=_bitmap_serves, priority=20)
# What the two before it leave has no inf or NaN, or else no zero to multiply them with.
_register(DENSE, serves=lambda matrix, *_: matrix.is_small, priority=10)
BLOCKS.register(
    BlockKernels(bitmap.expand, bitmap.collect),
    device="cpu",
    dtypes=tuple(KINDS),
    serves=_blocks_serve,
    priority=10,
)
