"""Pickled gates, packed weights and sparse layers of earlier releases."""

from weakref import WeakSet

from torch import nn

from maskgrad.interop import adapt_unfinished_models
from maskgrad.layers import SparseLayer, SparseWeight
from maskgrad.migrations.unpickling import Attributes, Upgrade

_adapted: WeakSet[nn.Module] = WeakSet()


def _packed_weight(attributes: Attributes) -> Attributes:
    # Pretrained models had no mixin for `save_pretrained` yet. One search covers all their layers.
    if all(map(vars, _adapted)):
        _adapted.update(adapt_unfinished_models())
    # Release 0.1 kept the base here, and indices that the pattern has replaced.
    kept = {key: value for key, value in attributes.items() if key not in ("places", "transposed")}
    return {"first_base" if key == "base" else key: value for key, value in kept.items()}


def _sparse_layer(attributes: Attributes) -> Attributes:
    """Release 0.1 kept the pattern, shape and names on the layer itself."""
    attributes = dict(attributes)
    if "pattern" in attributes:
        weight = SparseWeight(attributes.pop("dense_shape"), attributes.pop("pattern"))  # type: ignore[arg-type]
        weight.axis_names = attributes.pop("_names", None)  # type: ignore[assignment]
        others = attributes.get("_maskgrad_storages", {})
        attributes["_maskgrad_storages"] = {"values": weight, **others}  # type: ignore[dict-item]
    # Older layers may be part of torch's encoder, which reads their `weight`.
    return {"_has_weight": True, **attributes}


# These classes have not moved, so `UPGRADES` cannot reach their pickles.
SparseLayer.pickle_upgrades.append(_sparse_layer)

MOVED: dict[str, str] = {
    "core.baking:bake": "core.computed.baking:bake",
    "core.computed:check_checkpoint": "core.computed.load_check:check_checkpoint",
    "core.computed:new_module": "core.computed.subclassing:new_module",
    "core.computed.subclassing:check_checkpoint": "core.computed.load_check:check_checkpoint",
    "core.protocol:Masks": "core.sparse.storage:Masks",
    "core.selection.sparse_storage:Masks": "core.sparse.storage:Masks",
    "gating.gate_stage:GateStage": "gating.gate_transform:GateTransform",
    "layers.packing.stage:PackStage": "layers.packing.transform:PackTransform",
    "layers.packing.weight:PackedWeight": "layers.packing.packed_weight:PackedWeight",
    "layers.sparse_layer:LayerStorage": "layers.sparse_weight:SparseWeight",
}
UPGRADES: dict[str, Upgrade] = {
    "layers.packing.weight:PackedWeight": _packed_weight,
}
