"""Giving a sparse storage another pattern, so that all else stays on its connection."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from maskgrad.core.distributed import local, placed_like, whole
from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.module_masks import masks_of
from maskgrad.core.masks.optimizer_state import reset_elements
from maskgrad.core.selection import ParamRef, moved
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern


@torch.no_grad()
def rewire(ref: ParamRef, pattern: Pattern, optimizer: Optimizer | None = None) -> Tensor:
    """Move values, gradient, masks and optimizer state to `pattern`; new entries start at zero.

    Returns each entry's earlier place among the values, or -1 if it is new.
    """
    sources, parameter = checked_sources(ref, pattern, "connections"), ref.parameter
    kept = optimizer.state.get(parameter, {}) if optimizer is not None else {}
    moves = [
        (tensor, placed_like(moved(whole(tensor), sources), tensor))
        for tensor in (parameter, parameter.grad, *kept.values())
        if isinstance(tensor, Tensor) and tensor.shape == parameter.shape
    ]
    adopt_pattern(ref, pattern, sources)
    for tensor, in_new_order in moves:
        local(tensor).copy_(local(in_new_order))
    if optimizer is not None:
        reset_elements(optimizer, {parameter: sources < 0})
    return sources


def checked_sources(ref: ParamRef, pattern: Pattern, name: str) -> Tensor:
    """Each new entry's place in the current pattern, or -1. Refuses a harmful change."""
    assert ref.sparse is not None
    if len(pattern) != len(ref.sparse.pattern):
        raise MaskError(
            f"{name}: got {len(pattern)} connections, expected the layer's "
            f"{len(ref.sparse.pattern)}, since `values` cannot change size under an optimizer. "
            "Build a new layer from them; for a checkpoint, with "
            "mg.at[torch.unravel_index(positions, tuple(dense_shape))]."
        )
    sources = ref.sparse.sources(pattern)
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
    assert ref.sparse is not None
    if masks_of(ref):
        now = mask_state(ref)
        new = MaskState(moved(now.frozen, sources), moved(now.pruned, sources), now.requires_grad)
        apply_changes(ref.owners[0][0], [MaskChange(ref, new)])
    ref.sparse.set_pattern(pattern)
