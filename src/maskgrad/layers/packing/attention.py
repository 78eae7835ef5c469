"""The forward pass of `nn.MultiheadAttention` on packed projections."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn

from maskgrad import kernels
from maskgrad.core.computed import call_with, compute, transforms_of
from maskgrad.layer_types import WeightType
from maskgrad.layers.packing.products import PackedOperand, densified, is_only_packed, linear

Projection: TypeAlias = Tensor | PackedOperand
Output: TypeAlias = tuple[Tensor, Tensor | None]


def attention_forward(
    name: str,
    entry: WeightType,
    module: nn.MultiheadAttention,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention.forward`, without building the dense form of packed weights."""
    masks = (key_padding_mask, need_weights, attn_mask)
    is_plain = query is key is value and masks[0] is masks[2] is None and not need_weights
    if query.is_nested and not (is_plain and query.layout is torch.strided and not module.training):
        arguments = (query, key, value, *masks, average_attn_weights, is_causal)
        return _with_dense_weights(module, lambda: entry.layer.forward(module, *arguments))
    output, joined = module.out_proj, _packed_or_dense(module, "in_proj_weight")
    output_weight = (
        PackedOperand(output, "weight")
        if is_only_packed(output, "weight")
        else _plain_tensor(output, "weight")
    )
    assert output_weight is not None
    call = AttentionCall(
        query,
        key,
        value,
        module.embed_dim,
        module.num_heads,
        joined,
        module.in_proj_bias,
        module.bias_k,
        module.bias_v,
        module.add_zero_attn,
        module.dropout,
        output_weight,
        _plain_tensor(output, "bias"),
        module.training,
        *masks,
        use_separate_proj_weight=joined is None,
        q_proj_weight=_packed_or_dense(module, "q_proj_weight"),
        k_proj_weight=_packed_or_dense(module, "k_proj_weight"),
        v_proj_weight=_packed_or_dense(module, "v_proj_weight"),
        average_attn_weights=average_attn_weights,
        is_causal=is_causal,
    )
    return call.run_nested() if query.is_nested else call.run(batch_first=module.batch_first)


def _packed_or_dense(module: nn.Module, name: str) -> Projection | None:
    """The weight for the sparse kernels, or dense if it is not packed or also has a gate."""
    return PackedOperand(module, name) if is_only_packed(module, name) else getattr(module, name)


def _plain_tensor(module: nn.Module, name: str) -> Tensor | None:
    """`module.<name>`, without the read-only subclass that it has outside the module's forward."""
    return compute(module, name) if name in transforms_of(module) else getattr(module, name)


def _with_dense_weights(module: nn.MultiheadAttention, run: Callable[[], Output]) -> Output:
    """Call `run` with dense, plain weights, which torch's path for nested tensors needs."""

    def weights_of(part: nn.Module) -> dict[str, tuple[Tensor, int]]:
        return {
            name: (compute(part, name), len(each)) for name, each in transforms_of(part).items()
        }

    output = module.out_proj
    return call_with(module, weights_of(module), lambda: call_with(output, weights_of(output), run))


