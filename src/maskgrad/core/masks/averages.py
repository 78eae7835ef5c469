"""Keeping an average of a model's weights on the model's masks and connections."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.modules import masks_of, watch_children
from maskgrad.core.masks.rewiring import rewire
from maskgrad.core.selection import ParamRef, param_refs

# For each average and parameter: the model's mask tensors and their versions at the last call.
_taken: WeakKeyDictionary[nn.Module, dict[str, list[tuple[Tensor, int]]]] = WeakKeyDictionary()


def follow_masks(average: nn.Module, model: nn.Module) -> None:
    """Copy to `average` the masks and patterns that have changed in `model` since the last call.

    A dropped connection becomes zero in the average, and a new one starts from zero.
    """
    taken, changes, now = _taken.setdefault(average, {}), [], {}
    for own, theirs in zip(param_refs(average), param_refs(model), strict=False):
        if not (masks_of(theirs) or theirs.storage or taken.get(own.name)):
            continue
        if own.mask_shape != theirs.mask_shape:
            continue
        if (
            own.storage
            and theirs.storage
            and not own.storage.pattern.equals(theirs.storage.pattern)
        ):
            _rewire_as(own, theirs)
        bits = now[own.name] = _keep_bits(theirs)
        if not (own.has_fixed_masks or _are_same(bits, taken.get(own.name, []))):
            changes.append(_masks_as(own, theirs))
    if changes:
        apply_changes(None, changes)
        watch_children(average)
    _taken[average] = now


def _rewire_as(own: ParamRef, theirs: ParamRef) -> None:
    assert own.storage is not None and theirs.storage is not None
    if masks_of(own) and not own.has_fixed_masks:
        # The model may have released, and then dropped, a connection that is frozen here.
        state = mask_state(own)
        unfrozen = MaskState(torch.zeros_like(state.frozen), state.pruned, state.requires_grad)
        apply_changes(None, [MaskChange(own, unfrozen)])
    rewire(own, theirs.storage.pattern)
    own.storage.is_rewired |= theirs.storage.is_rewired


def _masks_as(own: ParamRef, theirs: ParamRef) -> MaskChange:
    state, device = mask_state(theirs), own.mask_device
    flag = own.parameter.requires_grad
    return MaskChange(own, MaskState(state.frozen.to(device), state.pruned.to(device), flag))


def _keep_bits(ref: ParamRef) -> list[tuple[Tensor, int]]:
    masks = masks_of(ref)
    return [(bits, _torch.write_count(bits)) for bits in masks.keep_bits.values()] if masks else []


def _are_same(first: list[tuple[Tensor, int]], second: list[tuple[Tensor, int]]) -> bool:
    return [(id(bits), n) for bits, n in first] == [(id(bits), n) for bits, n in second]
