"""Taking a task out and in without walking the model, as long as nothing else has changed it."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.masks import (
    MaskSnapshot,
    frozen_statistics,
    has_statistics,
    masks_of,
    masks_on,
    restore_snapshots,
    watch_children,
)
from maskgrad.core.selection import ParamRef
from maskgrad.storage.inventory import Inventory
from maskgrad.storage.pieces import Patch
from maskgrad.storage.writes import LoadPlan, Write


class Switch:
    """A shortcut for `carry_out` on the CPU, for the plans of one task's `undo` and `redo`.

    Masks that fall idle stay attached, since making their hooks again would take most of the time.
    """

    def __init__(self, inventory: Inventory) -> None:
        model = self._model = inventory.model
        self._refs = {names[0]: ref for ref, names in inventory.names.items()}
        self._shapes = {name: ref.parameter.shape for name, ref in self._refs.items()}
        self._norms = list(filter(has_statistics, model.modules()))
        self._buffers = inventory.buffers()
        self._is_alone = not inventory.groups(replicas=True)
        self._members = {module: _member_ids(module) for module in model.modules()}

    def carry_out(self, plan: LoadPlan) -> LoadPlan | None:
        """The plan that takes this one back. None, with nothing done, if the shortcut fails."""
        if not self._applies(plan):
            return None
        earlier, snapshots = {}, {}
        for name, write in plan.writes.items():
            ref = self._refs[name]
            parameter, masks = ref.parameter, masks_on(ref.parameter) or masks_of(ref)
            now = MaskSnapshot(masks.keep_bits if masks else {}, parameter.requires_grad)
            if not (isinstance(write.state, MaskSnapshot) and _can_exchange(write, ref, now)):
                return None
            if parameter.shape != self._shapes[name] or (
                masks and (masks.clamp or masks.is_in_step)
            ):
                return None
            earlier[name] = now, bool(masks and masks.turned_off_grad and not now.requires_grad)
            snapshots[name] = write.state
        return self._exchange(plan, snapshots, earlier)

    def _applies(self, plan: LoadPlan) -> bool:
        return (
            self._is_alone
            and not plan.frozen_norms
            and all(_member_ids(module) == ids for module, ids in self._members.items())
            and not any(frozen_statistics(norm) is not None for norm in self._norms)
            and (plan.are_buffers or not plan.others)
            and all(
                isinstance(value, Tensor)
                and getattr(self._buffers.get(name), "shape", None) == value.shape
                for name, value in plan.others.items()
            )
        )

    def _exchange(
        self,
        plan: LoadPlan,
        snapshots: Mapping[str, MaskSnapshot],
        earlier: Mapping[str, tuple[MaskSnapshot, bool]],
    ) -> LoadPlan:
        refs, writes = self._refs, {}
        if restore_snapshots({refs[name]: new for name, new in snapshots.items()}, keep_idle=True):
            watch_children(self._model)
        for name, write in plan.writes.items():
            parameter = refs[name].parameter
            if not write.state.requires_grad and (masks := masks_on(parameter)):
                masks.turned_off_grad = write.cleared_flag
            patches = [patch.exchange(parameter.detach()) for patch in write.patches]
            writes[name] = Write(
                write.form, *earlier[name], patches, write.sparse, expected=snapshots[name]
            )
        others: dict[str, object] = {}
        for name, value in plan.others.items():
            assert isinstance(value, Tensor)
            others[name] = Patch(None, value).exchange(self._buffers[name].detach()).values
        return replace(plan, writes=writes, others=others)


def _member_ids(module: nn.Module) -> tuple[int, ...]:
    """The ids of its children and tensors. The switch keeps them alive, so no id is reused."""
    tables = _torch.own_children(module), _torch.own_parameters(module), _torch.own_buffers(module)
    return (
        *map(id, tables[0].values()),
        *map(id, tables[1].values()),
        *map(id, tables[2].values()),
    )


def _can_exchange(write: Write, ref: ParamRef, now: MaskSnapshot) -> bool:
    """Whether the parameter is as the last write left it, and gets only values and masks."""
    if write.expected is None or write.bounds or write.statistics is not None:
        return False
    if write.sparse and (
        ref.sparse or not ref.storage or write.sparse[0] is not ref.storage.pattern
    ):
        return False
    expected, found = write.expected.keep_bits, now.keep_bits
    return (
        ref.parameter.is_cpu
        and expected.get("frozen") is found.get("frozen")
        and expected.get("pruned") is found.get("pruned")
    )
