"""Pickled masks and their files of earlier releases."""

from collections.abc import Mapping
from functools import partial
from typing import cast

from torch import Tensor, nn

from maskgrad.core.masks import (
    cut_error,
    frozen_statistics,
    hook_module,
    is_rewinding,
    masks_of,
    masks_on,
    set_frozen_statistics,
)
from maskgrad.core.selection import param_refs
from maskgrad.migrations.unpickling import Attributes, Upgrade, renamed


def replace_hooks(module: nn.Module, *_: object) -> None:
    """Stands for the state dict hooks of 0.1 and 0.2, and installs today's when it first runs."""
    hook_module(module)
    if (channels := frozen_statistics(module)) is not None:
        set_frozen_statistics(module, channels)
    for ref in param_refs(module):
        if masks := masks_of(ref):
            masks.rezero(ref.parameter, thorough=True)


def refuse_cutting(
    parameters: Mapping[str, Tensor], state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Stands for their load hook, which is not given its module and so cannot take masks over."""
    for name, parameter in parameters.items():
        masks, source = masks_on(parameter), state_dict.get(prefix + name)
        pruned = masks.mask("pruned") if masks else None
        if pruned is not None and source is not None and source.shape == pruned.shape:
            pruned = pruned.to(source.device)
            if is_rewinding():
                state_dict[prefix + name] = source.masked_fill(pruned, 0)
            elif count := int(source[pruned].count_nonzero()):
                raise cut_error(prefix + name, count)


def _record(attributes: Attributes) -> Attributes:
    parameters = cast(Mapping[str, Tensor], attributes["parameters"])
    added = {"_switched_off": {}, "before_load": partial(refuse_cutting, parameters)}
    return renamed(holds="by_name")(attributes) | added


MOVED: dict[str, str] = {
    "core.anchor:rebuild_bare": "core.masks.tensors.tensor_hooks:rebuild_bare",
    "core.attach:attach_bare": "core.masks.modules.module_masks:attach_bare",
    "core.changes:State": "core.masks.changes:MaskState",
    "core.hold:Hold": "core.masks.tensors.param_masks:ParamMasks",
    "core.indexing:Index": "core.selection.indexing:Index",
    "core.indexing:_At": "core.selection.indexing:_At",
    "core.masks.clamping:Clamp": "core.masks.tensors.clamping:Clamp",
    "core.masks.limits:Bounds": "core.masks.tensors.limits:Bounds",
    "core.masks.limits:Limit": "core.masks.tensors.limits:Limit",
    "core.masks.module_masks:attach_bare": "core.masks.modules.module_masks:attach_bare",
    "core.masks.module_masks:before_forward": "core.masks.modules.module_masks:before_forward",
    "core.masks.param_masks:ParamMasks": "core.masks.tensors.param_masks:ParamMasks",
    "core.masks.statistics:FrozenStatistics": "core.masks.modules.statistics:FrozenStatistics",
    "core.masks.tensor_hooks:rebuild_bare": "core.masks.tensors.tensor_hooks:rebuild_bare",
    "core.masks.transfer:rewind": "storage.state_dicts:rewind",
    "core.record:Record": "core.masks.modules.module_record:MaskRecord",
    "core.masks.module_masks:ModuleMasks": "core.masks.modules.module_record:MaskRecord",
    "core.masks.module_masks:rezero_module": "migrations.masks:replace_hooks",
    "core.record:before_forward": "core.masks.modules.module_masks:before_forward",
    "core.record:sweep_module": "migrations.masks:replace_hooks",
    "core.transfer:masks": "core.masks.transfer:masks",
    "core.transfer:rewind": "storage.state_dicts:rewind",
    "core.transfer:set_masks": "core.masks.transfer:set_masks",
    "core.transfer:trainable": "core.masks.transfer:trainable",
    "core.verbs:freeze": "core.masks.verbs:freeze",
    "core.verbs:prune": "core.masks.verbs:prune",
    "core.verbs:train_only": "core.masks.verbs:train_only",
    "core.verbs:unfreeze": "core.masks.verbs:unfreeze",
    "core.verbs:unprune": "core.masks.verbs:unprune",
    "storage.plans:Patch": "storage.pieces:Patch",
    "storage.plans:Plan": "storage.writes:LoadPlan",
    "storage.plans:Wiring": "storage.writes:SparsePart",
    "storage.plans:Write": "storage.writes:Write",
}
UPGRADES: dict[str, Upgrade] = {
    "core.hold:Hold": renamed(sieves="keep_bits", cleared_flag="turned_off_grad"),
    "core.record:Record": _record,
    "core.masks.module_masks:ModuleMasks": _record,
    "storage.plans:Write": renamed(wiring="sparse"),
}
