"""What all schedules share: counting steps, and saving and loading where they are."""

import reprlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.changes import Change, apply_changes, state_of
from maskgrad.core.distributed import check_same_on_all_ranks, whole
from maskgrad.core.names import choose, unwrapped
from maskgrad.core.optimizer_state import check_optimizer
from maskgrad.core.slots import Slot
from maskgrad.core.verbs import prune
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers.sparse_layer import SparseLayer
from maskgrad.pruning.arguments import checked_int, density_of
from maskgrad.pruning.schedules.resuming import Spare
from maskgrad.pruning.scores.scoring import Params, Scoring
from maskgrad.pruning.selecting import select


class Schedule(ABC):
    """The base class of `Gradual`, `SET` and `RigL`.

    Attributes:
        steps: How often `step()` has been called.
    """

    _SAVED: tuple[str, ...] = ("steps",)
    """The attributes, all ints, that go into `state_dict()`."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, params: Params, process_group: Any
    ) -> None:
        scoring = Scoring(model, params, process_group)
        check_optimizer(optimizer)
        self.model, self.optimizer = model, optimizer
        self.steps = 0
        self._group, self._device = scoring.group, scoring.device
        self._names = [slot.name for slot in scoring.slots]
        self._spares: dict[str, list[Spare]] = {}
        slots = self._slots()
        if not any(slot.parameter.requires_grad for slot in slots):
            raise MaskError(
                f"{reprlib.repr(self._names)}: all are frozen, and a schedule leaves frozen "
                "elements alone. Call mg.unfreeze first, or prune them with mg.prune."
            )
        if self._group is not None:
            for slot in slots:
                layer = sparse_layer(slot)
                wiring = (state_of(slot).pruned, layer.pattern.positions if layer else None)
                check_same_on_all_ranks(wiring, self._group, self._device, slot.name)

    @property
    def density(self) -> float:
        """The fraction of the scheduled weights that is neither pruned nor absent, now."""
        slots = self._slots()
        kept = sum(int((~state_of(slot).pruned).count_nonzero()) for slot in slots)
        return kept / max(sum(torch.Size(slot.shape).numel() for slot in slots), 1)

    def step(self) -> None:
        """Count one optimizer step, and change the masks if it is time."""
        for spare in self._all_spares():
            spare.drop()
        self._advance(self.steps + 1)
        self.steps += 1
        self._prepare()

    def state_dict(self) -> dict[str, Any]:
        """The step count, the masks and the sparse layers' patterns, as plain tensors and ints."""
        slots = self._slots_by_key()
        layers = {key: layer for key, slot in slots.items() if (layer := sparse_layer(slot))}
        return {
            "schedule": type(self).__name__,
            **{name: getattr(self, name) for name in self._SAVED},
            "pruned": {
                key: state_of(slot).pruned.cpu().contiguous() for key, slot in slots.items()
            },
            "positions": {key: layer.pattern.positions.clone() for key, layer in layers.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. The model and the optimizer may be loaded before or after."""
        slots = self._slots_by_key()
        numbers, patterns = self._checked_state(state_dict, slots)
        for layer, pattern in patterns.items():
            if not pattern.positions.equal(layer.pattern.positions):
                # Without the optimizer, whose saved state is in the order of the saved pattern.
                layer.rewire(pattern)
        changes = []
        for key, slot in slots.items():
            state = state_of(slot)
            pruned = state_dict["pruned"][key].to(state.pruned.device)
            waiting = [s.values for s in self._spares[slot.name] if s.values is not None]
            released, like = state.pruned & ~pruned, slot.parameter
            values = (released, waiting[0].to(like.device, like.dtype)) if waiting else None
            changes.append(Change(slot, replace(state, pruned=pruned), values))
        apply_changes(self.model, changes)
        for spare in self._all_spares():
            spare.take()
        self.__dict__.update(numbers)
        self._prepare()

    @abstractmethod
    def _advance(self, step: int) -> None:
        """Do what is due after optimizer step number `step`, counted from 1."""

    def _prepare(self) -> None:  # noqa: B027
        """Get ready for the next optimizer step."""

    def _check(self, slot: Slot) -> None:
        if slot.is_packed:
            raise MaskError(
                f"{slot.name}: is packed, so its masks cannot change. Call mg.unpack(model) and "
                "make a new optimizer, or leave it out with params=."
            )

    def _slots(self) -> list[Slot]:
        """Looked up each time, since parameters may be replaced, packed or sharded meanwhile."""
        slots = choose(self.model, self._names)
        for slot in slots:
            self._check(slot)
        return slots

    def _begin(self, masks: dict[str, Tensor]) -> None:
        """Finish construction by applying the first masks. Nothing has changed before this."""
        slots = self._slots()
        before = {s.name: whole(s.parameter.detach()).clone() for s in slots if s.name in masks}
        prune(self.model, keep=masks)
        for slot in slots:
            self._spares[slot.name] = [Spare(owner, slot.name) for owner in slot.owners]
            for spare in self._spares[slot.name]:
                spare.values = before.get(slot.name)
                weakref.finalize(self, spare.detach)
        self._prepare()

    def _all_spares(self) -> Iterator[Spare]:
        return (spare for spares in self._spares.values() for spare in spares)

    def _slots_by_key(self) -> dict[str, Slot]:
        """By names that are the same with and without DDP or `torch.compile`."""
        slots = self._slots()
        by_key = {unwrapped(slot.name): slot for slot in slots}
        return by_key if len(by_key) == len(slots) else {slot.name: slot for slot in slots}

    def _checked_state(
        self, saved: Any, slots: dict[str, Slot]
    ) -> tuple[dict[str, int], dict[SparseLayer, Pattern]]:
        kind = type(self).__name__
        tables = ("pruned", "positions")
        if not (
            isinstance(saved, Mapping)
            and saved.get("schedule") == kind
            and all(isinstance(saved.get(table), Mapping) for table in tables)
        ):
            got = saved.get("schedule", saved) if isinstance(saved, Mapping) else saved
            raise MaskError(
                f"state_dict: got {reprlib.repr(got)}, expected what {kind}.state_dict() returns."
            )
        if odd := sorted(map(str, saved["pruned"].keys() ^ slots.keys())):
            raise MaskError(
                f"state_dict: only one of it and this schedule covers {reprlib.repr(odd)}. Make "
                "the schedule with the same model and params= as the saved one."
            )
        patterns = {}
        for key, slot in slots.items():
            mask, shape = saved["pruned"][key], slot.parameter.shape
            if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == shape):
                got = f"{mask.dtype} {tuple(mask.shape)}" if isinstance(mask, Tensor) else "no mask"
                raise MaskError(
                    f"{slot.name}: the state_dict has {got}, expected a bool mask of shape "
                    f"{tuple(shape)}. Load it into the model that it was saved from."
                )
            if layer := sparse_layer(slot):
                patterns[layer] = Pattern(
                    saved["positions"].get(key), layer.pattern.shape, slot.name
                )
                if len(patterns[layer]) != len(layer.pattern):
                    raise MaskError(
                        f"{slot.name}: the state_dict has {len(patterns[layer])} connections, "
                        f"expected {len(layer.pattern)}. Load an undamaged checkpoint."
                    )
        return {name: checked_int(saved.get(name), name, 0) for name in self._SAVED}, patterns


def sparse_layer(slot: Slot) -> SparseLayer | None:
    """The sparse layer whose `values` this is, if any."""
    module, name = slot.owners[0]
    return module if isinstance(module, SparseLayer) and name == "values" else None


def budget(slots: list[Slot], sparsity: float) -> int:
    """How many elements that are not frozen stay. A sparse layer's absent ones count as removed."""
    absent = sum(torch.Size(slot.shape).numel() - slot.parameter.numel() for slot in slots)
    return round(density_of(sparsity) * (not_frozen(slots) + absent))


def not_frozen(slots: list[Slot]) -> int:
    return sum(int((~state_of(slot).effectively_frozen).count_nonzero()) for slot in slots)


def keep_best(
    slots: list[Slot], scores: dict[str, Tensor], density: float, **options: Any
) -> dict[str, Tensor]:
    """Masks that keep the frozen elements, and the fraction `density` of the others."""
    frozen = {slot.name: state_of(slot).effectively_frozen for slot in slots}
    among = {name: ~mask for name, mask in frozen.items() if mask.any()}
    masks = select({name: scores[name] for name in frozen}, density=density, among=among, **options)
    return {name: mask | frozen[name] if name in among else mask for name, mask in masks.items()}
