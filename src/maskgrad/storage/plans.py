"""A list of writes to a model, and the list that takes them back."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskgrad.core.anchor import hold_of
from maskgrad.core.attach import detach
from maskgrad.core.bits import is_empty
from maskgrad.core.changes import Change, State, apply_changes, state_of
from maskgrad.core.distributed import local, placed_like
from maskgrad.core.selection import AxisNames
from maskgrad.core.slots import Slot
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.storage.inventory import Inventory, has_cleared_flag, sparse_layer


class Patch(NamedTuple):
    """Values for this rank's part of a parameter: for all of it, or where a mask is True."""

    where: Tensor | None
    values: Tensor


class Wiring(NamedTuple):
    """What a sparse layer has beside its parameters."""

    pattern: Pattern
    names: AxisNames | None


@dataclass(frozen=True)
class Write:
    form: tuple[Any, ...]
    state: State
    cleared_flag: bool
    patches: list[Patch]
    wiring: Wiring | None


@dataclass(frozen=True)
class Plan:
    """By name and not by parameter, since a cast or a move may replace those before an undo."""

    writes: dict[str, Write]
    others: dict[str, Any]


def form_of(slot: Slot) -> tuple[Any, ...]:
    """What must not change between making a `Write` and carrying it out."""
    return slot.is_packed, slot.shape, local(slot.parameter).shape


def carry_out(plan: Plan, inventory: Inventory) -> Plan:
    """Make all of the writes or none. Returns the plan that takes them back."""
    writes = _by_slot(plan, inventory)
    inverse = Plan(
        {inventory.names[slot][0]: _inverse(slot, write) for slot, write in writes.items()},
        {name: _copied(inventory.state[inventory.keys[name]]) for name in plan.others},
    )
    try:
        _write_all(writes, plan.others, inventory)
    except BaseException:
        _write_all(_by_slot(inverse, inventory), inverse.others, inventory)
        raise
    return inverse


def _write_all(writes: dict[Slot, Write], others: dict[str, Any], inventory: Inventory) -> None:
    # The steps that can refuse come first.
    if others:
        _load_others(others, inventory)
    _set_masks(writes, inventory)
    for slot, write in writes.items():
        _set_values(slot, write)


def _by_slot(plan: Plan, inventory: Inventory) -> dict[Slot, Write]:
    slots = {names[0]: slot for slot, names in inventory.names.items()}
    changed = [name for name in plan.others if name not in inventory.keys] + [
        name
        for name, write in plan.writes.items()
        if name not in slots or form_of(slots[name]) != write.form
    ]
    if changed:
        raise MaskError(
            f"{changed[0]}: has been removed, resized, packed, unpacked or sharded since the file "
            "was loaded. Reverse that first."
        )
    return {slots[name]: write for name, write in plan.writes.items()}


def _inverse(slot: Slot, write: Write) -> Write:
    parameter, layer = slot.parameter, sparse_layer(slot)
    places = [patch.where for patch in write.patches]
    if not (slot.is_packed or is_empty(write.state.pruned)):
        places.append(local(placed_like(write.state.pruned, parameter)).cpu())
    if layer is not None:
        # It may be rewired before the undo, which moves all its values.
        places.append(None)
    patches = [_current(local(parameter), places)] if places and not parameter.is_meta else []
    wiring = None if layer is None else Wiring(layer.pattern, layer.axis_names())
    return Write(write.form, state_of(slot), has_cleared_flag(parameter), patches, wiring)


def _current(tensor: Tensor, places: list[Any]) -> Patch:
    """The values at all of `places`, among which None stands for everywhere."""
    if all(where is not None for where in places):
        where = functools.reduce(torch.logical_or, places)
        if where.count_nonzero() < where.numel():
            return Patch(where, tensor[where.to(tensor.device)].cpu())
    return Patch(None, tensor.to("cpu", copy=True))


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _set_masks(writes: dict[Slot, Write], inventory: Inventory) -> None:
    changes = [
        Change(slot, write.state)
        for slot, write in writes.items()
        if slot.is_maskable and not slot.is_packed and not _stays_unmasked(slot, write.state)
    ]
    apply_changes(inventory.model, changes)
    for slot, write in writes.items():
        parameter, hold = slot.parameter, hold_of(slot.parameter)
        if slot.is_packed:
            parameter.requires_grad_(write.state.requires_grad)
        elif hold is not None and not write.state.requires_grad:
            # `bake` turns on only the flags that the library turned off.
            hold.cleared_flag = write.cleared_flag
            if not (hold.sieves or hold.cleared_flag):
                detach(parameter, slot.owners)


def _stays_unmasked(slot: Slot, state: State) -> bool:
    return (
        hold_of(slot.parameter) is None
        and state.requires_grad == slot.parameter.requires_grad
        and is_empty(state.frozen)
        and is_empty(state.pruned)
    )


def _load_others(others: dict[str, Any], inventory: Inventory) -> None:
    """Through the modules' own code, which may count on getting their whole state."""
    state = inventory.model.state_dict()
    state.update({inventory.keys[name]: value for name, value in others.items()})
    try:
        inventory.model.load_state_dict(state)
    except RuntimeError as error:
        raise MaskError(f"does not fit the model. {error}") from error


def _set_values(slot: Slot, write: Write) -> None:
    if write.wiring is not None:
        layer = sparse_layer(slot)
        layer.pattern = write.wiring.pattern
        if write.wiring.names is not None:
            layer._names = write.wiring.names
    current = local(slot.parameter)
    for where, values in write.patches:
        if where is None:
            current.copy_(values)
        else:
            current[where.to(current.device)] = values.to(current.device, current.dtype)
    if write.patches and (hold := hold_of(slot.parameter)):
        hold.zero_pruned(slot.parameter)
