"""LoRA on a pruned model, for PEFT."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskgrad.core.masks import Model, is_empty, mask_state, masks_of, uninterrupted
from maskgrad.core.selection import check_module, param_refs
from maskgrad.errors import MaskError, warn

__all__ = ["mask_adapters"]

_CONVOLUTIONS: dict[type, Callable[..., Tensor]] = {
    lora.Conv1d: F.conv1d,
    lora.Conv2d: F.conv2d,
    lora.Conv3d: F.conv3d,
}


def mask_adapters(model: Model) -> Model:
    """Multiply each LoRA update by the mask of its pruned base weight. Returns `model`.

    The adapters then learn only what the base can hold, so merging them gives the same outputs
    and leaves the zeros. They follow later changes to those masks. Call it again for adapters
    that are added or loaded later: PEFT's files do not record it.

    It serves plain LoRA on linear layers, convolutions and embeddings. Each call of such a layer
    forms the whole update, and so takes a second dense product.

    >>> import peft, torch, maskgrad as mg
    >>> base = mg.prune(torch.nn.Sequential(torch.nn.Linear(4, 4)), {"0.weight": mg.at[:, :2]})
    >>> config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    >>> model, x = mask_adapters(peft.get_peft_model(base, config)), torch.randn(4)
    >>> torch.allclose(model(x), model.merge_and_unload()(x), atol=1e-6)
    True
    """
    check_module(model)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BaseTunerLayer)
        and any(
            not is_empty(mask_state(ref).pruned) and len(ref.shape) > 1
            for ref in param_refs(layer.get_base_layer())
        )
    }
    if not layers:
        raise MaskError(
            f"model: this {type(model).__name__} has no adapter on a pruned weight. Prune the "
            "base, or load its masks with mg.load, and call peft.get_peft_model first."
        )
    for name, layer in layers.items():
        _check(name, layer)
    with uninterrupted():
        for layer in cast(list[lora.LoraLayer], layers.values()):
            layer.lora_variant.update(dict.fromkeys(layer.r, MaskedLora()))
            if isinstance(layer, lora.Embedding):
                # PEFT's own method for such batches passes over an embedding's variants.
                vars(layer)["_mixed_batch_forward"] = refuse_mixed_batch
    return model


def refuse_mixed_batch(*_: object, **__: object) -> None:
    """Raise. Pickles name this function."""
    raise MaskError(
        "adapter_names: a masked adapter of an embedding cannot serve a mixed batch. Call "
        "set_adapter, and run each adapter's samples by themselves."
    )


def _check(name: str, layer: BaseTunerLayer) -> None:
    base, kind = layer.get_base_layer(), type(layer)
    if not isinstance(layer, lora.LoraLayer) or not (
        kind in _CONVOLUTIONS or isinstance(layer, lora.Linear | lora.Embedding)
    ):
        problem = f"is a {kind.__module__}.{kind.__name__}"
    elif others := [v for v in layer.lora_variant.values() if not isinstance(v, MaskedLora)]:
        problem = f"uses {type(others[0]).__name__}"
    elif kind in _CONVOLUTIONS and (base.groups != 1 or base.padding_mode != "zeros"):
        problem = "adapts a convolution with groups or a padding_mode"
    elif any(adapter not in layer.lora_variant for adapter in layer.merged_adapters):
        raise MaskError(f"{name}: its adapter is merged already. Mask adapters before training.")
    else:
        return
    raise MaskError(
        f"{name}: {problem}, expected plain LoRA on a linear layer, a convolution or an embedding. "
        "Change the adapter's config, or leave this layer out of it."
    )


class MaskedLora(lora.LoraVariant):
    """What PEFT calls in place of its own update. Pickles name this class."""

    @staticmethod
    def forward(
        module: lora.LoraLayer, active_adapter: str, x: Tensor, result: Tensor, **_: object
    ) -> Tensor:
        if not isinstance(module, lora.Embedding):
            x = module.lora_dropout[active_adapter](x)
        if not torch.is_grad_enabled():
            return result + _adapted(module, active_adapter, x)
        # Formed again in the backward pass: kept, the updates would be a second copy of the model.
        return result + checkpoint(
            _adapted, module, active_adapter, x, use_reentrant=False, preserve_rng_state=False
        )

    @staticmethod
    def merge_safe(module: lora.LoraLayer, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return orig_weight + _update(module, active_adapter).to(orig_weight.dtype)

    @staticmethod
    def merge_unsafe(module: lora.LoraLayer, active_adapter: str, orig_weight: Tensor) -> None:
        orig_weight.data += _update(module, active_adapter).detach()

    @staticmethod
    def unmerge(module: lora.LoraLayer, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return orig_weight.data - _update(module, active_adapter).to(orig_weight.dtype)


def _update(layer: lora.LoraLayer, adapter: str) -> Tensor:
    """The masked change to the base weight."""
    (ref,) = (ref for ref in param_refs(layer.get_base_layer()) if "weight" in ref.aliases)
    if not ref.has_fixed_masks and masks_of(ref) is None:
        warn(
            f"{adapter}: this adapter was masked, but its base weight has no masks now, so all of "
            "its update acts. Merge adapters before mg.bake, or load the masks again."
        )
    update = cast(lora.Linear, layer).get_delta_weight(adapter)
    return update.masked_fill(mask_state(ref).pruned.to(update.device), 0)


def _adapted(layer: lora.LoraLayer, adapter: str, x: Tensor) -> Tensor:
    """What the adapter adds to the layer's output."""
    base, update = layer.get_base_layer(), _update(layer, adapter)
    if isinstance(layer, lora.Embedding):
        # Some models scale what they look up.
        return F.embedding(x, update, cast(nn.Embedding, base).padding_idx) * getattr(
            base, "embed_scale", 1
        )
    bias = layer.lora_B[adapter].bias
    bias = None if bias is None else bias * layer.scaling[adapter]
    if convolve := _CONVOLUTIONS.get(type(layer)):
        return convolve(x, update, bias, base.stride, base.padding, base.dilation)
    return F.linear(x, update.T if cast(lora.Linear, layer).fan_in_fan_out else update, bias)
