"""A list of writes to a model, and the list that takes them back."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from maskgrad.core.distributed import local, placed_like
from maskgrad.core.masks import (
    Bounds,
    MaskChange,
    MaskSnapshot,
    MaskState,
    apply_changes,
    bounds_of,
    detach_masks,
    is_empty,
    mask_state,
    masks_of,
    restore_snapshots,
    set_bounds,
    set_frozen_statistics,
    uninterrupted,
    watch_children,
)
from maskgrad.core.selection import AxisNames, ParamRef, SparseStorage
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.storage.inventory import Inventory, has_cleared_flag, norms_of, statistics_of
from maskgrad.storage.pieces import Patch, compacted


class SparsePart(NamedTuple):
    """The pattern and the edge names of a sparse layer."""

    pattern: Pattern
    names: AxisNames | None


@dataclass(frozen=True)
class Write:
    """All that a load does to one parameter.

    Attributes:
        expected: In a write that takes another back, the masks which that one left. While the
            parameter has them, the patches cover all that changes, and no other element is read.
    """

    form: tuple[object, ...]
    state: MaskState | MaskSnapshot
    cleared_flag: bool
    patches: list[Patch]
    sparse: SparsePart | None
    bounds: Bounds | None = None
    statistics: Tensor | None = None
    expected: MaskSnapshot | None = None

    def masks(self, ref: ParamRef) -> MaskState:
        """`state`, as bool tensors."""
        return self.state.state(ref) if isinstance(self.state, MaskSnapshot) else self.state

    def has_expected_masks(self, ref: ParamRef, *kinds: str) -> bool:
        """Whether the parameter's masks of these kinds are the expected ones."""
        return self.expected is not None and all(self.expected.agrees_with(ref, k) for k in kinds)


@dataclass(frozen=True)
class LoadPlan:
    """By name and not by parameter, since a cast or a move may replace those before an undo."""

    writes: dict[str, Write]
    others: dict[str, object]
    release: Callable[[], None] | None = None
    """Frees the pages of the file that the patches have read."""
    is_task: bool = False
    are_buffers: bool = False
    """Whether a task's `others` are copies of buffers, which spares a `load_state_dict`."""
    frozen_norms: Sequence[str] = ()
    """As in `Manifest`."""


def form_of(ref: ParamRef) -> tuple[object, ...]:
    """What must not change between making a `Write` and carrying it out."""
    return ref.storage and ref.storage.kind, ref.shape, local(ref.parameter).shape


@uninterrupted()
def carry_out(plan: LoadPlan, inventory: Inventory) -> LoadPlan:
    """Make all of the writes or none. Returns the plan that takes them back."""
    writes, others = by_ref(plan, inventory), _current_others(plan, inventory)
    # Ranks have to check their masks together, so none may decide on a shortcut by itself.
    is_alone = not inventory.groups(replicas=True)
    swaps = {
        ref
        for ref, write in writes.items()
        if is_alone and write.has_expected_masks(ref, "frozen", "pruned")
    }
    buffers = inventory.buffers() if others and plan.is_task else {}
    undone = {ref: _inverse(ref, write, ref in swaps) for ref, write in writes.items()}
    inverse = LoadPlan(
        {},
        {name: _copied(value) for name, value in others.items()},
        is_task=plan.is_task,
        are_buffers=all(value is buffers.get(name) for name, value in others.items()),
        frozen_norms=inventory.frozen_norms(),
    )
    try:
        _write_all(writes, plan, inventory, swaps)
    except BaseException:
        _write_all(undone, inverse, inventory, set())
        raise
    for ref, write in undone.items():
        inverse.writes[inventory.names[ref][0]] = replace(write, expected=MaskSnapshot.of(ref))
    return inverse


