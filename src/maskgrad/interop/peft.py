"""Refuses to merge a PEFT adapter into pruned elements, whose masks would then discard it.

PEFT has no hook for merging, so a layer over a masked module gets a `merge` attribute of its own.
"""

import sys
from functools import partial

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from maskgrad.core.distributed import whole
from maskgrad.core.masks import masks_on
from maskgrad.errors import MaskError


def watch_new_adapters() -> None:
    """Guard the layers that PEFT builds from now on."""
    register_module_module_registration_hook(_on_registration)


def guard_merge(module: nn.Module) -> None:
    """If `module` is a layer of PEFT, check its merges for as long as its base has masks."""
    if _is_adapter_layer(module) and hasattr(module, "base_layer"):
        _set_guard(module, module.get_submodule("base_layer"))


def checked_merge(layer: nn.Module, *arguments: object, **keywords: object) -> None:
    """Merge as PEFT does, but undo it if pruned elements got values. Pickles name this function."""
    base = layer.get_submodule("base_layer")
    before = {parameter: parameter.detach().clone() for parameter in base.parameters()}
    merged = list(layer.merged_adapters)  # type: ignore[arg-type]
    type(layer).merge(layer, *arguments, **keywords)  # type: ignore[attr-defined]
    for masks, merged_values in ((masks_on(p), whole(p.detach())) for p in before):
        pruned = masks.mask("pruned") if masks else None
        if masks and pruned is not None and merged_values[pruned.to(merged_values.device)].any():
            for parameter, values in before.items():
                parameter.data.copy_(values)
            vars(layer)["merged_adapters"] = merged
            raise MaskError(
                f"{masks.name}: is pruned, but the adapter's update is not, so merging "
                "would discard a part of it. To give up the zeros, call mg.bake(model) before "
                "merging. To keep them, train under maskgrad.integrations.peft.mask_adapters."
            )


def _is_adapter_layer(module: nn.Module) -> bool:
    layers = sys.modules.get("peft.tuners.tuners_utils")
    return isinstance(module, getattr(layers, "BaseTunerLayer", ()))


def _on_registration(module: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and child is not None and _is_adapter_layer(module):
        _set_guard(module, child)


def _set_guard(layer: nn.Module, base: nn.Module) -> None:
    if any(map(masks_on, base.parameters())):
        vars(layer)["merge"] = partial(checked_merge, layer)
    elif getattr(vars(layer).get("merge"), "func", None) is checked_merge:
        del vars(layer)["merge"]
