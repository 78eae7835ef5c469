"""A list of writes to a model, and the list that takes them back."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskgrad.core.anchor import hold_of
from maskgrad.core.attach import detach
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
    # This is all or nothing by itself.
    _set_masks(writes, inventory)
    try:
        _set_values(writes, plan.others, inventory)
    except BaseException:
        restoring = _by_slot(inverse, inventory)
        _set_masks(restoring, inventory)
        _set_values(restoring, inverse.others, inventory)
        raise
    return inverse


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
    current = local(parameter)
    places = [patch.where for patch in write.patches]
    if not slot.is_packed and write.state.pruned.any():
        places.append(local(placed_like(write.state.pruned, parameter)).cpu())
    patches = []
    # A sparse layer may be rewired before the undo, which moves all its values.
    if current.is_meta or not (places or layer):
        pass
    elif layer is not None or any(where is None for where in places):
        patches = [Patch(None, current.to("cpu", copy=True))]
    else:
        where = torch.stack([where for where in places if where is not None]).any(0)
        is_all = bool(where.all())
        patches = [Patch(None, current.to("cpu", copy=True)) if is_all else _part(current, where)]
    wiring = None if layer is None else Wiring(layer.pattern, layer.axis_names())
    return Write(write.form, state_of(slot), has_cleared_flag(parameter), patches, wiring)


def _part(tensor: Tensor, where: Tensor) -> Patch:
    return Patch(where, tensor[where.to(tensor.device)].cpu())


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
        and not (state.frozen.any() or state.pruned.any())
    )


def _set_values(writes: dict[Slot, Write], others: dict[str, Any], inventory: Inventory) -> None:
    for slot, write in writes.items():
        if write.wiring is not None:
            layer = sparse_layer(slot)
            layer.pattern = write.wiring.pattern
            if write.wiring.names is not None:
                layer._names = write.wiring.names
    if others:
        # Through the modules' own code, which may count on getting their whole state.
        state = inventory.model.state_dict()
        state.update({inventory.keys[name]: value for name, value in others.items()})
        try:
            inventory.model.load_state_dict(state)
        except RuntimeError as error:
            raise MaskError(f"does not fit the model. {error}") from error
    with torch.no_grad():
        for slot, write in writes.items():
            current = local(slot.parameter)
            for where, values in write.patches:
                if where is None:
                    current.copy_(values)
                else:
                    current[where.to(current.device)] = values.to(current.device, current.dtype)
            if write.patches and (hold := hold_of(slot.parameter)):
                hold.zero_pruned(slot.parameter)