def back_up(inventory: Inventory) -> LoadPlan:
    """The plan that gives the model all of its present values, masks and extra state again."""
    writes, others = {}, dict(inventory.others)
    for ref, names in inventory.names.items():
        patches = [Patch.read(local(ref.parameter), None)]
        writes[names[0]] = _present(ref, patches, ref.sparse or ref.storage)
        if ref.has_fixed_masks:
            # A packed weight's frozen elements are no parameter, and have this key if it has any.
            others |= {name: inventory.keys[name] for name in names if name in inventory.keys}
    copies = {name: _copied(inventory.state[key]) for name, key in others.items()}
    return LoadPlan(writes, copies, frozen_norms=inventory.frozen_norms())


def roll_back(backup: LoadPlan, model: nn.Module) -> None:
    """Carry out a plan of `back_up` after a load that raised, perhaps on this rank alone."""
    inventory = Inventory(model, with_state=False)
    writes = by_ref(backup, inventory)
    for ref in writes:
        if masks := masks_of(ref):
            masks.cancel_load(ref.parameter)
    _write_all(writes, backup, inventory, swaps=set(writes))


def by_ref(plan: LoadPlan, inventory: Inventory) -> dict[ParamRef, Write]:
    """The writes of `plan` by their parameters, or an error if one no longer fits."""
    refs = {names[0]: ref for ref, names in inventory.names.items()}
    for name, write in plan.writes.items():
        if name not in refs or form_of(refs[name]) != write.form:
            raise _changed_error(name)
    return {refs[name]: write for name, write in plan.writes.items()}


def _current_others(plan: LoadPlan, inventory: Inventory) -> dict[str, object]:
    if not plan.others:
        return {}
    if plan.are_buffers:
        current: dict[str, object] = dict(inventory.buffers())
    else:
        inventory.read_state()
        current = {name: inventory.state[key] for name, key in inventory.keys.items()}
    for name in plan.others:
        if name not in current:
            raise _changed_error(name)
    return {name: current[name] for name in plan.others}


def _changed_error(name: str) -> MaskError:
    return MaskError(
        f"{name}: has been removed, resized, packed, unpacked or sharded since the file was "
        "loaded. Reverse that first."
    )


def _write_all(
    writes: dict[ParamRef, Write], plan: LoadPlan, inventory: Inventory, swaps: set[ParamRef]
) -> None:
    """Make the writes. Those in `swaps` get their earlier masks back without any check."""
    # A packed weight's masks are its pattern, and its frozen elements are loaded under them.
    for ref, write in writes.items():
        # Old bounds would clamp released elements before their new values are written.
        set_bounds(ref, None)
        if write.sparse and ref.storage and not ref.sparse:
            ref.storage.set_pattern(write.sparse.pattern)
    # Of the rest, the steps that can refuse come first.
    if plan.others:
        _load_others(plan, inventory)
    _set_masks(writes, inventory, swaps)
    for ref, write in writes.items():
        _set_values(ref, write, plan.release)
        if write.patches and ref not in swaps and (masks := masks_of(ref)):
            masks.zero_pruned(ref.parameter)
        if write.bounds:
            set_bounds(ref, write.bounds)
        for norm in norms_of(ref):
            set_frozen_statistics(norm, write.statistics)
    for name, norm in inventory.unscaled_norms().items():
        channels = torch.ones_like(norm.get_buffer("running_mean"), dtype=torch.bool, device="cpu")
        set_frozen_statistics(norm, channels if name in plan.frozen_norms else None)
    watch_children(inventory.model)


def _inverse(ref: ParamRef, write: Write, is_swap: bool) -> Write:
    parameter, patches = ref.parameter, []
    storage = (ref.sparse or ref.storage) if write.sparse else None
    if not parameter.is_meta:
        if storage or write.bounds:
            # A rewiring before the undo moves all its values, and a bound may clamp any.
            places: list[Tensor | None] = [None]
        else:
            places = (
                [patch.where for patch in write.patches]
                if is_swap
                else _changed_elements(ref, write)
            )
        patches = [Patch.read(local(parameter), where) for where in places]
    return _present(ref, patches, storage)


