"""What all schedules share: counting steps, and saving and loading where they are."""

import itertools
import math
import reprlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.distributed import check_same_on_all_ranks, whole
from maskgrad.core.masks import (
    MaskChange,
    apply_changes,
    check_optimizer,
    mask_state,
    prune,
    rewire,
)
from maskgrad.core.selection import ParamRef, Params, choose_params, unwrapped
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layer_types import weight_type
from maskgrad.layers import PackedWeight
from maskgrad.pruning.arguments import checked_int, density_of
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.schedules.resuming import ResumeHook
from maskgrad.pruning.scores import Scoring
from maskgrad.pruning.selecting import select

# As in torch: ints, and tables of tensors by name.
StateDict: TypeAlias = dict[str, Any]


class Schedule(ABC):
    """The base class of `Gradual`, `SET` and `RigL`.

    Attributes:
        steps: How often `step()` has been called.

    >>> import torch, maskgrad as mg
    >>> schedule = mg.schedules.Gradual(torch.nn.Linear(4, 4), None, sparsity=0.75, end=2, every=1)
    >>> for _ in range(2):
    ...     schedule.step()
    >>> isinstance(schedule, mg.schedules.Schedule), schedule.steps, schedule.density
    (True, 2, 0.25)
    """

    _SAVED: tuple[str, ...] = ("steps",)
    """The attributes, all ints, that go into `state_dict()`."""
    _hooks: Mapping[str, list[ResumeHook]] = {}
    """For each weight, a hook on each module that has it."""
    _experts: Mapping[str, Tensor] = {}
    """The fused experts among the default `params=`, with what was pruned before the schedule."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        params: Params,
        process_group: Group,
        exclude: Params = None,
    ) -> None:
        scoring = Scoring(model, params, exclude, process_group)
        check_optimizer(optimizer)
        self.model, self.optimizer = model, optimizer
        self.steps = 0
        self._group, self._device = scoring.group, scoring.device
        self._names = [ref.name for ref in scoring.refs]
        refs = self._refs()
        if params is None:
            self._experts = {
                ref.name: mask_state(ref).pruned for ref in refs if _is_fused_experts(ref)
            }
        if not any(ref.parameter.requires_grad for ref in refs):
            raise MaskError(
                f"{reprlib.repr(self._names)}: all are frozen, and a schedule leaves frozen "
                "elements alone. Call mg.unfreeze first, or prune them with mg.prune."
            )
        if self._group is not None:
            for ref in refs:
                wiring = (mask_state(ref).pruned, ref.sparse.pattern.data if ref.sparse else None)
                check_same_on_all_ranks(wiring, self._group, self._device, ref.name)

    @property
    def density(self) -> float:
        """The fraction of the scheduled weights that is neither pruned nor absent, now."""
        refs = self._refs()
        kept = sum(int((~mask_state(ref).pruned).count_nonzero()) for ref in refs)
        return kept / max(sum(torch.Size(ref.shape).numel() for ref in refs), 1)

    def step(self) -> None:
        """Count one optimizer step, and change the masks if it is time."""
        for name, hooks in self._hooks.items():
            for hook in hooks:
                hook.unpruned = None
                if hook.replaced_masks:
                    raise MaskError(
                        f"{name}: was loaded from a checkpoint without masks, which does not fit "
                        "this schedule's. To resume, load the schedule's state_dict too. To start "
                        "from those weights, make the schedule again now."
                    )
        self._advance(self.steps + 1)
        self.steps += 1
        self._prepare()

    def state_dict(self) -> StateDict:
        """Return the step count, the masks and the sparse layers' patterns, as tensors and ints."""
        refs = self._refs_by_key()
        patterns = {key: ref.sparse.pattern for key, ref in refs.items() if ref.sparse}
        return {
            "schedule": type(self).__name__,
            **{name: getattr(self, name) for name in self._SAVED},
            "pruned": {key: mask_state(ref).pruned.cpu().contiguous() for key, ref in refs.items()},
            "positions": {key: pattern.positions.clone() for key, pattern in patterns.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict()`. The model and the optimizer may be loaded before or after.

        That holds also if the model's checkpoint has no masks, as a safetensors file has none.
        Its zeros then serve as masks, and `step()` raises until this is called.
        """
        refs = self._refs_by_key()
        leaving = self._left_out_of(state_dict, refs)
        staying = {key: ref for key, ref in refs.items() if key not in leaving}
        numbers, patterns = self._checked_state(state_dict, staying)
        masks = {**state_dict["pruned"], **leaving}
        for ref, pattern in patterns.items():
            if ref.storage and not pattern.equals(ref.storage.pattern):
                # Without the optimizer, whose saved state is in the order of the saved pattern.
                rewire(ref, pattern)
        changes = []
        for key, ref in refs.items():
            if ref.has_fixed_masks:
                continue
            state = mask_state(ref)
            pruned = masks[key].to(state.pruned.device)
            kept = [h.unpruned for h in self._hooks.get(ref.name, ()) if h.unpruned is not None]
            released, like = state.pruned & ~pruned, ref.parameter
            values = (released, kept[0].to(like.device, like.dtype)) if kept else None
            changes.append(MaskChange(ref, replace(state, pruned=pruned), values))
        apply_changes(self.model, changes)
        for hook in itertools.chain(*self._hooks.values()):
            hook.unpruned, hook.replaced_masks = None, False
        self._names = [ref.name for ref in staying.values()]
        for key in leaving:
            for hook in self._hooks.get(refs[key].name, ()):
                hook.remove()
        self.__dict__.update(numbers)
        self._prepare()

    @abstractmethod
    def _advance(self, step: int) -> None:
        """Do what is due after optimizer step number `step`, counted from 1."""

    def _prepare(self) -> None:  # noqa: B027
        """Get ready for the next optimizer step."""

    def _check(self, ref: ParamRef) -> None:
        if ref.has_fixed_masks:
            raise MaskError(
                f"{ref.name}: is packed, so its number of weights cannot change. Call "
                "mg.unpack(model) and make a new optimizer, or leave it out with params=."
            )

    def _refs(self) -> list[ParamRef]:
        """Look the weights up anew, since they may have been replaced, packed or sharded."""
        refs = choose_params(self.model, self._names)
        for ref in refs:
            self._check(ref)
        return refs

    def _begin(self, masks: dict[str, Tensor]) -> None:
        """Finish construction by applying the first masks. Nothing has changed before this."""
        refs = self._refs()
        before = {s.name: whole(s.parameter.detach()).clone() for s in refs if s.name in masks}
        prune(self.model, keep=masks)
        for ref in refs:
            if isinstance(ref.storage, PackedWeight):
                ref.storage.is_rewired = True
        self._hooks = {r.name: [ResumeHook(o, before.get(r.name)) for o in r.owners] for r in refs}
        for hook in itertools.chain(*self._hooks.values()):
            weakref.finalize(self, hook.remove)
        self._prepare()

    def _refs_by_key(self) -> dict[str, ParamRef]:
        """Key the weights by names that are the same with and without DDP or `torch.compile`."""
        refs = self._refs()
        by_key = {unwrapped(ref.name): ref for ref in refs}
        return by_key if len(by_key) == len(refs) else {ref.name: ref for ref in refs}

    def _left_out_of(self, saved: object, refs: dict[str, ParamRef]) -> dict[str, Tensor]:
        """Find the experts that a state of 0.1 does not cover, with their unscheduled masks."""
        named = saved.get("pruned") if isinstance(saved, Mapping) else None
        return {
            key: self._experts[ref.name]
            for key, ref in refs.items()
            if isinstance(named, Mapping) and key not in named and ref.name in self._experts
        }

    def _checked_state(
        self, saved: object, refs: dict[str, ParamRef]
    ) -> tuple[dict[str, int], dict[ParamRef, Pattern]]:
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
        if odd := sorted(map(str, saved["pruned"].keys() ^ refs.keys())):
            raise MaskError(
                f"state_dict: only one of it and this schedule covers {reprlib.repr(odd)}. Make "
                "the schedule with the same model and params= as the saved one."
            )
        patterns = {}
        for key, ref in refs.items():
            mask, shape = saved["pruned"][key], ref.mask_shape
            if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == shape):
                got = f"{mask.dtype} {tuple(mask.shape)}" if isinstance(mask, Tensor) else "no mask"
                raise MaskError(
                    f"{ref.name}: the state_dict has {got}, expected a bool mask of shape "
                    f"{tuple(shape)}. Load it into the model that it was saved from."
                )
            if ref.sparse:
                patterns[ref] = Pattern(
                    saved["positions"].get(key), ref.sparse.pattern.shape, ref.name
                )
                if len(patterns[ref]) != len(ref.sparse.pattern):
                    raise MaskError(
                        f"{ref.name}: the state_dict has {len(patterns[ref])} connections, "
                        f"expected {len(ref.sparse.pattern)}. Load an undamaged checkpoint."
                    )
            elif isinstance(ref.storage, PackedWeight):
                patterns[ref] = _packed_pattern(ref, ref.storage, mask)
        return {name: checked_int(saved.get(name), name, 0) for name in self._SAVED}, patterns


def _packed_pattern(ref: ParamRef, packed: PackedWeight, pruned: Tensor) -> Pattern:
    held = pruned.cpu() | mask_state(ref).frozen.cpu()
    pattern = Pattern((~held).flatten().nonzero().flatten(), packed.pattern.shape)
    if not packed.can_take(pattern):
        raise MaskError(
            f"{ref.name}: the state_dict leaves {len(pattern)} elements to train, expected the "
            f"{len(packed.pattern)} that are packed. Prune each weight to the size that it had in "
            "the saved run before mg.pack."
        )
    return pattern


def _is_fused_experts(ref: ParamRef) -> bool:
    module, name = ref.readers[0]
    entry = weight_type(type(module), name)
    return entry is not None and entry.axes.experts is not None


def kept_count(refs: list[ParamRef], sparsity: float) -> int:
    """Count the unfrozen elements that stay. A sparse layer's absent ones count as removed."""
    absent = sum(math.prod(ref.shape) - math.prod(ref.mask_shape) for ref in refs)
    return round(density_of(sparsity) * (count_not_frozen(refs) + absent))


def count_not_frozen(refs: list[ParamRef]) -> int:
    """Count the stored elements that are not frozen."""
    return sum(int((~mask_state(ref).effectively_frozen).count_nonzero()) for ref in refs)


def keep_best(
    refs: list[ParamRef], scores: dict[str, Tensor], density: float, **options: Any
) -> dict[str, Tensor]:
    """Select masks that keep the frozen elements, and the fraction `density` of the others."""
    frozen = {ref.name: mask_state(ref).effectively_frozen for ref in refs}
    among = {name: ~mask for name, mask in frozen.items() if mask.any()}
    masks = select({name: scores[name] for name in frozen}, density=density, among=among, **options)
    return {name: mask | frozen[name] if name in among else mask for name, mask in masks.items()}