class AttentionCall(NamedTuple):
    """The arguments of `F.multi_head_attention_forward`, among which weights may be packed."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim_to_check: int
    num_heads: int
    in_proj_weight: Projection | None
    in_proj_bias: Tensor | None
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    dropout_p: float
    out_proj_weight: Projection
    out_proj_bias: Tensor | None
    training: bool = True
    key_padding_mask: Tensor | None = None
    need_weights: bool = True
    attn_mask: Tensor | None = None
    use_separate_proj_weight: bool = False
    q_proj_weight: Projection | None = None
    k_proj_weight: Projection | None = None
    v_proj_weight: Projection | None = None
    static_k: Tensor | None = None
    static_v: Tensor | None = None
    average_attn_weights: bool = True
    is_causal: bool = False

    def run(self, *, batch_first: bool = False) -> tuple[Tensor, Tensor | None]:
        """The output and the attention weights."""
        is_batched = self.query.dim() == 3
        batch_axis = 0 if batch_first or not is_batched else 1
        if not self._is_well_formed(batch_axis):
            return self._run_in_torch(batch_first and is_batched)
        parts = [part if is_batched else part[None] for part in self._project()]
        heads, weights = self._attend(*(part.transpose(0, batch_axis) for part in parts))
        # In training torch lays the output out by position, and dropout draws in that order.
        axis = 1 if self.training else batch_axis
        output = self._project_out(heads.transpose(0, axis)).transpose(axis, batch_axis)
        if weights is not None and self.average_attn_weights:
            weights = weights.mean(1)
        if is_batched:
            return output, weights
        return output[0], None if weights is None else weights[0]

    def run_nested(self) -> tuple[Tensor, None]:
        """Self-attention within each sequence of a nested tensor, with one product for all."""
        sequences = self.query.unbind()
        lengths, tokens = [len(sequence) for sequence in sequences], torch.cat(sequences)
        parts = self._replace(query=tokens, key=tokens, value=tokens)._project()
        by_sequence = zip(*(part[None].split(lengths, 1) for part in parts), strict=True)
        output = self._project_out(torch.cat([self._attend(*each)[0][0] for each in by_sequence]))
        return torch.nested.as_nested_tensor(list(output.split(lengths))), None

    def _is_well_formed(self, batch_axis: int) -> bool:
        query, key, value = self.query, self.key, self.value
        if not (query.dim() in (2, 3) and query.dim() == key.dim() == value.dim()):
            return False
        batch = (query.shape[batch_axis],) if query.dim() == 3 else ()
        axis = 1 - batch_axis if batch else 0
        lengths = (query.shape[axis], key.shape[axis])
        allowed = [
            (self.key_padding_mask, [(*batch, lengths[1])]),
            (self.attn_mask, [lengths, (math.prod(batch) * self.num_heads, *lengths)]),
        ]
        return (
            query.shape[-1] == self.embed_dim_to_check
            and key.shape[:-1] == value.shape[:-1]
            and (not batch or key.shape[batch_axis] == batch[0])
            and not (self.is_causal and self.attn_mask is None)
            and all(mask is None or _is_mask(mask, shapes) for mask, shapes in allowed)
        )

    def _run_in_torch(self, batch_first: bool) -> tuple[Tensor, Tensor | None]:
        """Let torch run a call that looks wrong, so that it raises its usual error."""
        inputs = [x.transpose(0, 1) if batch_first else x for x in self[:3]]
        attend = nn.functional.multi_head_attention_forward
        output, weights = attend(*inputs, *map(densified, self[3:]))  # type: ignore[arg-type]
        return output.transpose(0, 1) if batch_first else output, weights

    def _project(self) -> Sequence[Tensor]:
        inputs, joined, bias = (
            (self.query, self.key, self.value),
            self.in_proj_weight,
            self.in_proj_bias,
        )
        if joined is not None and self.query is self.key and self.key is self.value:
            return linear(self.query, joined, bias).chunk(3, -1)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        weights: Sequence[Projection | None]
        if joined is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif isinstance(joined, Tensor):
            weights = joined.chunk(3)
        elif joined.packed.thirds and all(joined.has_kernel(x) for x in inputs):
            patterns = joined.packed.thirds
            values = joined.values.split([len(pattern) for pattern in patterns])
            return [kernels.linear(inputs[i], values[i], patterns[i], biases[i]) for i in range(3)]
        else:
            weights = joined.dense().chunk(3)
        return [linear(inputs[i], cast(Projection, weights[i]), biases[i]) for i in range(3)]

    def _project_out(self, heads: Tensor) -> Tensor:
        return linear(heads, self.out_proj_weight, self.out_proj_bias)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        """Attend with each head and concatenate them. All shapes are (batch, length, width)."""
        # As in torch, `is_causal` replaces the mask if `scaled_dot_product_attention` is used.
        is_causal = self.is_causal and self.key_padding_mask is None and not self.need_weights
        mask = None if is_causal else self._mask(query)
        extras = [] if self.bias_k is None or self.bias_v is None else [(self.bias_k, self.bias_v)]
        extras += [(key.new_zeros(()), value.new_zeros(()))] if self.add_zero_attn else []
        for extra_key, extra_value in extras:
            key = torch.cat([key, extra_key.expand(key.shape[0], 1, key.shape[2])], 1)
            value = torch.cat([value, extra_value.expand(key.shape[0], 1, key.shape[2])], 1)
            mask = None if mask is None else nn.functional.pad(mask, (0, 1))
        query, key, value = (
            x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for x in (query, key, value)
        )
        dropout, weights = self.dropout_p if self.training else 0.0, None
        if self.need_weights:
            scores = query * query.shape[-1] ** -0.5 @ key.mT
            scores = scores if mask is None else scores + mask.to(scores.dtype)
            weights = nn.functional.dropout(scores.softmax(-1), dropout, dropout > 0)
            heads = weights @ value
        else:
            attend = nn.functional.scaled_dot_product_attention
            heads = attend(query, key, value, mask, dropout, is_causal)
        return heads.transpose(1, 2).flatten(2), weights

    def _mask(self, query: Tensor) -> Tensor | None:
        """What both masks add to the scores, which are (batch, heads, queries, keys)."""
        total = None
        if self.attn_mask is not None:
            total = _additive(self.attn_mask, query)
            total = total.unflatten(0, (-1, self.num_heads)) if total.dim() == 3 else total
        if self.key_padding_mask is not None:
            padding = _additive(self.key_padding_mask, query)[..., None, None, :]
            total = padding if total is None else total + padding
        return total


def _is_mask(mask: Tensor, shapes: Sequence[tuple[int, ...]]) -> bool:
    has_dtype = mask.dtype == torch.bool or mask.is_floating_point()
    return has_dtype and any(tuple(mask.shape) == shape for shape in shapes)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill_(mask, -math.inf)
