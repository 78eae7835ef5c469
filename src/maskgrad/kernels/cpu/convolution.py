"""Registers the tile kernels for `convolution`, wherever they beat torch's dense product."""

import torch
from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.convolve import CONVOLUTION, ConvolutionKernels, Shape
from maskgrad.kernels.cpu import tuned
from maskgrad.kernels.dense_convolution import find_live_channels
from maskgrad.kernels.window import Window

_CROSSOVER_DENSITY = 0.5


def _fits(matrix: CompressedRows, batch: Tensor, *details: object) -> bool:
    return matrix.starts.dtype == torch.int32


def _beats_dense(
    matrix: CompressedRows, batch: Tensor, window: Window, shape: Shape, is_sampled: bool
) -> bool:
    if not _fits(matrix, batch) or (matrix.columns == window.taps and window.groups > 1):
        return False
    return (
        matrix.density < 0.03
        or find_live_channels(matrix, window).matrix.density < _CROSSOVER_DENSITY
    )


_KERNELS = ConvolutionKernels(tuned.convolve, tuned.convolve_backward)
_DTYPES = (torch.float32,)
CONVOLUTION.register(_KERNELS, device="cpu", dtypes=_DTYPES, serves=_beats_dense, priority=20)
# The dense product declines a batch with inf or NaN.
CONVOLUTION.register(_KERNELS, device="cpu", dtypes=_DTYPES, serves=_fits, priority=5)
