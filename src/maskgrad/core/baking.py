"""Turning a masked model back into a plain one."""

import torch
from torch import Tensor, nn

from maskgrad.core.anchor import hold_of
from maskgrad.core.changes import Change, apply_changes
from maskgrad.core.computed import all_readers, remove_stage, stop_checking_loads
from maskgrad.core.distributed import replica_groups
from maskgrad.core.scratch import evaluating
from maskgrad.core.slots import Slot, slots_of
from maskgrad.core.stages import compute, helper_modules, stages_of, stored_parameter
from maskgrad.core.transfer import forget_departed, unmasked_state
from maskgrad.core.verbs import Target
from maskgrad.errors import MaskError


def bake(model: Target) -> Target:
    """Fold gates into the weights, unpack, and drop all masks, in place. Returns `model`.

    Gates give their `eval()` values. Pruned elements stay zero until they are trained. Parameters
    that `freeze` or `train_only` switched off require grad again; those you switched off do not.

    >>> import torch, maskgrad as mg
    >>> layer = mg.bake(mg.prune(torch.nn.Linear(2, 1), where=mg.at[0, 0]))
    >>> mg.masks(layer), layer.weight[0, 0].item()
    ({}, 0.0)
    """
    if isinstance(model, nn.Module):
        _fold_stages(model)
        stop_checking_loads(model)
    replicated = replica_groups(model)
    changes = []
    for slot in slots_of(model):
        if hold := hold_of(slot.parameter):
            switch_on = hold.cleared_flag and id(slot.parameter) not in replicated
            flag = slot.parameter.requires_grad or switch_on
            changes.append(Change(slot, unmasked_state(slot, requires_grad=flag)))
    apply_changes(model, changes)
    if isinstance(model, nn.Module):
        forget_departed(model)
    return model


@torch.inference_mode(False)
@torch.no_grad()
def _fold_stages(model: nn.Module) -> None:
    with evaluating(helper_modules(model)):
        folded = {slot: _folded(slot) for slot in slots_of(model)}
    for slot, weight in folded.items():
        if weight is not None:
            readers = slot.readers
            module, name = readers[0]
            for stage in reversed(stages_of(module)[name]):
                remove_stage(readers, stage)
            stored_parameter(module, name).copy_(weight)


def _folded(slot: Slot) -> Tensor | None:
    module, name = slot.readers[0]
    first = stages_of(module).get(name, ())
    readers = all_readers(slot.readers, first[0]) if first else slot.readers
    others = [stages_of(module).get(name, ()) for module, name in readers]
    if any(stages != first for stages in others):
        raise MaskError(
            f"{slot.name}: is tied, but its aliases have different gates, so no one tensor can "
            "stand for it. Untie it, or add the gate through the whole model."
        )
    if any(stage.temporary for stage in first):
        raise MaskError(f"{slot.name}: is inside an mg.masked block. Bake after the block.")
    return compute(*slot.readers[0]) if first else None
