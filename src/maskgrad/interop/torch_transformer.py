"""Torch's attention and encoder, which read their children's weights without calling them.

Read like that, a computed weight is built in full and is a tensor subclass, which torch's fast
paths refuse. The result is right, but slow. These mixins avoid both.
"""

from typing import cast

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import call_with, compute, original_class, set_mixin, transforms_of
from maskgrad.core.sparse import storages_of
from maskgrad.layer_types import WeightType, weight_type

_ATTENTION = cast(WeightType, weight_type(nn.MultiheadAttention, "in_proj_weight"))


class ComputesOutputProjection(nn.Module):
    """The mixin of an attention whose `out_proj` has computed weights. Pickles name this class."""

    out_proj: nn.Linear

    def forward(self, *arguments: object, **keywords: object) -> object:
        table = transforms_of(self.out_proj)
        transforms = table.get("weight", ())
        is_simple = len(transforms) == 1 and _has_stock_forward(self, nn.MultiheadAttention)
        if is_simple and (shortcut := transforms[0].shortcut(_ATTENTION)):
            return shortcut("in_proj_weight", _ATTENTION, self, *arguments, **keywords)
        weights = {name: (compute(self.out_proj, name), len(each)) for name, each in table.items()}
        forward = super().forward
        return call_with(self.out_proj, weights, lambda: forward(*arguments, **keywords))


class SkipsPadding(nn.Module):
    """The mixin of an encoder with computed weights. Pickles name this class.

    In inference torch drops a batch's padding, unless the first layer has a tensor subclass.
    """

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        encoder, padding = cast(nn.TransformerEncoder, self), src_key_padding_mask
        can_drop = mask is None and padding is not None and _is_inference(encoder, src)
        output = _torch.without_padding(encoder, src, padding) if can_drop else None
        if output is None:
            return super().forward(src, mask, padding, is_causal)
        for layer in encoder.layers:
            output = layer(output, is_causal=bool(is_causal))
        output = torch.nested.to_padded_tensor(output, 0.0, src.shape)
        return output if encoder.norm is None else encoder.norm(output)


def adapt_transformer(module: nn.Module) -> None:
    """Fit an attention, an encoder or one of its layers to the weights below it."""
    # A subclass may have removed its `out_proj`.
    if isinstance(module, nn.MultiheadAttention) and hasattr(module, "out_proj"):
        set_mixin(module, ComputesOutputProjection if transforms_of(module.out_proj) else None)
    elif isinstance(module, nn.TransformerEncoderLayer):
        for child in module.modules():
            _torch.set_unfused(child, bool(transforms_of(child) or storages_of(child)))
    elif isinstance(module, nn.TransformerEncoder):
        is_stock = _has_stock_forward(module, nn.TransformerEncoder)
        is_needed = is_stock and any(map(transforms_of, module.layers[:1].modules()))
        set_mixin(module, SkipsPadding if is_needed else None)


def _has_stock_forward(module: nn.Module, layer: type[nn.Module]) -> bool:
    return original_class(module).forward is layer.forward and not _torch.is_patched(
        layer, "forward"
    )


def _is_inference(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    if encoder.layers[0].training or torch.compiler.is_compiling():
        return False
    if not torch.is_grad_enabled():
        return True
    # The masks of an `mg.masked` block are no parameters, but may need a gradient.
    tables = [transforms_of(module).values() for module in encoder.modules()]
    is_masked = any(each[-1].temporary for table in tables for each in table)
    return not (is_masked or any(each.requires_grad for each in (src, *encoder.parameters())))
