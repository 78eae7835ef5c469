"""Products for inference on the CPU, with a constant float32 weight that is laid out once.

Each call returns None for operands that its kernel does not take, or is not the fastest for. The
caller then computes the result in the usual way.
"""

import functools
import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad._torch import is_transforming, may_skip_dispatcher
from maskgrad.kernels import cpu
from maskgrad.kernels.activations import Activation
from maskgrad.kernels.backends import allows_numba, finiteness_probe
from maskgrad.kernels.window import Geometry, Window, choose_format, is_like_channels_last

# A tile is cut from one sample, so the kernel needs enough tokens, or pixels in each image.
_MIN_TOKENS, _MIN_PIXELS, _MIN_BATCHED_PIXELS = 6, 12, 40
_MAX_IMAGE_ELEMENTS = 1 << 30  # The kernel's offsets within an image are int32.
_empty = functools.partial(torch.empty, dtype=torch.float32, device=torch.device("cpu"))


class ConstantWeight(NamedTuple):
    """The entries of a `(len(bias), width)` matrix in row-major order, and a bias for each row."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    bias: Tensor
    width: int

    def scaled(self, scale: Tensor, shift: Tensor) -> "ConstantWeight":
        """Return the weight whose outputs are this one's, times `scale` plus `shift`."""
        values, bias = self.values * scale[self.rows], self.bias * scale + shift
        return self._replace(values=values.float(), bias=bias.float())


class FusedLinear:
    """Computes `activation(x @ weight.T + bias + residual)`."""

    def __init__(self, weight: ConstantWeight, activation: Activation) -> None:
        self._outputs, self._inputs = len(weight.bias), weight.width
        self._run = _kernels().TiledProduct(*weight, Window(), activation).run

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, any_layout: bool = False
    ) -> Tensor | None:
        """With `any_layout`, the result has the strides that the next `FusedLinear` reads best."""
        if not (_is_plain(x) and x.dim() > 1 and x.shape[-1] == self._inputs):
            return None
        leading, tokens = x.shape[:-1], x.numel() // self._inputs
        if tokens < _MIN_TOKENS:
            return None
        is_transposed = not x.is_contiguous() and x.movedim(-1, 0).is_contiguous()
        any_layout = any_layout and residual is None
        if any_layout:
            y = _empty(self._outputs, *leading).movedim(0, -1)
        else:
            y = _empty(*leading, self._outputs)
        if residual is not None and not _is_like(residual, y):
            return None
        x = x if is_transposed else x.contiguous()
        self._run(x, residual, y, (1, 1, tokens), not is_transposed, not any_layout)
        return y


class FusedConvolution:
    """Computes `activation(convolution(x) + bias + residual)`, over `rank` spatial axes.

    The result is channels-last if the input is, or always with `channels_last`.
    """

    def __init__(
        self,
        weight: ConstantWeight,
        activation: Activation,
        window: Window,
        rank: int,
        channels_last: bool,
    ) -> None:
        self._outputs, self._inputs = len(weight.bias), window.count_inputs(weight.width)
        self._window, self._rank, self._channels_last = window, rank, channels_last
        self._output_shape = functools.lru_cache(maxsize=256)(self._find_output_shape)
        self._run = _kernels().TiledProduct(*weight, window, activation).run

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, any_layout: bool = False
    ) -> Tensor | None:
        """`any_layout` has no effect, since contiguous images are what the kernel reads best."""
        if not _is_plain(x) or (shape := self._output_shape(x.shape)) is None:
            return None
        size = shape[0], x.shape[2] if self._rank == 2 else 1, x.shape[-1]
        reads_tokens, channels_last = False, self._channels_last
        if not x.is_contiguous():
            channels_last = channels_last or (self._rank == 2 and is_like_channels_last(x))
            reads_tokens = self._window.is_pointwise and x.movedim(1, -1).is_contiguous()
            x = x if reads_tokens else x.contiguous()
        y = _empty(shape, memory_format=choose_format(channels_last))
        if residual is not None and not _is_like(residual, y):
            return None
        self._run(x, residual, y, size, reads_tokens, channels_last)
        return y

    def _find_output_shape(self, shape: torch.Size) -> tuple[int, ...] | None:
        if len(shape) != self._rank + 2 or shape[1] != self._inputs:
            return None
        size = self._window.output_size(shape[2] if self._rank == 2 else 1, shape[-1])
        min_pixels = _MIN_PIXELS if shape[0] < 4 else _MIN_BATCHED_PIXELS
        if min(size) < 1 or size[0] * size[1] < min_pixels:
            return None
        if max(shape[2:].numel(), size[0] * size[1]) > _MAX_IMAGE_ELEMENTS:
            return None
        return shape[0], self._outputs, *size[-self._rank :]


