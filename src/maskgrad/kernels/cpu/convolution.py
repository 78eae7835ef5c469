"""Registers the tile kernels for `convolution`, wherever they beat torch's dense one."""

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.convolve import CONVOLUTION, ConvolutionKernels, Shape
from maskgrad.kernels.cpu import tuned
from maskgrad.kernels.window import Window

# The densities up to which the tile kernels beat torch's convolution.
_FORWARD_DENSITY, _BACKWARD_DENSITY = 0.5, 0.6
# Torch is slow with few channels in a group, and rearranges its weight for each call, which tells
# with few pixels. Indices for more than this would make the layer larger than the dense one.
_FAVOURED_DENSITY, _FEW_CHANNELS, _FEW_PIXELS = 0.65, 4, 64
_LARGE_BATCH = 1 << 19  # Elements.


def _tiles_serve(
    matrix: CompressedRows,
    batch: Tensor,
    window: Window,
    shape: Shape,
    is_backward: bool,
    is_finite: bool,
) -> bool:
    if not (matrix.is_small and is_finite):
        return matrix.is_small
    channels = matrix.columns // window.taps
    if channels == 1 and window.groups > 1:
        # Depthwise layers are bound by memory. Torch passes over it once only in channels-last.
        is_light = window.taps <= 9 and batch.numel() >= _LARGE_BATCH
        return is_backward or batch.is_contiguous() or not is_light
    if matrix.density <= (_BACKWARD_DENSITY if is_backward else _FORWARD_DENSITY):
        return True
    if channels <= _FEW_CHANNELS and (is_backward or window.groups > 1):
        return True
    return matrix.density <= _FAVOURED_DENSITY and _count_pixels(window, shape) <= _FEW_PIXELS


def _count_pixels(window: Window, shape: Shape) -> int:
    height, width = window.output_size(shape[2], shape[3])
    return shape[0] * height * width


TILES = ConvolutionKernels(tuned.convolve, tuned.convolve_backward)

CONVOLUTION.register(TILES, device="cpu", dtypes=[torch.float32], serves=_tiles_serve, priority=30)
