"""The product of a packed weight with a batch, from which all shortcuts are built."""

from typing import cast

import torch
from torch import Tensor, nn

from maskgrad import _torch, kernels
from maskgrad.core.computed import compute, stored_parameter, transforms_of
from maskgrad.core.sparse import storages_of
from maskgrad.layers.packing.packed_weight import PackedWeight


class PackedOperand:
    """A packed weight that no other transform follows, for the length of one call.

    It has `dtype` and `shape`, which torch's forward passes check before they use a weight.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        stored = f"{name}_values"
        self.module, self.name = module, name
        self.packed = cast(PackedWeight, storages_of(module)[stored])
        self.values = stored_parameter(module, name)
        self.base = self.packed.base((module, stored))
        self.dtype, self.shape = self.base.dtype, self.packed.shape

    def dense(self) -> Tensor:
        """The dense weight, for calls that have no kernel."""
        return compute(self.module, self.name)

    def has_kernel(self, x: Tensor) -> bool:
        """Whether the kernels take this input. Torch gets any other, and raises if it is wrong."""
        if not isinstance(x, Tensor) or x.is_nested or x.layout is not torch.strided:
            return False
        if self.packed.observer is not None or x.is_complex() or _torch.is_transforming():
            return False
        if self.packed.has_frozen and torch.compiler.is_exporting():
            # An exported program should not write to its constants.
            return False
        return x.dtype is self.dtype or kernels.is_autocast(x)

    def linear(self, x: Tensor, bias: Tensor | None, *, transpose: bool = True) -> Tensor:
        """`x @ weight.T + bias`, or without `transpose`, `x @ weight + bias`."""
        packed, shape = self.packed, self.shape
        if self.has_kernel(x) and len(shape) == 2 and x.dim() and x.shape[-1] == shape[transpose]:
            if packed.has_frozen:
                operands = (x, self.values, bias, self.base, packed.pattern)
                return kernels.patched_product(*operands, transpose=transpose)
            return kernels.linear(x, self.values, packed.pattern, bias, transpose=transpose)
        if isinstance(x, Tensor) and x.is_nested and x.layout is torch.strided and x.dim() == 3:
            # `nn.TransformerEncoder` turns a padded batch into such a tensor in inference.
            sequences = x.unbind()
            y = self.linear(torch.cat(sequences), bias, transpose=transpose)
            return torch.nested.as_nested_tensor(list(y.split([len(s) for s in sequences])))
        return nn.functional.linear(x, self.dense() if transpose else self.dense().T, bias)


def is_only_packed(module: nn.Module, name: str) -> bool:
    """Whether the weight is packed, with no gate or mask on top."""
    return len(transforms_of(module).get(name, ())) == 1 and f"{name}_values" in storages_of(module)


def linear(x: Tensor, weight: Tensor | PackedOperand, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for a layer whose weights need not all be packed."""
    if isinstance(weight, PackedOperand):
        return weight.linear(x, bias)
    return nn.functional.linear(x, weight, bias)


def densified(value: object) -> object:
    """An argument of a torch function, with tensors in the place of packed weights."""
    if isinstance(value, list):
        return [densified(item) for item in value]
    return value.dense() if isinstance(value, PackedOperand) else value
