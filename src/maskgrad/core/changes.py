"""Changing masks in two phases: check every parameter, then write, so that a refusal is clean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core import bits, distributed, stepping
from maskgrad.core.anchor import hold_of
from maskgrad.core.attach import attach, detach
from maskgrad.core.distributed import local, placed_like
from maskgrad.core.hold import Hold
from maskgrad.core.optimizer_state import check_optimizer, reset_elements
from maskgrad.core.record import reconnect_all, watch_children
from maskgrad.core.resolve import mask_device
from maskgrad.core.slots import Slot
from maskgrad.errors import MaskError


@dataclass(frozen=True)
class State:
    """A parameter's masks. They may overlap, so that unpruning does not unfreeze."""

    frozen: Tensor
    pruned: Tensor
    requires_grad: bool

    @property
    def effectively_frozen(self) -> Tensor:
        return self.frozen if self.requires_grad else torch.ones_like(self.frozen)

    @property
    def trainable(self) -> Tensor:
        return ~(self.effectively_frozen | self.pruned)


@dataclass(frozen=True)
class Change:
    slot: Slot
    state: State
    values: tuple[Tensor, Tensor] | None = None
    """A mask, and the values to write where it is True."""


def state_of(slot: Slot) -> State:
    flag = slot.parameter.requires_grad
    if slot.layout and slot.layout.fixed_masks:
        return State(*slot.layout.fixed_masks(), flag)
    device = mask_device(slot)
    nothing = torch.zeros((), dtype=torch.bool, device=device).expand(slot.parameter.shape)
    hold = hold_of(slot.parameter)
    if hold is None:
        return State(nothing, nothing, flag)
    hold.check_shape(slot.parameter)
    frozen, pruned = (
        nothing if mask is None else mask.to(device)
        for mask in (hold.mask("frozen"), hold.mask("pruned"))
    )
    return State(frozen, pruned, flag)


def apply_changes(
    target: Any, changes: Sequence[Change], optimizer: Optimizer | None = None
) -> None:
    check_optimizer(optimizer)
    groups = distributed.replica_groups(target)
    checked = [_checked(change, groups.get(id(change.slot.parameter))) for change in changes]
    stepping.settle_running_steps()
    with torch.inference_mode(False), torch.no_grad():
        for change in checked:
            if not change.slot.is_packed:
                _write(change, optimizer)
    if isinstance(target, nn.Module):
        watch_children(target)
    else:
        # Whichever module has this tensor should know of its new hold.
        reconnect_all()
    stepping.join_running_steps()


def _checked(change: Change, replica_group: Any) -> Change:
    slot, state, parameter = change.slot, change.state, change.slot.parameter
    if slot.is_packed:
        now = state_of(slot)
        same = torch.equal(now.trainable, state.trainable) and torch.equal(now.pruned, state.pruned)
        if not same or change.values is not None:
            raise MaskError(
                f"{slot.name}: is packed, so its masks cannot change. Call mg.unpack(model) first, "
                "then mg.pack(model) again and make a new optimizer."
            )
        return change
    for group in [replica_group] if replica_group else distributed.shard_groups(parameter):
        written = change.values[1][change.values[0]] if change.values else None
        compared = (state.effectively_frozen, state.pruned, written)
        distributed.check_same_on_all_ranks(compared, group, parameter.device, slot.name)
    if change.values:
        mask, values = change.values
        if ((values != 0) & mask & state.pruned).any():
            raise MaskError(
                f"{slot.name}: value= is not zero at a pruned element. Call mg.unprune first."
            )
        if parameter.is_meta:
            raise MaskError(f"{slot.name}: is on the meta device, so value= would be lost.")
    if parameter.is_inference():
        raise MaskError(
            f"{slot.name}: was made under torch.inference_mode(), so autograd cannot hook it. "
            "Create or load the model outside that mode."
        )
    turns_on = state.requires_grad and not parameter.requires_grad
    wholly_frozen = not bits.is_empty(state.frozen) and bits.is_empty(~state.frozen)
    if replica_group and parameter.requires_grad:
        # DDP waits for the gradient of every parameter that required one when it was wrapped.
        return replace(change, state=State(state.effectively_frozen, state.pruned, True))
    if wholly_frozen:
        return replace(change, state=State(~state.frozen, state.pruned, False))
    if replica_group and turns_on:
        raise MaskError(
            f"{slot.name}: did not require grad when DistributedDataParallel wrapped it, so its "
            "gradient would not be averaged. Unfreeze it before wrapping, or wrap again."
        )
    return change


def _write(change: Change, optimizer: Optimizer | None) -> None:
    slot, state, parameter = change.slot, change.state, change.slot.parameter
    hold = hold_of(parameter) or Hold(slot.name, parameter.shape)
    if hold.shape == parameter.shape:
        # Released elements restart from zero, whatever has been written to them meanwhile.
        hold.zero_pruned(parameter)
        if optimizer is not None:
            reset_elements(optimizer, parameter, state.trainable & ~state_of(slot).trainable)
    if change.values:
        _overwrite(parameter, *change.values)
    like = state.pruned if distributed.is_sharded(parameter) else parameter.detach()
    masks = {"frozen": state.frozen, "pruned": state.pruned}
    hold.shape = tuple(parameter.shape)
    hold.set_sieves(
        {kind: bits.sieve_without(m, like) for kind, m in masks.items() if not bits.is_empty(m)}
    )
    if "pruned" in hold.sieves and _torch.has_values(values := local(parameter)):
        if bits.any_stopped(values, hold.sieve_for("pruned", parameter)):
            # A backward pass that saved the earlier values has to fail, not use the new ones.
            torch.autograd.graph.increment_version(parameter)
        hold.zero_pruned(parameter)
    if state.requires_grad != parameter.requires_grad:
        hold.cleared_flag = not state.requires_grad
        parameter.requires_grad_(state.requires_grad)
    if parameter.grad is not None and not state.requires_grad:
        parameter.grad.zero_()
    hold.mask_existing_gradient(parameter)
    if hold.sieves or hold.cleared_flag:
        attach(parameter, hold, slot.owners)
    else:
        detach(parameter, slot.owners)


def _overwrite(parameter: Tensor, mask: Tensor, values: Tensor) -> None:
    here, new = local(placed_like(mask, parameter)), local(placed_like(values, parameter))
    local(parameter).copy_(torch.where(here, new, local(parameter)))