class DenseConvolution:
    """Like `FusedConvolution`, by torch. That is faster for depthwise and nearly full weights."""

    def __init__(
        self,
        weight: ConstantWeight,
        activation: Activation,
        window: Window,
        rank: int,
        channels_last: bool,
    ) -> None:
        matrix = _empty(len(weight.bias), weight.width).zero_()
        matrix[weight.rows, weight.columns] = weight.values
        dense = matrix.unflatten(1, (-1, *window.kernel_size))
        self._weight = dense.to(memory_format=choose_format(channels_last))
        self._bias, self._has_zeros = weight.bias, len(weight.values) < matrix.numel()
        self._activation, self._window, self._rank = activation, window, rank

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, any_layout: bool = False
    ) -> Tensor | None:
        """`any_layout` has no effect."""
        window, channels = self._window, self._weight.shape[1] * self._window.groups
        if not (_is_plain(x) and x.dim() == self._rank + 2 and x.shape[1] == channels):
            return None
        x = x if self._rank == 2 else x.unsqueeze(2)
        y = torch.conv2d(x, self._weight, self._bias, *window[1:])
        if self._has_zeros:
            # Zero times inf or NaN would reach outputs that are not connected to it.
            probe = finiteness_probe(x, y, Geometry(window, x.shape, not y.is_contiguous()))
            if not math.isfinite(probe.sum()):
                return None
        y = y if self._rank == 2 else y.squeeze(2)
        if residual is not None and not _is_like(residual, y):
            return None
        return self._activation.apply(y if residual is None else y.add_(residual))


def fused_max_pool(x: Tensor, window: Window) -> Tensor | None:
    """Compute `max_pool2d` for a contiguous batch."""
    is_planar = _is_plain(x) and x.dim() == 4 and x.is_contiguous()
    return _kernels().max_pool(x, window) if is_planar else None


def has_fused_kernels() -> bool:
    """Whether the fused kernels may be used, which `MASKGRAD_BACKEND=torch` forbids."""
    return allows_numba() and cpu.load("fused") is not None


@functools.cache
def _kernels() -> ModuleType:
    kernels = cpu.load("fused")
    assert kernels is not None
    return kernels


def _is_plain(x: object) -> bool:
    """Whether `x` is a float32 CPU tensor with elements, and nothing traces the call."""
    return (
        isinstance(x, Tensor)
        and may_skip_dispatcher(x)
        and x.dtype is torch.float32
        and x.is_cpu
        and not (x.is_nested or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()))
        and x.numel() > 0
        and not (torch.is_autocast_enabled("cpu") or is_transforming())
        and allows_numba()
    )


def _is_like(residual: Tensor, y: Tensor) -> bool:
    """Whether the residual has the shape of `y`, and its elements in the same order."""
    if not (_is_plain(residual) and residual.shape == y.shape):
        return False
    if y.is_contiguous():
        return residual.is_contiguous()
    return all(each.is_contiguous(memory_format=torch.channels_last) for each in (residual, y))
