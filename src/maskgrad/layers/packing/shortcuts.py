"""Forward passes of packed layers that form neither the weight nor its dense gradient.

There is one for each product in the table of layer types. It takes the weight's name and entry,
and then what the layer's `forward` takes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from maskgrad import _torch, kernels
from maskgrad.core.computed import Forward
from maskgrad.layer_types import Product, WeightType
from maskgrad.layers.packing.attention import attention_forward
from maskgrad.layers.packing.products import PackedOperand
from maskgrad.layers.packing.recurrent import recurrent_forward


def _linear(
    name: str, entry: WeightType, module: nn.Module, /, *arguments: Tensor, **keywords: Tensor
) -> Tensor:
    if len(arguments) + len(keywords) != 1:
        return entry.layer.forward(module, *arguments, **keywords)
    (x,) = arguments or keywords.values()
    weight = PackedOperand(module, name)
    return weight.linear(x, getattr(module, "bias", None), transpose=entry.axes.outputs == 0)


def _convolution(
    name: str, entry: WeightType, module: nn.Conv1d | nn.Conv2d, /, input: Tensor
) -> Tensor:
    weight, x, padding = PackedOperand(module, name), input, module.padding
    packed, size = weight.packed, weight.shape[2:]
    # As in torch, the output is channels-last if the input or the weight is.
    memory_format = torch.channels_last if packed.is_channels_last else torch.preserve_format
    if not (
        _torch.has_stock_convolution(module)
        and weight.has_kernel(x)
        and x.dim() - len(size) in (1, 2)
        and x.shape[-len(size) - 1] == weight.shape[1] * module.groups
    ):
        return _torch.convolve_with(module, x, weight.dense().to(memory_format=memory_format))
    if module.padding_mode != "zeros":
        x, padding = nn.functional.pad(x, _torch.padding_margins(module), module.padding_mode), (0,)
    convolve: Callable[..., Tensor]
    if packed.has_frozen:
        operands = (x, weight.values, module.bias, weight.base, packed.pattern)
        convolve = partial(kernels.patched_convolution, *operands)
    else:
        convolve = partial(
            kernels.convolution, x, weight.values, packed.pattern, module.bias, kernel_size=size
        )
    return convolve(
        stride=module.stride,
        padding=padding,
        dilation=module.dilation,
        groups=module.groups,
        memory_format=memory_format,
    )


def _lookup(name: str, entry: WeightType, module: nn.Embedding, /, input: Tensor) -> Tensor:
    weight = PackedOperand(module, name)
    packed, values, base = weight.packed, weight.values, weight.base
    if module.max_norm is not None or module.scale_grad_by_freq or packed.observer is not None:
        options = (module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq)
        return nn.functional.embedding(input, weight.dense(), *options)
    frozen = nn.functional.embedding(input, base) if packed.has_frozen else None
    rows = kernels.lookup(input, values, packed.pattern).to(base.dtype)
    if frozen is not None:
        ones = frozen.new_ones(()).expand(values.shape)
        rows = torch.where(kernels.lookup(input, ones, packed.pattern) != 0, rows, frozen)
    if module.padding_idx is not None:
        rows = torch.where((input == module.padding_idx).unsqueeze(-1), rows.detach(), rows)
    return rows


SHORTCUTS: dict[Product | None, Forward] = {
    "linear": _linear,
    "convolution": _convolution,
    "recurrent": recurrent_forward,
    "attention": attention_forward,
    "lookup": _lookup,
}
