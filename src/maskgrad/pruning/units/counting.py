"""How often a layer's call uses each element of its weights."""

import math

from torch import Tensor, nn

from maskgrad.core.selection import ParamRef
from maskgrad.layer_types import WeightType
from maskgrad.pruning.units.rules import is_routed


def uses_of(
    ref: ParamRef, entry: WeightType, name: str, inputs: list[Tensor], out: Tensor
) -> float:
    """In how many multiply-adds each element of the weight `name` took part."""
    layer = ref.readers[0][0]
    if entry.axes.experts is not None:
        return inputs[1].numel() / ref.shape[entry.axes.experts] if is_routed(inputs) else 0
    if entry.product == "linear":
        return math.prod(out.shape[:-1])
    if entry.product == "convolution":
        return out.numel() / ref.shape[0]
    if entry.product == "transposed convolution":
        return inputs[0].numel() / ref.shape[0]
    if entry.product == "recurrent":
        return inputs[0].numel() / int(layer.input_size)  # type: ignore[arg-type]
    if entry.product == "attention":
        tokens = dict(zip("qkv", (math.prod(x.shape[:-1]) for x in inputs), strict=False))
        return tokens.get(name[0], sum(tokens.values()) / 3)
    return 0


def attention_macs(layer: nn.MultiheadAttention, query: Tensor, key: Tensor) -> int:
    """Count the multiply-adds of torch's attention, apart from its projections."""
    inner = math.prod(query.shape[:-1]) * layer.num_heads * layer.head_dim
    added = (layer.bias_k is not None) + layer.add_zero_attn
    return 2 * inner * (key.shape[-2 if layer.batch_first else 0] + added)
