"""LoRA on a pruned model, for PEFT. Needs `maskgrad[peft]`.

A masked adapter is a LoRA variant, as DoRA is. Its config is saved under a `peft_type` of its own,
which importing this file adds to PEFT's table of configs. So PEFT loads it masked, or not at all.
"""

import copy
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from maskgrad.core.masks import Model, is_empty, mask_state, masks_of, uninterrupted
from maskgrad.core.selection import check_module, param_refs
from maskgrad.errors import MaskError

try:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING, LoraConfig, LoraModel
    from peft.tuners.lora import layer as lora
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
except ImportError as error:
    raise ImportError("Masked adapters need PEFT: pip install 'maskgrad[peft]'") from error

__all__ = ["mask_adapters"]

# PEFT repeats an unknown type in its error, so the name itself gives the remedy.
_PEFT_TYPE = "MASKED_LORA (import maskgrad.integrations.peft to load it)"
_CONVOLUTIONS = (lora.Conv1d, lora.Conv2d, lora.Conv3d)


def mask_adapters(model: Model) -> Model:
    """Multiply each LoRA update by the mask of its pruned base weight. Returns `model`.

    The adapters then learn only what the base can hold, so merging them gives the same outputs
    and leaves the zeros. They follow later changes to those masks. Call it again after adding an
    adapter.

    `save_pretrained` records which layers are masked. To load such an adapter, import this module
    and give the base its masks, as with `mg.load`.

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
        if isinstance(layer, BaseTunerLayer) and _has_pruned_base(layer)
    }
    if not layers:
        raise MaskError(
            f"model: this {type(model).__name__} has no adapter on a pruned weight. Prune the "
            "base, or load its masks with mg.load, and call peft.get_peft_model first."
        )
    for name, layer in layers.items():
        _check_can_mask(name, layer)
    # PEFT keeps the configs on the module that it adapted, and names the layers from there.
    roots = [
        m for m in model.modules() if "peft_config" in vars(m) and not isinstance(m, BaseTuner)
    ]
    if not roots:
        raise MaskError(
            f"model: this {type(model).__name__} is a part of an adapted model. Pass the whole "
            "model, whose config has to record that its adapters are masked."
        )
    with uninterrupted():
        for layer in cast(list[lora.LoraLayer], layers.values()):
            for adapter in layer.r:
                _mask(layer, adapter)
        for root in roots:
            _record_in_configs(root)
    return model


class MaskedLora(lora.LoraVariant):
    """What PEFT calls in place of its own update. Pickles name this class."""

    def supports_lora_conversion(self) -> bool:
        return False

    @staticmethod
    def forward(
        module: lora.LoraLayer, active_adapter: str, x: Tensor, result: Tensor, **_: object
    ) -> Tensor:
        bias: Tensor | None = None
        scale = module.scaling[active_adapter]
        if not isinstance(module, lora.Embedding):
            x = module.lora_dropout[active_adapter](x)
            bias = cast(nn.Linear, module.lora_B[active_adapter]).bias
        down, up = _factors(module, active_adapter)
        pruned = _pruned(module, active_adapter)
        if not torch.is_grad_enabled():
            return result + _apply(module, x, _update(module, down, up, scale, pruned), bias, scale)
        shape = pruned.shape

        # Keeping each update for the backward pass would cost a second copy of the model, so it is
        # formed again then. All that may change in between is an argument, or captured here.
        def adapted(
            x: Tensor, down: Tensor, up: Tensor, bias: Tensor | None, bits: Tensor
        ) -> Tensor:
            update = _update(module, down, up, scale, _unpack_bits(bits, shape))
            return _apply(module, x, update, bias, scale)

        arguments = x, down, up, bias, _pack_bits(pruned)
        return result + checkpoint(
            adapted, *arguments, use_reentrant=False, preserve_rng_state=False
        )

    @staticmethod
    def merge_safe(module: lora.LoraLayer, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return orig_weight + _update_to_merge(module, active_adapter).to(orig_weight.dtype)

    @staticmethod
    def merge_unsafe(module: lora.LoraLayer, active_adapter: str, orig_weight: Tensor) -> None:
        orig_weight.data += _update_to_merge(module, active_adapter)

    @staticmethod
    def unmerge(module: lora.LoraLayer, active_adapter: str, orig_weight: Tensor) -> Tensor:
        return orig_weight.data - _update_to_merge(module, active_adapter).to(orig_weight.dtype)


def refuse_mixed_batch(*_: object, **__: object) -> None:
    """Raise in place of an embedding's forward pass over a mixed batch. Pickles name this."""
    raise MaskError(
        "adapter_names: a masked adapter of an embedding cannot serve a mixed batch. Call "
        "set_adapter, and run each adapter's samples by themselves."
    )


@dataclass
class MaskedLoraConfig(LoraConfig):
    """The config of a masked adapter, which masks the layers that PEFT builds from it."""

    # As a variant's field, it makes PEFT refuse this config in a layer that would ignore it.
    masked_layers: list[str] = field(default_factory=list, metadata={"is_lora_variant": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_custom_module({nn.Module: cast(type[nn.Module], _create_layer)})

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), "peft_type": _PEFT_TYPE}

    def unmasked(self) -> LoraConfig:
        """Return a copy from which PEFT builds its ordinary layers."""
        plain = copy.copy(self)
        plain.masked_layers, plain._custom_modules = [], None
        return plain


PEFT_TYPE_TO_CONFIG_MAPPING[_PEFT_TYPE] = MaskedLoraConfig  # type: ignore[index]


