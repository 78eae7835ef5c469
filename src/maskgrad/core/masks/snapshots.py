"""Putting a parameter's masks aside and back, without a pass over its elements on the CPU."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.core.masks.changes import MaskState
from maskgrad.core.masks.modules import attach_masks, detach_masks, masks_of
from maskgrad.core.masks.optimizers import align_weight_copies, stepping
from maskgrad.core.masks.tensors import ParamMasks, masks_on
from maskgrad.core.selection import ParamRef
from maskgrad.core.state import steps


class MaskSnapshot(NamedTuple):
    """A parameter's frozen and pruned elements as they were once. Pickles name this class."""

    keep_bits: dict[str, Tensor]
    requires_grad: bool

    @classmethod
    def of(cls, ref: ParamRef) -> "MaskSnapshot":
        """The current masks. It shares their memory, except on a device, where they are edited."""
        masks, keep_bits = masks_of(ref), {}
        if masks and masks.keep_bits:
            masks.check_shape(ref.parameter)
            keep_bits = copy.copy(masks).keep_bits
        return cls(keep_bits, ref.parameter.requires_grad)

    def agrees_with(self, ref: ParamRef, kind: str) -> bool:
        """Whether the parameter has the same elements of this kind now."""
        masks = masks_of(ref)
        own, now = self.keep_bits.get(kind), masks.keep_bits.get(kind) if masks else None
        return own is now or not (own is None or now is None or not own.equal(now.to(own.device)))

    def state(self, ref: ParamRef) -> MaskState:
        """Convert the snapshot to bool tensors."""
        device = ref.mask_device
        nothing = torch.zeros((), dtype=torch.bool, device=device).expand(ref.parameter.shape)
        frozen, pruned = (
            (self.keep_bits[kind] == 0).to(device) if kind in self.keep_bits else nothing
            for kind in ("frozen", "pruned")
        )
        return MaskState(frozen, pruned, self.requires_grad)


@torch.inference_mode(False)
@torch.no_grad()
def restore_snapshots(
    snapshots: Mapping[ParamRef, MaskSnapshot], *, keep_idle: bool = False
) -> bool:
    """Put saved masks back, without checks and without zeroing the pruned values.

    Returns whether a parameter had no masks before, so that `watch_children` is due.
    """
    stepping.settle_running_steps()
    has_attached = False
    for ref, (keep_bits, requires_grad) in snapshots.items():
        parameter = ref.parameter
        if ref.has_fixed_masks:
            parameter.requires_grad_(requires_grad)
            continue
        attached = masks_on(parameter)
        masks = attached or ParamMasks(ref.name, parameter.shape)
        if keep_bits or masks.keep_bits:
            masks.set_keep_bits(dict(keep_bits))
        if requires_grad != parameter.requires_grad:
            masks.turned_off_grad = not requires_grad
            parameter.requires_grad = requires_grad
        if parameter.grad is not None:
            if not requires_grad:
                parameter.grad.zero_()
            masks.mask_existing_gradient(parameter)
        if masks.is_idle:
            if not keep_idle:
                detach_masks(parameter, ref.owners)
        elif not (attached and keep_idle):
            attach_masks(parameter, masks, ref.owners)
            has_attached |= not attached
    for optimizer in list(steps):
        align_weight_copies(optimizer, among={ref.parameter for ref in snapshots})
    stepping.join_running_steps()
    return has_attached
