"""Changing masks in two phases: check every parameter, then write, so that a refusal is clean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.distributed import (
    check_same_on_all_ranks,
    is_sharded,
    local,
    placed_like,
    replica_groups,
    shard_groups,
)
from maskgrad.core.masks.interrupts import uninterrupted
from maskgrad.core.masks.modules import (
    attach_masks,
    check_has_elements,
    detach_masks,
    has_statistics,
    masks_of,
    register_parent_hooks,
    release_statistics,
)
from maskgrad.core.masks.optimizers import (
    align_weight_copies,
    check_optimizer,
    releasing,
    reset_elements,
    stepping,
)
from maskgrad.core.masks.tensors import ParamMasks, bits, masks_on
from maskgrad.core.selection import ParamRef
from maskgrad.core.state import install_global_hooks, steps
from maskgrad.errors import MaskError


@dataclass(frozen=True)
class MaskState:
    """A parameter's masks. They may overlap, so that unpruning does not unfreeze."""

    frozen: Tensor
    pruned: Tensor
    requires_grad: bool

    @property
    def effectively_frozen(self) -> Tensor:
        """The frozen elements, which are all if the parameter does not require grad."""
        return self.frozen if self.requires_grad else torch.ones_like(self.frozen)

    @property
    def trainable(self) -> Tensor:
        """The elements that are neither frozen nor pruned."""
        return ~(self.effectively_frozen | self.pruned)


@dataclass(frozen=True)
class MaskChange:
    """The masks that one parameter is to get."""

    ref: ParamRef
    state: MaskState
    values: tuple[Tensor, Tensor] | None = None
    """A mask, and the values to write where it is True."""


def mask_state(ref: ParamRef) -> MaskState:
    """The current masks as bool tensors, which may be expanded and must not be edited."""
    flag = ref.parameter.requires_grad
    if ref.storage and ref.storage.has_fixed_masks:
        return MaskState(*ref.storage.fixed_masks(), flag)
    device = ref.mask_device
    nothing = torch.zeros((), dtype=torch.bool, device=device).expand(ref.parameter.shape)
    masks = masks_of(ref)
    if masks is None:
        return MaskState(nothing, nothing, flag)
    masks.check_shape(ref.parameter)
    frozen, pruned = (
        nothing if mask is None else mask.to(device)
        for mask in (masks.mask("frozen"), masks.mask("pruned"))
    )
    return MaskState(frozen, pruned, flag)


def apply_changes(
    target: Tensor | nn.Module | None,
    changes: Sequence[MaskChange],
    optimizer: Optimizer | None = None,
    then: Callable[[], None] | None = None,
    *,
    restart: bool = False,
) -> None:
    """Check all changes, then make them.

    Args:
        target: What the user passed, or None if the caller calls `register_parent_hooks` itself.
        changes: At most one for each parameter.
        optimizer: Forgets the elements that the changes release.
        then: A further write, which no interruption may part from these.
        restart: Have every other optimizer forget them too. This is not for loading a
            checkpoint, whose optimizer state belongs to its masks.
    """
    check_optimizer(optimizer)
    groups = replica_groups(target)
    for change in changes:
        _check_unchanged_if_fixed(change)
    checked = [
        _checked(change, groups.get(id(change.ref.parameter)))
        for change in changes
        if not change.ref.has_fixed_masks
    ]
    with uninterrupted():
        _write_all(target, checked, optimizer, restart)
        if then:
            then()


def _write_all(
    target: Tensor | nn.Module | None,
    checked: list[MaskChange],
    optimizer: Optimizer | None,
    restart: bool,
) -> None:
    stepping.settle_running_steps()
    with torch.inference_mode(False), torch.no_grad():
        released, waiting = {}, {}
        for change in checked:
            parameter = change.ref.parameter
            if (earlier := releasing.waiting_elements(parameter)) is not None:
                waiting[parameter] = earlier
            if (restart or optimizer is not None) and not bits.is_empty(mask := _released(change)):
                released[parameter] = mask if earlier is None else mask | earlier.to(mask.device)
            _write(change)
        # These writes must not pass for a checkpoint that cancels an earlier release.
        releasing.wait_for_optimizer(waiting)
        if restart and released:
            install_global_hooks()
            releasing.reset_released(released, optimizer)
        elif optimizer is not None:
            reset_elements(optimizer, released)
        changed = {change.ref.parameter for change in checked}
        for known in list(steps):
            align_weight_copies(known, among=changed)
    if target is not None:
        register_parent_hooks(target)
    stepping.join_running_steps()


def _check_unchanged_if_fixed(change: MaskChange) -> None:
    if change.ref.has_fixed_masks:
        now, new = mask_state(change.ref), change.state
        same = torch.equal(now.trainable, new.trainable) and torch.equal(now.pruned, new.pruned)
        if not same or change.values is not None:
            raise MaskError(
                f"{change.ref.name}: is packed, so its masks cannot change. Call mg.unpack(model) "
                "first, then mg.pack(model) again and make a new optimizer."
            )


