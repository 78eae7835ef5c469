"""Pickled masks and their files of earlier releases."""

from maskgrad.migrations.unpickling import Upgrade, renamed

MOVED: dict[str, str] = {
    "core.anchor:rebuild_bare": "core.masks.tensor_hooks:rebuild_bare",
    "core.attach:attach_bare": "core.masks.module_masks:attach_bare",
    "core.changes:State": "core.masks.changes:MaskState",
    "core.hold:Hold": "core.masks.param_masks:ParamMasks",
    "core.indexing:Index": "core.selection.indexing:Index",
    "core.indexing:_At": "core.selection.indexing:_At",
    "core.record:Record": "core.masks.module_masks:ModuleMasks",
    "core.record:before_forward": "core.masks.module_masks:before_forward",
    "core.record:sweep_module": "core.masks.module_masks:rezero_module",
    "core.transfer:masks": "core.masks.transfer:masks",
    "core.transfer:rewind": "core.masks.transfer:rewind",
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
    "core.record:Record": renamed(holds="by_name"),
    "storage.plans:Write": renamed(wiring="sparse"),
}
