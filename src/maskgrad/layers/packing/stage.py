"""How a packed weight takes part in its module: forward, casts, checkpoints, DDP and unpacking."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.attach import detach
from maskgrad.core.changes import Change, State, apply_changes, state_of
from maskgrad.core.hold import warn_of_discarded
from maskgrad.core.protocol import Layout, Owner, Stage
from maskgrad.core.selection import gather
from maskgrad.core.slots import Slot
from maskgrad.core.stages import stored_parameter, with_dense_gradient
from maskgrad.core.stepping import retire
from maskgrad.errors import MaskError
from maskgrad.layers.packing.shortcuts import shortcut_for
from maskgrad.layers.packing.weight import PackedWeight


class PackStage(Stage):
    """Pickles name this class."""

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight

    def __call__(self, module: nn.Module, weight: Tensor) -> Tensor:
        return with_dense_gradient(module, self.weight.dense(weight), self.weight.shape)

    def shortcut(self, forward: Callable[..., Any], name: str) -> Callable[..., Any] | None:
        return shortcut_for(forward) if name == "weight" else None

    def stored_name(self, name: str) -> str:
        return f"{name}_values"

    def layout(self, name: str) -> Layout:
        packed = self.weight
        positions = packed.pattern.positions.clone
        return Layout(packed.shape, positions, self.stored_name(name), name, packed.masks)

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        self.weight.convert(function)

    def fingerprint(self) -> Sequence[Tensor]:
        return self.weight.masks()

    def synchronize(self, group: Any) -> None:
        if self.weight.has_frozen:
            dist.broadcast(self.weight.base, group=group, group_src=0)

    def save(self, owner: Owner, state_dict: dict[str, Any], key: str) -> None:
        # A copy, so that code which averages a state_dict in place cannot damage the pattern.
        state_dict[f"{key}_positions"] = self.weight.pattern.positions.clone()
        if self.weight.has_frozen:
            state_dict[key] = self.weight.current(stored_parameter(*owner))

    def check_load(self, state_dict: dict[str, Any], key: str) -> None:
        own = self.weight.pattern.positions
        saved = state_dict.get(f"{key}_positions", own)
        if not (isinstance(saved, Tensor) and saved.shape == own.shape and own.equal(saved.cpu())):
            raise MaskError(
                f"{key}: the checkpoint was packed with another pattern than this model's "
                f"{len(own)} trainable elements. Give the model the checkpoint's masks before "
                "mg.pack, or use mg.save and mg.load, which carry them."
            )
        for name, shape in ((key, self.weight.shape), (f"{key}_values", tuple(own.shape))):
            if name in state_dict and getattr(state_dict[name], "shape", None) != shape:
                got = getattr(state_dict[name], "shape", type(state_dict[name]).__name__)
                raise MaskError(
                    f"{name}: got {got} from the checkpoint, expected a tensor of shape {shape}. "
                    "Load it into the model it was saved from."
                )

    def load(self, state_dict: dict[str, Any], key: str, *, assign: bool) -> list[str]:
        """Also takes the dense weight of an unpacked model's checkpoint."""
        self.check_load(state_dict, key)
        packed = self.weight
        positions, full = state_dict.pop(f"{key}_positions", None), state_dict.pop(key, None)
        is_dense = full is not None and f"{key}_values" not in state_dict
        if full is not None:
            full = full.detach()
            if is_dense:
                state_dict[f"{key}_values"] = gather(full, packed.pattern.positions)
            self._load_rest(full, key, assign)
        elif assign and not packed.has_frozen and f"{key}_values" in state_dict:
            device = state_dict[f"{key}_values"].device
            packed.set_base(packed.base.new_empty(0, device=device))
        missing = [] if is_dense or positions is not None else [f"{key}_positions"]
        return missing + [key] * (packed.has_frozen and full is None)

    @torch.no_grad()
    def _load_rest(self, full: Tensor, key: str, assign: bool) -> None:
        packed = self.weight
        pruned = packed.masks().pruned.to(full.device)
        if count := int(full[pruned].count_nonzero()):
            warn_of_discarded(key, count)
        # Always a copy, since forward passes write to it.
        rest = full.masked_fill(pruned, 0) if packed.has_frozen else full.new_empty(0)
        if assign:
            packed.set_base(rest)
        else:
            packed.base.copy_(rest)

    @torch.no_grad()
    def release(self, owners: Sequence[Owner]) -> None:
        packed, values = self.weight, stored_parameter(*owners[0])
        dense = packed.base.new_empty_strided(packed.shape, packed.strides)
        parameter = nn.Parameter(dense.copy_(packed.dense(values)), values.requires_grad)
        if values.grad is not None:
            parameter.grad = torch.empty_like(dense).copy_(self._spread(values.grad))
        state = State(*packed.masks(), values.requires_grad)
        # Masks put on the values as a bare tensor.
        extra = state_of(Slot(packed.name, values))
        state = replace(
            state,
            frozen=state.frozen | self._spread(extra.frozen),
            pruned=state.pruned | self._spread(extra.pruned),
        )
        stored = [(module, self.stored_name(name)) for module, name in owners]
        swap_parameter(values, parameter, stored, owners, f"{packed.name}: was unpacked")
        apply_changes(parameter, [Change(Slot(packed.name, parameter, owners=list(owners)), state)])

    def _spread(self, values: Tensor) -> Tensor:
        return self.weight.pattern.to_dense(values).view(self.weight.shape)


def swap_parameter(
    old: Tensor, new: nn.Parameter, before: Sequence[Owner], after: Sequence[Owner], event: str
) -> None:
    """Put `new` in the place of `old`, under another name, and have stale optimizers refuse."""
    detach(old, before)
    for (module, old_name), (_, new_name) in zip(before, after, strict=True):
        table = _torch.own_parameters(module)
        entries = [(new_name, new) if item[0] == old_name else item for item in table.items()]
        table.clear()
        table.update(entries)
    retire(
        old,
        f"{event} after this optimizer was made, so the optimizer holds a parameter that its "
        "module no longer uses. Make the optimizer afterwards; if the weight is tied, call "
        "mg.pack and mg.unpack on a module that contains all its uses.",
    )