def _present(ref: ParamRef, patches: list[Patch], storage: SparseStorage | None) -> Write:
    """A write of these patches, and of the masks, bounds and pattern as they are now."""
    return Write(
        form_of(ref),
        MaskSnapshot.of(ref),
        has_cleared_flag(ref),
        patches,
        SparsePart(storage.pattern, storage.axis_names) if storage else None,
        bounds_of(ref),
        statistics_of(ref),
    )


def _changed_elements(ref: ParamRef, write: Write) -> list[Tensor | None]:
    """The `where` of all elements that `write` patches, prunes or unprunes, if there are any."""
    if any(patch.where is None or patch.is_inverted for patch in write.patches):
        return [None]
    shape = local(ref.parameter).shape
    masks = [mask for patch in write.patches if (mask := patch.mask(shape)) is not None]
    if not ref.has_fixed_masks:
        old, new = mask_state(ref).pruned, write.masks(ref).pruned
        if not (is_empty(old) and is_empty(new)) and not is_empty(changed := old ^ new):
            masks.append(local(placed_like(changed, ref.parameter)).cpu())
    return [compacted(functools.reduce(torch.logical_or, masks))] if masks else []


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _set_masks(writes: dict[ParamRef, Write], inventory: Inventory, swaps: set[ParamRef]) -> None:
    changes, snapshots, is_alone = [], {}, not inventory.groups(replicas=True)
    for ref, write in writes.items():
        if not ref.is_maskable or ref.has_fixed_masks:
            continue
        if ref in swaps and isinstance(write.state, MaskSnapshot):
            snapshots[ref] = write.state
        elif not _has_masks_already(ref, state := write.masks(ref), is_alone):
            changes.append(MaskChange(ref, state))
    if changes:
        apply_changes(inventory.model, changes)
    restore_snapshots(snapshots)
    for ref, write in writes.items():
        parameter, masks = ref.parameter, masks_of(ref)
        if ref.has_fixed_masks:
            parameter.requires_grad_(write.state.requires_grad)
        elif masks is not None and not write.state.requires_grad:
            # `bake` turns on only the flags that the library turned off.
            masks.turned_off_grad = write.cleared_flag
            if masks.is_idle:
                detach_masks(parameter, ref.owners)


def _has_masks_already(ref: ParamRef, state: MaskState, is_alone: bool) -> bool:
    """Whether it has these masks already. Ranks compare theirs, so none may skip a masked one."""
    now = mask_state(ref)
    pairs = (now.frozen, state.frozen), (now.pruned, state.pruned)
    return (
        (is_alone or masks_of(ref) is None)
        and state.requires_grad == now.requires_grad
        and all(is_empty(new) if is_empty(old) else old.equal(new) for old, new in pairs)
    )


def _load_others(plan: LoadPlan, inventory: Inventory) -> None:
    """Load buffers and extra state within a whole `state_dict`, which a module may insist on."""
    if plan.are_buffers:
        buffers = inventory.buffers()
        pairs = [(buffers[name], cast(Tensor, value)) for name, value in plan.others.items()]
        if all(buffer.shape == value.shape for buffer, value in pairs):
            for buffer, value in pairs:
                buffer.detach().copy_(value)
            return
    state = inventory.model.state_dict()
    keys = {inventory.plain(key): key for key in state}
    state.update({keys[name]: value for name, value in plan.others.items()})
    try:
        inventory.model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise MaskError(f"does not fit the model. {error}") from error


def _set_values(ref: ParamRef, write: Write, release: Callable[[], None] | None) -> None:
    if write.sparse and ref.sparse:
        ref.sparse.set_pattern(write.sparse.pattern)
        ref.sparse.axis_names = write.sparse.names
    for patch in write.patches:
        patch.write(local(ref.parameter), release)
