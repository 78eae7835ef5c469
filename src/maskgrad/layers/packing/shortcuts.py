"""Forward passes of packed layers that form neither the weight nor its dense gradient.

There is one for each product in the table of layer types. It takes the weight's name and entry,
and then what the layer's `forward` takes.
"""

from typing import cast

import torch
from torch import Tensor, nn

from maskgrad import _torch, kernels
from maskgrad.core.computed import Forward, compute, stored_parameter, transforms_of
from maskgrad.core.selection import storages_of
from maskgrad.layer_types import Product, WeightType
from maskgrad.layers.packing.weight import PackedWeight


def _parts(module: nn.Module, name: str) -> tuple[PackedWeight, Tensor, Tensor]:
    """The storage, the values and the base."""
    stored = transforms_of(module)[name][0].stored_name(name)
    packed = cast(PackedWeight, storages_of(module)[stored])
    return packed, stored_parameter(module, name), packed.base((module, stored))


def _has_kernel(packed: PackedWeight, base: Tensor, x: Tensor, input_axis: int) -> bool:
    """Whatever is unusual or wrong goes to torch, which handles it or raises its usual error."""
    if x.is_nested or x.layout != torch.strided or x.is_complex() or _torch.is_transforming():
        return False
    if packed.has_frozen and torch.compiler.is_exporting():
        # An exported program should not write to its constants.
        return False
    fits = len(packed.shape) == 2 and x.dim() > 0 and x.shape[-1] == packed.shape[input_axis]
    return fits and (x.dtype == base.dtype or kernels.is_autocast(x))


def _linear(
    name: str, entry: WeightType, module: nn.Module, /, *arguments: Tensor, **keywords: Tensor
) -> Tensor:
    if len(arguments) + len(keywords) != 1:
        return entry.layer.forward(module, *arguments, **keywords)
    (x,) = (*arguments, *keywords.values())
    packed, values, base = _parts(module, name)
    bias, is_plain = getattr(module, "bias", None), entry.axes.outputs == 0
    if _has_kernel(packed, base, x, entry.axes.inputs):
        if packed.has_frozen:
            fixed = (base, packed.places, packed.pattern)
            return kernels.patched_product(x, values, bias, *fixed, transpose=is_plain)
        if is_plain:
            return kernels.linear(x, values, packed.pattern, bias)
        if packed.transposed:
            pattern, order = packed.transposed
            return kernels.linear(x, values.index_select(0, order), pattern, bias)
    weight = compute(module, name)
    return nn.functional.linear(x, weight if is_plain else weight.T, bias)


def _lookup(name: str, entry: WeightType, module: nn.Embedding, /, input: Tensor) -> Tensor:
    if module.max_norm is not None or module.scale_grad_by_freq:
        options = (module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq)
        return nn.functional.embedding(input, compute(module, name), *options)
    packed, values, base = _parts(module, name)
    frozen = nn.functional.embedding(input, base) if packed.has_frozen else None
    rows = kernels.lookup(input, values, packed.pattern).to(base.dtype)
    if frozen is not None:
        ones = frozen.new_ones(()).expand(values.shape)
        rows = torch.where(kernels.lookup(input, ones, packed.pattern) != 0, rows, frozen)
    if module.padding_idx is not None:
        rows = torch.where((input == module.padding_idx).unsqueeze(-1), rows.detach(), rows)
    return rows


SHORTCUTS: dict[Product | None, Forward] = {"linear": _linear, "lookup": _lookup}
