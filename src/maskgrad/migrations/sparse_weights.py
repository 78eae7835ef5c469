"""Pickled gates, packed weights and sparse layers of earlier releases."""

from maskgrad.migrations.unpickling import Upgrade

MOVED: dict[str, str] = {
    "core.baking:bake": "core.computed.baking:bake",
    "core.computed:check_checkpoint": "core.computed.subclassing:check_checkpoint",
    "core.computed:new_module": "core.computed.subclassing:new_module",
    "core.protocol:Masks": "core.selection.sparse_storage:Masks",
    "gating.gate_stage:GateStage": "gating.gate_transform:GateTransform",
    "layers.packing.stage:PackStage": "layers.packing.transform:PackTransform",
}
UPGRADES: dict[str, Upgrade] = {}
