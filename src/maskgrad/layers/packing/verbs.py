"""`pack` and `unpack`."""

from typing import Any

import torch
from torch import nn

from maskgrad.core.anchor import hold_of
from maskgrad.core.changes import state_of
from maskgrad.core.computed import add_stage, check_loads_early, remove_stage, stop_checking_loads
from maskgrad.core.distributed import is_sharded, replica_groups
from maskgrad.core.names import is_transposed_linear
from maskgrad.core.record import watch_children
from maskgrad.core.selection import gather
from maskgrad.core.slots import Slot, check_module, slots_of
from maskgrad.core.stages import stages_of
from maskgrad.core.transfer import Model
from maskgrad.errors import MaskError
from maskgrad.layers.packing.stage import PackStage, swap_parameter
from maskgrad.layers.packing.weight import PackedWeight


def pack(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Replace each partly trainable parameter by a 1-D `<name>_values`, in place. Returns `model`.

    Gradients and optimizer state shrink to the trainable elements, and `nn.Linear`,
    `nn.Embedding` and the `Conv1D` of transformers skip the dead work. Make the optimizer, and
    wrap in DDP, afterwards.

    Args:
        model: A module with frozen or pruned elements.
        dtype: That of the new parameters, such as float32 over a bf16 model; by default, the
            weight's. Parameters that train whole keep theirs.

    >>> import torch, maskgrad as mg
    >>> layer = mg.pack(mg.train_only(torch.nn.Linear(100, 100), mg.at[0, :3]))
    >>> [(name, p.shape) for name, p in layer.named_parameters() if p.requires_grad]
    [('weight_values', torch.Size([3]))]
    """
    check_module(model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise MaskError(f"dtype: got {dtype!r}, expected a floating-point dtype or None.")
    replicated = replica_groups(model)
    with torch.inference_mode(False), torch.no_grad():
        plans = []
        for slot in slots_of(model):
            if _is_partly_trainable(slot):
                _check_packable(slot, replicated)
                plans.append((slot, *_split(slot, dtype)))
        for slot, values, stage in plans:
            stored = [(module, stage.stored_name(name)) for module, name in slot.owners]
            swap_parameter(slot.parameter, values, slot.owners, stored, f"{slot.name}: was packed")
            add_stage(slot.owners, stage, first=True)
    if plans:
        check_loads_early(model)
    watch_children(model)
    return model


def unpack(model: Model) -> Model:
    """Undo `pack`, with the current values and the same masks. Returns `model`.

    The weights are new parameters, so make a new optimizer afterwards.
    """
    check_module(model)
    replicated = replica_groups(model)
    slots = [slot for slot in slots_of(model) if slot.is_packed]
    for slot in slots:
        _check_not_distributed(slot, replicated)
    with torch.inference_mode(False):
        for slot in slots:
            module, name = slot.readers[0]
            remove_stage(slot.readers, stages_of(module)[name][0])
    stop_checking_loads(model)
    watch_children(model)
    return model


def _is_partly_trainable(slot: Slot) -> bool:
    if slot.is_packed or hold_of(slot.parameter) is None:
        return False
    trainable = state_of(slot).trainable
    return bool(trainable.any() and not trainable.all())


def _check_packable(slot: Slot, replicated: dict[int, Any]) -> None:
    slot.check_computable()
    _check_not_distributed(slot, replicated)
    if slot.parameter.is_meta:
        raise MaskError(f"{slot.name}: is on the meta device. Load its values before packing.")
    for module, name in slot.owners:
        for needed in (f"{name}_values", f"{name}_positions"):
            if hasattr(module, needed):
                raise MaskError(
                    f"{slot.name}: packing needs the name {needed}, which its module uses. "
                    "Rename that attribute."
                )


def _check_not_distributed(slot: Slot, replicated: dict[int, Any]) -> None:
    if is_sharded(slot.parameter):
        raise MaskError(
            f"{slot.name}: is sharded, and packed weights cannot be. Under FSDP2, use mg.freeze "
            "and mg.prune without mg.pack."
        )
    if id(slot.parameter) in replicated:
        raise MaskError(
            f"{slot.name}: DistributedDataParallel would not see its new parameter. Call this on "
            "the bare model, and wrap it afterwards."
        )


def _split(slot: Slot, dtype: torch.dtype | None) -> tuple[nn.Parameter, PackStage]:
    weight = slot.parameter
    if hold := hold_of(weight):
        hold.sweep(weight, thorough=True)
    packed = PackedWeight(weight, state_of(slot), slot.name)
    if not packed.has_frozen and any(is_transposed_linear(module) for module, _ in slot.owners):
        packed.prepare_transposed()
    if dtype is not None and weight.is_complex():
        dtype = dtype.to_complex()
    values = nn.Parameter(gather(weight, packed.places).to(dtype or weight.dtype))
    if weight.grad is not None:
        values.grad = gather(weight.grad.to_dense(), packed.places).to(values.dtype)
    return values, PackStage(packed)
