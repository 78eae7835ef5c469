"""Registers the tile kernels for `convolution`, wherever they beat torch's dense one."""

from torch import Tensor

from maskgrad.kernels.backends import CONVOLUTION, ProductKernels
from maskgrad.kernels.cpu.jit import KINDS
from maskgrad.kernels.cpu.tiled import calls
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.window import Geometry, Shape, Window

# The densities up to which the tile kernels beat torch's convolution.
_FORWARD_DENSITY, _BACKWARD_DENSITY = 0.5, 0.6
# Torch is slow with few channels in a group. It is also slow with few pixels, since it rearranges
# the weight in each call. Above this density, indices would make the layer larger than a dense one.
_FEW_PIXELS_DENSITY, _FEW_CHANNELS, _FEW_PIXELS = 0.65, 4, 64
_LARGE_BATCH = 1 << 19  # Elements.


def _tiles_serve(
    matrix: CompressedRows,
    batch: Tensor,
    geometry: Geometry,
    direction: str,
    is_finite: bool,
) -> bool:
    (window, shape, _), is_backward = geometry, direction != "forward"
    if not (matrix.fits_int32 and is_finite):
        return matrix.fits_int32
    channels = matrix.columns // window.taps
    if channels == 1 and window.groups > 1:
        # Depthwise layers are bound by memory. Torch is faster only in channels-last.
        is_light = window.taps <= 9 and batch.numel() >= _LARGE_BATCH
        return is_backward or batch.is_contiguous() or not is_light
    if matrix.density <= (_BACKWARD_DENSITY if is_backward else _FORWARD_DENSITY):
        return True
    if channels <= _FEW_CHANNELS and (is_backward or window.groups > 1):
        return True
    return matrix.density <= _FEW_PIXELS_DENSITY and _count_pixels(window, shape) <= _FEW_PIXELS


def _count_pixels(window: Window, shape: Shape) -> int:
    height, width = window.output_size(shape[2], shape[3])
    return shape[0] * height * width


TILES = ProductKernels(calls.convolve, calls.convolve_backward)

CONVOLUTION.register(TILES, device="cpu", dtypes=tuple(KINDS), serves=_tiles_serve, priority=30)