def _record_in_configs(root: nn.Module) -> None:
    """Replace the config of each masked adapter under `root` by one that lists its layers."""
    layers = {name: m for name, m in root.named_modules() if isinstance(m, lora.LoraLayer)}
    for layer in layers.values():
        _accept_masked_configs(layer)
    configs = vars(root)["peft_config"]
    for adapter, config in configs.items():
        variants = {name: layer.lora_variant.get(adapter) for name, layer in layers.items()}
        if names := [name for name, variant in variants.items() if isinstance(variant, MaskedLora)]:
            options = {f.name: getattr(config, f.name) for f in fields(LoraConfig) if f.init}
            configs[adapter] = MaskedLoraConfig(**options, masked_layers=names)


def _create_layer(
    target: nn.Module, adapter: str, config: MaskedLoraConfig, **options: Any
) -> nn.Module:
    """Build the layer for a module's first adapter. PEFT calls this."""
    layer = LoraModel._create_new_module(config.unmasked(), adapter, target, **options)
    _accept_masked_configs(layer)
    if options["target_name"] in config.masked_layers:
        _mask(layer, adapter)
    return layer


def _accept_masked_configs(layer: lora.LoraLayer) -> None:
    vars(layer)["update_layer"] = partial(_add_adapter, layer)


def _add_adapter(
    layer: lora.LoraLayer, adapter: str, *sizes: Any, config: LoraConfig, **options: Any
) -> None:
    """Add a further adapter to a layer. PEFT calls this as the layer's `update_layer`."""
    options["config"] = config.unmasked() if isinstance(config, MaskedLoraConfig) else config
    type(layer).update_layer(layer, adapter, *sizes, **options)
    if options.get("target_name") in getattr(config, "masked_layers", ()):
        _mask(layer, adapter)


def _mask(layer: lora.LoraLayer, adapter: str) -> None:
    layer.lora_variant[adapter] = MaskedLora()
    if isinstance(layer, lora.Embedding):
        # PEFT's own method for mixed batches ignores an embedding's variants.
        vars(layer)["_mixed_batch_forward"] = refuse_mixed_batch


def _has_pruned_base(layer: BaseTunerLayer) -> bool:
    refs = param_refs(layer.get_base_layer())
    return any(len(ref.shape) > 1 and not is_empty(mask_state(ref).pruned) for ref in refs)


def _check_can_mask(name: str, layer: BaseTunerLayer) -> None:
    if not isinstance(layer, (lora.Linear, lora.Embedding, *_CONVOLUTIONS)):
        problem = f"is a {type(layer).__module__}.{type(layer).__name__}"
    elif others := [v for v in layer.lora_variant.values() if not isinstance(v, MaskedLora)]:
        problem = f"uses {type(others[0]).__name__}"
    elif getattr(layer.get_base_layer(), "groups", 1) != 1:
        problem = "adapts a convolution with groups"
    elif any(adapter not in layer.lora_variant for adapter in layer.merged_adapters):
        raise MaskError(f"{name}: its adapter is merged already. Mask adapters before training.")
    else:
        return
    raise MaskError(
        f"{name}: {problem}, expected plain LoRA on a linear layer, a convolution or an embedding. "
        "Change the adapter's config, or leave this layer out of it."
    )


def _factors(layer: lora.LoraLayer, adapter: str) -> tuple[Tensor, Tensor]:
    """Return the adapter's A and B."""
    if isinstance(layer, lora.Embedding):
        return layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    return cast(Tensor, layer.lora_A[adapter].weight), cast(Tensor, layer.lora_B[adapter].weight)


def _pruned(layer: lora.LoraLayer, adapter: str) -> Tensor:
    """Return the mask of the pruned elements of the base weight."""
    (ref,) = (ref for ref in param_refs(layer.get_base_layer()) if "weight" in ref.aliases)
    if not ref.has_fixed_masks and masks_of(ref) is None:
        raise MaskError(
            f"{adapter}: this adapter is masked, but its base weight has no masks. Load the base's "
            "masks with mg.load, and merge adapters before mg.bake."
        )
    return mask_state(ref).pruned


def _update(
    layer: lora.LoraLayer, down: Tensor, up: Tensor, scale: float, pruned: Tensor
) -> Tensor:
    """Compute the masked change to the base weight."""
    product = (up.flatten(1) * scale) @ down.flatten(1)
    if isinstance(layer, lora.Embedding) or getattr(layer, "fan_in_fan_out", False):
        product = product.T
    return product.reshape(pruned.shape).masked_fill(pruned.to(product.device), 0)


def _update_to_merge(layer: lora.LoraLayer, adapter: str) -> Tensor:
    down, up = (factor.detach() for factor in _factors(layer, adapter))
    return _update(layer, down, up, layer.scaling[adapter], _pruned(layer, adapter))


def _apply(
    layer: lora.LoraLayer, x: Tensor, update: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    """Compute what the base layer would with `update` as its weight."""
    base = layer.get_base_layer()
    if isinstance(layer, lora.Embedding):
        # Some models scale what they look up.
        rows = F.embedding(x, update, cast(nn.Embedding, base).padding_idx)
        return rows * getattr(base, "embed_scale", 1)
    bias = None if bias is None else bias * scale
    if isinstance(layer, _CONVOLUTIONS):
        return cast(nn.Conv2d, base)._conv_forward(x, update, bias)
    return F.linear(x, update.T if cast(lora.Linear, layer).fan_in_fan_out else update, bias)


def _pack_bits(mask: Tensor) -> Tensor:
    """Pack a mask into one bit for each element, on its device."""
    planes = F.pad(mask.flatten(), (0, -mask.numel() % 8)).view(8, -1)
    return (planes * _bit_values(mask.device)).sum(0, dtype=torch.uint8)


def _unpack_bits(bits: Tensor, shape: torch.Size) -> Tensor:
    return (bits & _bit_values(bits.device)).bool().flatten()[: shape.numel()].view(shape)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device).unsqueeze(1)
