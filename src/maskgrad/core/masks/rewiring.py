"""Giving a sparse storage another pattern, with values, masks and optimizer state following."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from maskgrad.core.distributed import local, placed_like, whole
from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.interrupts import uninterrupted
from maskgrad.core.masks.modules import masks_of
from maskgrad.core.masks.optimizers import move_elements, reset_elements
from maskgrad.core.selection import ParamRef, SparseStorage, moved
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern


@torch.no_grad()
def rewire(ref: ParamRef, pattern: Pattern, optimizer: Optimizer | None = None) -> Tensor:
    """Move values, gradient, masks and optimizer state to `pattern`; new entries start at zero.

    Returns each entry's earlier place among the values, or -1 if it is new.
    """
    sources, parameter = checked_sources(ref, pattern, "connections"), ref.parameter
    moves = [
        (tensor, placed_like(moved(whole(tensor), sources), tensor))
        for tensor in (parameter, parameter.grad)
        if tensor is not None
    ]
    with uninterrupted():
        adopt_pattern(ref, pattern, sources)
        for tensor, in_new_order in moves:
            local(tensor).copy_(local(in_new_order))
        if masks := masks_of(ref):
            masks.clamp_trainable(parameter)
        if optimizer is not None:
            move_elements(optimizer, parameter, lambda tensor: moved(tensor, sources))
            reset_elements(optimizer, {parameter: sources < 0})
    return sources


def checked_sources(ref: ParamRef, pattern: Pattern, name: str) -> Tensor:
    """Each new entry's place in the current pattern, or -1. Raises if it cannot be taken."""
    storage = _storage_of(ref)
    if len(pattern) != len(storage.pattern):
        raise MaskError(
            f"{name}: got {len(pattern)} connections, expected the layer's "
            f"{len(storage.pattern)}, since `values` cannot change size under an optimizer. "
            "Build a new layer from them; for a checkpoint, with "
            "mg.at[torch.unravel_index(positions, tuple(dense_shape))]."
        )
    sources, ref = storage.sources(pattern), _values_of(ref)
    if masks_of(ref):
        now = mask_state(ref)
        frozen = (now.frozen & ~now.pruned).cpu()
        if lost := int(frozen.sum() - moved(frozen, sources).sum()):
            raise MaskError(
                f"{name}: leaves out {lost} frozen connections, expected a pattern that has "
                "them all. Call mg.unfreeze on the layer first."
            )
    return sources


def adopt_pattern(ref: ParamRef, pattern: Pattern, sources: Tensor) -> None:
    """Take the pattern, and keep each mask on its connection. The values are left to be set."""
    storage, ref = _storage_of(ref), _values_of(ref)
    if masks_of(ref):
        now = mask_state(ref)
        new = MaskState(moved(now.frozen, sources), moved(now.pruned, sources), now.requires_grad)
        apply_changes(ref.owners[0][0], [MaskChange(ref, new)])
    storage.set_pattern(pattern)


@torch.no_grad()
def adopt_copied(ref: ParamRef, pattern: Pattern) -> None:
    """Take a pattern that a tool has copied in, and leave the values as the tool has them."""
    sources, values = checked_sources(ref, pattern, "positions"), local(ref.parameter)
    copied = values.clone()
    adopt_pattern(ref, pattern, sources)
    values.copy_(copied)


def _storage_of(ref: ParamRef) -> SparseStorage:
    storage = ref.sparse or ref.storage
    assert storage is not None
    return storage


def _values_of(ref: ParamRef) -> ParamRef:
    """A packed weight's masks follow from its pattern, but its values may have their own."""
    return ref if ref.sparse else ParamRef(ref.name, ref.parameter, owners=ref.owners)
