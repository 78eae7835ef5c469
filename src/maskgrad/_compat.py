"""Lets pickles of version 0.1 open, although what they name has moved or been renamed."""

import pkgutil
import sys
from types import ModuleType

# From the path in a pickle to today's, both below `maskgrad.`.
_MOVED = {
    "core.anchor:rebuild_bare": "core.masks.tensor_hooks:rebuild_bare",
    "core.attach:attach_bare": "core.masks.module_masks:attach_bare",
    "core.baking:bake": "core.computed.baking:bake",
    "core.changes:State": "core.masks.changes:MaskState",
    "core.computed:check_checkpoint": "core.computed.subclassing:check_checkpoint",
    "core.computed:new_module": "core.computed.subclassing:new_module",
    "core.hold:Hold": "core.masks.param_masks:ParamMasks",
    "core.indexing:Index": "core.selection.indexing:Index",
    "core.indexing:_At": "core.selection.indexing:_At",
    "core.protocol:Masks": "core.selection.sparse_storage:Masks",
    "core.record:Record": "core.masks.module_masks:ModuleMasks",
    "core.record:before_forward": "core.masks.module_masks:before_forward",
    "core.record:sweep_module": "core.masks.module_masks:rezero_module",
    **{
        f"core.transfer:{name}": f"core.masks.transfer:{name}"
        for name in ("masks", "rewind", "set_masks", "trainable")
    },
    **{
        f"core.verbs:{name}": f"core.masks.verbs:{name}"
        for name in ("freeze", "prune", "train_only", "unfreeze", "unprune")
    },
    "diagnostics.census:Row": "diagnostics.census:SummaryRow",
    "gating.gate_stage:GateStage": "gating.gate_transform:GateTransform",
    "layers.connections.axis:Axis": "connections.edges.axis:Axis",
    "layers.connections.connections:Connections": "connections.connections:Connections",
    "layers.connections.edge_list:EdgeList": "connections.edges.edge_list:EdgeList",
    "layers.packing.stage:PackStage": "layers.packing.transform:PackTransform",
    "storage.plans:Patch": "storage.pieces:Patch",
    "storage.plans:Plan": "storage.writes:LoadPlan",
    "storage.plans:Wiring": "storage.writes:SparsePart",
    "storage.plans:Write": "storage.writes:Write",
}

# By the path in a pickle: the attributes that have other names today.
_RENAMED = {
    "core.hold:Hold": {"sieves": "keep_bits", "cleared_flag": "turned_off_grad"},
    "core.record:Record": {"holds": "by_name"},
    "storage.plans:Write": {"wiring": "sparse"},
}


def install() -> None:
    """Make each old path importable."""
    for old, new in _MOVED.items():
        path, name = old.split(":")
        found = pkgutil.resolve_name(f"maskgrad.{new}")
        if old in _RENAMED:
            found = _renaming(found, _RENAMED[old])
        setattr(_module(f"maskgrad.{path}"), name, found)


def _module(path: str) -> ModuleType:
    """Today's module of that name, or else an empty one."""
    if path not in sys.modules:
        _module(path.rpartition(".")[0])
        sys.modules[path] = ModuleType(path)
    return sys.modules[path]


def _renaming(current: type, names: dict[str, str]) -> type:
    """A class for the unpickler, whose instances become `current` as they get their attributes."""

    def __setstate__(instance: object, attributes: dict[str, object]) -> None:
        object.__setattr__(instance, "__class__", current)
        renamed = {names.get(key, key): value for key, value in attributes.items()}
        getattr(instance, "__setstate__", instance.__dict__.update)(renamed)

    return type(current.__name__, (current,), {"__setstate__": __setstate__})
