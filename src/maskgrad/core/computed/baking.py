"""Turning a masked model back into a plain one."""

import torch
from torch import Tensor, nn

from maskgrad.core.computed.load_check import stop_checking_loads
from maskgrad.core.computed.modes import evaluating
from maskgrad.core.computed.subclassing import all_readers, remove_transform
from maskgrad.core.computed.transforms import compute, stored_parameter, transforms_of
from maskgrad.core.distributed import is_sharded, local, placed_like, replica_groups
from maskgrad.core.masks import (
    MaskChange,
    Target,
    apply_changes,
    forget_departed,
    masks_of,
    set_bounds,
    set_frozen_statistics,
    uninterrupted,
    unmasked_state,
)
from maskgrad.core.selection import ParamRef, helper_modules, param_refs
from maskgrad.errors import MaskError


def bake(model: Target) -> Target:
    """Fold gates into the weights, unpack, and drop masks and bounds, in place. Returns `model`.

    Gates give their `eval()` values. Pruned elements stay zero until they are trained. Parameters
    that `freeze` or `train_only` switched off require grad again; those you switched off do not.

    >>> import torch, maskgrad as mg
    >>> layer = mg.bake(mg.prune(torch.nn.Linear(2, 1), where=mg.at[0, 0]))
    >>> mg.masks(layer), layer.weight[0, 0].item()
    ({}, 0.0)
    """
    with uninterrupted():
        if isinstance(model, nn.Module):
            _fold_transforms(model)
            stop_checking_loads(model)
        _drop_masks(model)
    return model


def _drop_masks(model: Target) -> None:
    replicated = replica_groups(model)
    changes = []
    for ref in param_refs(model):
        set_bounds(ref, None)
        if masks := masks_of(ref):
            switch_on = masks.turned_off_grad and id(ref.parameter) not in replicated
            flag = ref.parameter.requires_grad or switch_on
            changes.append(MaskChange(ref, unmasked_state(ref, requires_grad=flag)))
    apply_changes(model, changes)
    if isinstance(model, nn.Module):
        forget_departed(model)
        for module in model.modules():
            set_frozen_statistics(module, None)


@torch.inference_mode(False)
@torch.no_grad()
def _fold_transforms(model: nn.Module) -> None:
    with evaluating(helper_modules(model)):
        folded = {ref: _folded(ref) for ref in param_refs(model)}
    for ref, weight in folded.items():
        if weight is not None:
            readers = ref.readers
            module, name = readers[0]
            for transform in reversed(transforms_of(module)[name]):
                remove_transform(readers, transform)
            stored = stored_parameter(module, name)
            local(stored).copy_(local(weight))


def _folded(ref: ParamRef) -> Tensor | None:
    module, name = ref.readers[0]
    first = transforms_of(module).get(name, ())
    readers = all_readers(ref.readers, first[0]) if first else ref.readers
    others = [transforms_of(module).get(name, ()) for module, name in readers]
    if any(transforms != first for transforms in others):
        raise MaskError(
            f"{ref.name}: is tied, but its aliases have different gates, so no one tensor can "
            "stand for it. Untie it, or add the gate through the whole model."
        )
    if any(transform.temporary for transform in first):
        raise MaskError(f"{ref.name}: is inside an mg.masked block. Bake after the block.")
    if ref.has_fixed_masks and is_sharded(ref.parameter):
        raise MaskError(
            f"{ref.name}: is packed and sharded, and FSDP2 cannot take a new parameter. Write it "
            "with mg.save, and mg.load that into a model that is not packed."
        )
    if not first:
        return None
    weight = compute(*ref.readers[0])
    return placed_like(weight, ref.parameter) if is_sharded(ref.parameter) else weight
