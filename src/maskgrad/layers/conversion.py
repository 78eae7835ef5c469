"""Carries values and masks between a dense module's weight and a sparse layer's values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maskgrad.core.changes import Change, State, apply_changes, state_of
from maskgrad.core.distributed import whole
from maskgrad.core.selection import gather
from maskgrad.core.slots import Slot, slots_of
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers.wiring import make_pattern


def read_weight(source: nn.Module | Tensor, name: str) -> tuple[Tensor, State]:
    """A copy of the tensor that a module computes with, or of a bare tensor, and its masks."""
    with torch.enable_grad():
        tensor = source if isinstance(source, Tensor) else getattr(source, name)
    if nn.parameter.is_lazy(tensor):
        raise MaskError(f"{name}: has no shape yet. Run one forward pass before converting.")
    # A weight computed by `parametrize` has no slot, and so no masks.
    slots = slots_of(source) if isinstance(source, nn.Module) else []
    state = state_of(next((slot for slot in slots if name in slot.aliases), Slot(name, tensor)))
    return whole(tensor.detach()).masked_fill(state.pruned.to(tensor.device), 0), state


def kept_pattern(weight: Tensor, state: State, keep: Any) -> Pattern:
    """The elements that `keep` selects and that are not pruned."""
    pattern = make_pattern(keep(weight) if callable(keep) else keep, tuple(weight.shape), "keep")
    is_pruned = gather(state.pruned, pattern.positions).cpu()
    return Pattern(pattern.positions[~is_pruned], pattern.shape)


def write_weight(
    module: nn.Module,
    name: str,
    tensor: Tensor,
    state: State,
    arrange: Callable[[Tensor], Tensor] = torch.clone,
) -> None:
    """Give a new module the parameter `arrange(tensor)`, with its masks arranged likewise."""
    parameter = nn.Parameter(arrange(tensor), requires_grad=state.requires_grad)
    setattr(module, name, parameter)
    if state.frozen.any() or state.pruned.any():
        slot = next(slot for slot in slots_of(module) if slot.parameter is parameter)
        masks = State(arrange(state.frozen), arrange(state.pruned), state.requires_grad)
        apply_changes(module, [Change(slot, masks)])