def _released(change: MaskChange) -> Tensor:
    masks = masks_of(change.ref)
    if masks and masks.shape != change.ref.parameter.shape:
        return torch.zeros_like(change.state.pruned)
    return change.state.trainable & ~mask_state(change.ref).trainable


def _checked(change: MaskChange, replica_group: ProcessGroup | None) -> MaskChange:
    ref, state, parameter = change.ref, change.state, change.ref.parameter
    for group in [replica_group] if replica_group else shard_groups(parameter):
        written = change.values[1][change.values[0]] if change.values else None
        compared = (state.effectively_frozen, state.pruned, written)
        check_same_on_all_ranks(compared, group, parameter.device, ref.name)
    if change.values:
        mask, values = change.values
        if ((values != 0) & mask & state.pruned).any():
            raise MaskError(
                f"{ref.name}: value= is not zero at a pruned element. Call mg.unprune first."
            )
        if parameter.is_meta:
            raise MaskError(f"{ref.name}: is on the meta device, so value= would be lost.")
    turns_on = state.requires_grad and not parameter.requires_grad
    wholly_frozen = not bits.is_empty(state.frozen) and bits.is_empty(~state.frozen)
    is_partial = not (wholly_frozen or bits.is_empty(state.frozen)) or not bits.is_empty(
        state.pruned
    )
    check_has_elements(ref, whole=not is_partial)
    if replica_group and parameter.requires_grad:
        # DDP waits for the gradient of every parameter that required one when it was wrapped.
        return replace(change, state=MaskState(state.effectively_frozen, state.pruned, True))
    if wholly_frozen:
        return replace(change, state=MaskState(~state.frozen, state.pruned, False))
    if replica_group and turns_on:
        raise MaskError(
            f"{ref.name}: did not require grad when DistributedDataParallel wrapped it, so its "
            "gradient would not be averaged. Unfreeze it before wrapping, or wrap again."
        )
    return change


def _write(change: MaskChange) -> None:
    ref, state, parameter = change.ref, change.state, change.ref.parameter
    masks = masks_of(ref) or ParamMasks(ref.name, parameter.shape)
    stepping.accept_masks(parameter)
    for module, name in ref.owners:
        if name in ("weight", "bias") and has_statistics(module):
            # With `statistics=True`, a shift may have been training all along.
            earlier = True if name == "weight" else mask_state(ref).effectively_frozen
            release_statistics(module, ~state.effectively_frozen & earlier)
    if masks.shape == parameter.shape:
        # Released elements restart from zero, whatever has been written to them meanwhile.
        masks.zero_pruned(parameter)
    if change.values:
        _overwrite(parameter, *change.values)
    like = state.pruned if is_sharded(parameter) else parameter.detach()
    kinds = {"frozen": state.frozen, "pruned": state.pruned}
    if masks.shape != parameter.shape:
        masks.shape, masks.clamp = tuple(parameter.shape), None
    masks.set_keep_bits(
        {kind: bits.keep_bits_without(m, like) for kind, m in kinds.items() if not bits.is_empty(m)}
    )
    if "pruned" in masks.keep_bits and _torch.has_values(local(parameter)):
        values = _unmapped_values(parameter)
        if bits.any_dropped(values, masks.keep_bits_for("pruned", parameter)):
            # A backward pass that saved the earlier values has to fail, not use the new ones.
            torch.autograd.graph.increment_version(parameter)
        masks.zero_pruned(parameter)
    if state.requires_grad != parameter.requires_grad:
        masks.turned_off_grad = not state.requires_grad
        parameter.requires_grad_(state.requires_grad)
    if parameter.grad is not None and not state.requires_grad:
        parameter.grad.zero_()
    masks.mask_existing_gradient(parameter)
    masks.clamp_trainable(parameter)
    if masks.is_idle:
        detach_masks(parameter, ref.owners)
    else:
        attach_masks(parameter, masks, ref.owners)


def _overwrite(parameter: Tensor, mask: Tensor, values: Tensor) -> None:
    here, new = local(placed_like(mask, parameter)), local(placed_like(values, parameter))
    local(parameter).copy_(torch.where(here, new, local(parameter)))


def _unmapped_values(parameter: Tensor) -> Tensor:
    """Copy a weight out of the file that transformers maps, where writes cannot be watched."""
    if type(parameter) is nn.Parameter and getattr(parameter, "_is_hf_initialized", False):
        storage = parameter.untyped_storage()
        is_mapped = parameter.is_cpu and not (storage.resizable() or storage.is_shared())
        if is_mapped and storage.nbytes() == parameter.nbytes and masks_on(parameter) is None:
            parameter.data = parameter.data.clone()
    return local(parameter)
