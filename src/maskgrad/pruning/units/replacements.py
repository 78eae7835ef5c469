"""The modules that `shrink` puts where a smaller form of the original cannot be built."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskgrad.core.running import leaves, tensors_in


class RemovedBranch(nn.Module):
    """Stands in for a part of a residual branch that has no unit left. It returns its bias.

    Args:
        axis: Where the channels are, from the end. The other sizes are those of the input.
        outputs: The length of the tuple to return, filled up with None; 0 for a bare tensor.
        layer_idx: For attention, its place in a key-value cache.
    """

    def __init__(
        self, axis: int, out_features: int, outputs: int, layer_idx: int | None, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.axis, self.out_features, self.outputs = axis, out_features, outputs
        self.layer_idx = layer_idx
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, *arguments: object, **keywords: object) -> object:
        source = tensors_in([arguments, keywords])[0]
        shape = list(source.shape)
        shape[self.axis] = self.out_features
        output = source.new_zeros(shape)
        if self.bias is not None:
            output = output + self.bias.view(-1, *[1] * (-self.axis - 1)).to(output.dtype)
        for given in leaves([arguments, keywords]) if self.layer_idx is not None else ():
            cache = getattr(given, "self_attention_cache", given)
            if hasattr(cache, "get_seq_length") and hasattr(cache, "update"):
                # A cache learns from its layers how many tokens it has seen.
                blank = source.new_zeros(shape[0], 1, shape[1], 1)
                cache.update(blank, blank, self.layer_idx)
        return (output, *[None] * (self.outputs - 1)) if self.outputs else output

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, bias={self.bias is not None}"


class NarrowAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` whose heads do not add up to `embed_dim`, which torch's refuses."""

    # Keeps `nn.TransformerEncoderLayer` off its fused kernel, which has the same restriction.
    _qkv_same_embed_dim = property(lambda self: False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            rows = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
            outputs = [self.forward(*row, need_weights=False)[0] for row in rows]
            return torch.nested.as_nested_tensor(outputs), None
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint that attn_mask is causal: pass attn_mask too.")
        is_length_first = query.ndim == 3 and not self.batch_first
        inputs = [x.transpose(0, 1) if is_length_first else x for x in (query, key, value)]
        queries, keys, values = self._project(inputs)
        mask = queries.new_zeros(1, inputs[1].shape[-2])
        if attn_mask is not None:
            if attn_mask.ndim == 3:
                attn_mask = attn_mask.view(*queries.shape[:-1], -1)
            mask = mask + _additive(attn_mask, queries)
        if key_padding_mask is not None:
            mask = mask + _additive(key_padding_mask, queries)[..., None, None, :]
        mask = F.pad(mask, (0, keys.shape[-2] - mask.shape[-1]))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = queries @ keys.mT / math.sqrt(self.head_dim) + mask
            weights = F.dropout(scores.softmax(-1), dropout)
            mixed, weights = weights @ values, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout)
        output = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return output.transpose(0, 1) if is_length_first else output, weights

    def _project(self, inputs: list[Tensor]) -> list[Tensor]:
        """Compute queries, keys and values, each of shape (..., heads, length, head_dim)."""
        fused, bias = self.in_proj_weight, self.in_proj_bias
        apart = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = apart if fused is None else fused.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        parts = [F.linear(*given) for given in zip(inputs, weights, biases, strict=True)]
        for place, extra in ((1, self.bias_k), (2, self.bias_v)):
            if extra is not None:
                token = extra[0].expand(*parts[place].shape[:-2], 1, -1)
                parts[place] = torch.cat([parts[place], token], -2)
            if self.add_zero_attn:
                parts[place] = F.pad(parts[place], (0, 0, 0, 1))
        return [x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(-3, -2) for x in parts]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
