"""Finds the layers that have a fused kernel, and replaces their `forward`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from maskgrad import _torch, kernels
from maskgrad.core.computed import original_class, transforms_of
from maskgrad.kernels import Activation, ConstantWeight, Window
from maskgrad.layer_types import weight_type
from maskgrad.layers import SparseLinear

# Below this density, packing the inputs of each block costs more than the arithmetic.
_MIN_DENSITY = 0.02
# Above this density, torch's dense product is as fast.
_MAX_DENSITY = 0.7
_MAX_ROWS, _MAX_ENTRIES = 1 << 22, 1 << 31  # The kernel's tables are int32.
_FEW_CHANNELS = 16  # Torch is slow with so few input channels in each of several groups.


class FusedProduct(Protocol):
    """A `FusedLinear`, a `FusedConvolution` or a `DenseConvolution`."""

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, any_layout: bool = False
    ) -> Tensor | None: ...


class FastForward:
    """Replaces a module's `forward`, and calls that for whatever it cannot do faster."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.__wrapped__ = module, module.forward
        self._snapshot: _torch.AttributeSnapshot | None = None

    def remember_attributes(self) -> None:
        """Take the fast path only while the module and its children stay as they are now."""
        self._snapshot = _torch.AttributeSnapshot(self.module.modules())

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        y = None
        if not torch.compiler.is_compiling() and self._snapshot and self._snapshot.is_unchanged():
            y = self.run_fast(arguments, keywords)
        return self.__wrapped__(*arguments, **keywords) if y is None else y

    def run_fast(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Tensor | None:
        """Return the module's output, or None to leave the call to the module."""
        raise NotImplementedError


class PoolLayer(FastForward):
    """An `nn.MaxPool2d`."""

    def __init__(self, module: nn.Module, window: Window) -> None:
        super().__init__(module)
        self._window = window

    def run_fast(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Tensor | None:
        is_plain = len(arguments) == 1 and not keywords
        return kernels.fused_max_pool(arguments[0], self._window) if is_plain else None


class ProductLayer(FastForward):
    """A linear layer, or with a `window` a convolution.

    Attributes:
        channels_last: Whether the output is channels-last even for a contiguous input.
    """

    def __init__(self, module: nn.Module, window: Window | None) -> None:
        super().__init__(module)
        self.window, self.channels_last = window, False
        self.spatial_axes = 0 if window is None else 1 if isinstance(module, nn.Conv1d) else 2

    def fuse(
        self, activation: Activation, affine: tuple[Tensor, Tensor] | None = None
    ) -> FusedProduct:
        """Lay out the weight. `affine` is a scale and a shift for each output channel."""
        weight = _read_weight(self.module)
        weight = weight if affine is None else weight.scaled(*affine)
        if self.window is None:
            return kernels.FusedLinear(weight, activation)
        kind = (
            kernels.DenseConvolution
            if _prefers_torch(weight, self.window)
            else kernels.FusedConvolution
        )
        return kind(weight, activation, self.window, self.spatial_axes, self.channels_last)

    @functools.cached_property
    def alone(self) -> FusedProduct:
        """The product with nothing folded in. Many layers never need it, so it is built lazily."""
        return self.fuse(Activation())

    def run_fast(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Tensor | None:
        return self.alone(arguments[0]) if len(arguments) == 1 and not keywords else None


def find_fast_layer(module: nn.Module) -> FastForward | None:
    """Return a faster `forward` for this module, or None if it is left to torch."""
    layer = original_class(module)
    if "forward" in vars(module):
        return None
    if isinstance(module, nn.MaxPool2d) and layer.forward is nn.MaxPool2d.forward:
        return _find_pool_layer(module)
    entry = weight_type(layer, "values" if isinstance(module, SparseLinear) else "weight")
    if entry is None or entry.layer.forward is not getattr(layer, "forward", None):
        return None
    window = _find_window(module) if entry.product == "convolution" else None
    if window is None and entry.product != "linear":
        return None
    return ProductLayer(module, window) if _suits_kernel(module, window) else None


def _find_pool_layer(pool: nn.MaxPool2d) -> PoolLayer | None:
    size, stride, padding, dilation = (
        (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])
        for sizes in (
            pool.kernel_size,
            pool.stride or pool.kernel_size,
            pool.padding,
            pool.dilation,
        )
    )
    is_valid = min(*size, *stride, *dilation) > 0 and all(
        0 <= margin <= taps // 2 for margin, taps in zip(padding, size, strict=True)
    )
    if pool.ceil_mode or pool.return_indices or not is_valid:
        return None
    return PoolLayer(pool, Window(size, stride, padding, dilation))


def _find_window(module: nn.Module) -> Window | None:
    """Describe a 1-D or 2-D convolution that pads with zeros, equally on both sides."""
    if not (isinstance(module, nn.Conv1d | nn.Conv2d) and _torch.has_stock_convolution(module)):
        return None
    margins = list(_torch.padding_margins(module))[::-1]
    if margins[::2] != margins[1::2] or min(margins) < 0:
        return None
    if module.padding_mode != "zeros" and any(margins):
        return None
    sizes = module.kernel_size, module.stride, margins[::2], module.dilation
    rank = len(module.kernel_size)
    if any(len(each) != rank for each in sizes) or min(*sizes[1], *sizes[3]) < 1:
        return None
    height = [each[0] for each in sizes] if rank == 2 else [1, 1, 0, 1]
    pairs = [
        size for pair in zip(height, (each[-1] for each in sizes), strict=True) for size in pair
    ]
    return Window.unflatten([*map(int, pairs), module.groups])


def _suits_kernel(module: nn.Module, window: Window | None) -> bool:
    is_sparse = isinstance(module, SparseLinear)
    name = "values" if is_sparse else "weight"
    is_computed = is_sparse or name in transforms_of(module)
    # Otherwise a hook or a parametrization sets it, perhaps differently in each call.
    if not is_computed and type(_torch.own_parameters(module).get(name)) is not nn.Parameter:
        return False
    weight, bias = getattr(module, name), getattr(module, "bias", None)
    if any(tensor.dtype is not torch.float32 for tensor in (weight, bias) if tensor is not None):
        return False
    if isinstance(module, SparseLinear):
        entries, (rows, width) = len(module.pattern), module.pattern.shape
    else:
        entries, (rows, width) = int(weight.count_nonzero()), _as_matrix(module).shape
    if not (rows < _MAX_ROWS and _MIN_DENSITY * rows * width < entries < _MAX_ENTRIES):
        return False
    if bias is not None and bias.shape != (rows,):
        return False
    if window is not None and weight.shape[2:] != window.kernel_size[2 - len(weight.shape[2:]) :]:
        return False
    # A dense linear layer that holds its own weight has nothing to gain.
    return is_computed or window is not None or entries <= _MAX_DENSITY * rows * width


def _prefers_torch(weight: ConstantWeight, window: Window) -> bool:
    channels = weight.width // window.taps
    if window.groups > 1 and channels <= _FEW_CHANNELS:
        return channels == 1
    return len(weight.values) > _MAX_DENSITY * len(weight.bias) * weight.width


def _as_matrix(module: nn.Module) -> Tensor:
    """Return the module's weight with one row for each output."""
    entry = weight_type(type(module), "weight")
    assert entry is not None
    weight: Tensor = module.weight  # type: ignore[assignment]
    return weight.movedim(entry.axes.outputs, 0).flatten(1)


@torch.no_grad()
def _read_weight(module: nn.Module) -> ConstantWeight:
    if isinstance(module, SparseLinear):
        (rows, columns), values = module.pattern.coordinates(), module.values.clone()
        outputs, width = module.pattern.shape
    else:
        matrix = _as_matrix(module).clone(memory_format=torch.contiguous_format)
        (outputs, width), positions = matrix.shape, matrix.view(-1).nonzero().view(-1)
        rows, values = positions // width, matrix.view(-1)[positions]
        columns = positions - rows * width
    bias = values.new_zeros(outputs)
    if (own := getattr(module, "bias", None)) is not None:
        bias.copy_(own)
    return ConstantWeight(rows, columns, values, bias, width)
