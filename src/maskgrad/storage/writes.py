"""A list of writes to a model, and the list that takes them back."""

import copy
import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.core.distributed import local, placed_like
from maskgrad.core.masks import (
    Bounds,
    MaskChange,
    MaskState,
    apply_changes,
    bounds_of,
    detach_masks,
    is_empty,
    mask_state,
    masks_of,
    set_bounds,
    set_frozen_statistics,
    uninterrupted,
    watch_children,
)
from maskgrad.core.selection import AxisNames, ParamRef
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.storage.inventory import Inventory, has_cleared_flag, norms_of, statistics_of


class Patch(NamedTuple):
    """Values for this rank's part of a parameter: for all of it, or where a mask is True."""

    where: Tensor | None
    values: Tensor


class SparsePart(NamedTuple):
    """What a sparse layer has beside its parameters."""

    pattern: Pattern
    names: AxisNames | None


@dataclass(frozen=True)
class Write:
    """All that a load does to one parameter."""

    form: tuple[object, ...]
    state: MaskState
    cleared_flag: bool
    patches: list[Patch]
    sparse: SparsePart | None
    bounds: Bounds | None = None
    statistics: Tensor | None = None


@dataclass(frozen=True)
class LoadPlan:
    """By name and not by parameter, since a cast or a move may replace those before an undo."""

    writes: dict[str, Write]
    others: dict[str, object]


def form_of(ref: ParamRef) -> tuple[object, ...]:
    """What must not change between making a `Write` and carrying it out."""
    return ref.storage and ref.storage.kind, ref.shape, local(ref.parameter).shape


@uninterrupted()
def carry_out(plan: LoadPlan, inventory: Inventory) -> LoadPlan:
    """Make all of the writes or none. Returns the plan that takes them back."""
    writes = _by_ref(plan, inventory)
    inverse = LoadPlan(
        {inventory.names[ref][0]: _inverse(ref, write) for ref, write in writes.items()},
        {name: _copied(inventory.state[inventory.keys[name]]) for name in plan.others},
    )
    try:
        _write_all(writes, plan.others, inventory)
    except BaseException:
        _write_all(_by_ref(inverse, inventory), inverse.others, inventory)
        raise
    return inverse


def _write_all(
    writes: dict[ParamRef, Write], others: dict[str, object], inventory: Inventory
) -> None:
    # A packed weight's masks are its pattern, and its frozen elements are loaded under them.
    for ref, write in writes.items():
        # Or they would clamp what the masks release, until the values are written.
        set_bounds(ref, None)
        if write.sparse and ref.storage and not ref.sparse:
            ref.storage.set_pattern(write.sparse.pattern)
    # Of the rest, the steps that can refuse come first.
    if others:
        _load_others(others, inventory)
    _set_masks(writes, inventory)
    for ref, write in writes.items():
        _set_values(ref, write)
        set_bounds(ref, write.bounds)
        for norm in norms_of(ref):
            set_frozen_statistics(norm, write.statistics)
    watch_children(inventory.model)


def _by_ref(plan: LoadPlan, inventory: Inventory) -> dict[ParamRef, Write]:
    refs = {names[0]: ref for ref, names in inventory.names.items()}
    changed = [name for name in plan.others if name not in inventory.keys] + [
        name
        for name, write in plan.writes.items()
        if name not in refs or form_of(refs[name]) != write.form
    ]
    if changed:
        raise MaskError(
            f"{changed[0]}: has been removed, resized, packed, unpacked or sharded since the file "
            "was loaded. Reverse that first."
        )
    return {refs[name]: write for name, write in plan.writes.items()}


def _inverse(ref: ParamRef, write: Write) -> Write:
    parameter = ref.parameter
    places = [patch.where for patch in write.patches]
    if not (ref.has_fixed_masks or is_empty(write.state.pruned)):
        places.append(local(placed_like(write.state.pruned, parameter)).cpu())
    storage = (ref.sparse or ref.storage) if write.sparse else None
    if storage or write.bounds:
        # A rewiring before the undo moves all its values, and a bound may clamp any.
        places.append(None)
    patches = [_current(local(parameter), places)] if places and not parameter.is_meta else []
    sparse = SparsePart(storage.pattern, storage.axis_names) if storage else None
    return Write(
        write.form,
        mask_state(ref),
        has_cleared_flag(ref),
        patches,
        sparse,
        bounds_of(ref),
        statistics_of(ref),
    )


def _current(tensor: Tensor, places: list[Tensor | None]) -> Patch:
    """The values at all of `places`, among which None stands for everywhere."""
    masks = [where for where in places if where is not None]
    if len(masks) == len(places):
        where = functools.reduce(torch.logical_or, masks)
        if where.count_nonzero() < where.numel():
            return Patch(where, tensor[where.to(tensor.device)].cpu())
    return Patch(None, tensor.to("cpu", copy=True))


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _set_masks(writes: dict[ParamRef, Write], inventory: Inventory) -> None:
    changes = [
        MaskChange(ref, write.state)
        for ref, write in writes.items()
        if ref.is_maskable and not ref.has_fixed_masks and not _stays_unmasked(ref, write.state)
    ]
    apply_changes(inventory.model, changes)
    for ref, write in writes.items():
        parameter, masks = ref.parameter, masks_of(ref)
        if ref.has_fixed_masks:
            parameter.requires_grad_(write.state.requires_grad)
        elif masks is not None and not write.state.requires_grad:
            # `bake` turns on only the flags that the library turned off.
            masks.turned_off_grad = write.cleared_flag
            if masks.is_idle:
                detach_masks(parameter, ref.owners)


def _stays_unmasked(ref: ParamRef, state: MaskState) -> bool:
    return (
        masks_of(ref) is None
        and state.requires_grad == ref.parameter.requires_grad
        and is_empty(state.frozen)
        and is_empty(state.pruned)
    )


def _load_others(others: dict[str, object], inventory: Inventory) -> None:
    """Through the modules' own code, which may count on getting their whole state."""
    state = inventory.model.state_dict()
    state.update({inventory.keys[name]: value for name, value in others.items()})
    try:
        inventory.model.load_state_dict(state)
    except RuntimeError as error:
        raise MaskError(f"does not fit the model. {error}") from error


def _set_values(ref: ParamRef, write: Write) -> None:
    if write.sparse and ref.sparse:
        ref.sparse.set_pattern(write.sparse.pattern)
        ref.sparse.axis_names = write.sparse.names
    current = local(ref.parameter)
    for where, values in write.patches:
        if where is None:
            current.copy_(values)
        else:
            current[where.to(current.device)] = values.to(current.device, current.dtype)
    if write.patches and (masks := masks_of(ref)):
        masks.zero_pruned(ref.parameter)
