"""Carries values and masks between a dense module's weight and a sparse layer's values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskgrad.core.distributed import whole
from maskgrad.core.masks import (
    MaskChange,
    MaskState,
    apply_changes,
    bounds_of,
    mask_state,
    set_bounds,
)
from maskgrad.core.selection import ParamRef, gather, param_refs, storages_of
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers.patterns import make_pattern


def read_weight(source: nn.Module | Tensor, name: str) -> tuple[Tensor, MaskState]:
    """A copy of the tensor that a module computes with, or of a bare tensor, and its masks."""
    with torch.enable_grad():
        tensor = source if isinstance(source, Tensor) else getattr(source, name)
    if nn.parameter.is_lazy(tensor):
        raise MaskError(f"{name}: has no shape yet. Run one forward pass before converting.")
    # A weight computed by `parametrize` is no parameter, and so has no masks.
    refs = param_refs(source) if isinstance(source, nn.Module) else []
    state = mask_state(next((ref for ref in refs if name in ref.aliases), ParamRef(name, tensor)))
    return whole(tensor.detach()).masked_fill(state.pruned.to(tensor.device), 0), state


def kept_pattern(weight: Tensor, state: MaskState, keep: object) -> Pattern:
    """The elements that `keep` selects and that are not pruned."""
    pattern = make_pattern(keep(weight) if callable(keep) else keep, tuple(weight.shape), "keep")
    is_pruned = gather(state.pruned, pattern.positions).cpu()
    return Pattern(pattern.positions[~is_pruned], pattern.shape)


def write_weight(
    module: nn.Module,
    name: str,
    tensor: Tensor,
    state: MaskState,
    arrange: Callable[[Tensor], Tensor] = torch.clone,
) -> None:
    """Give a new module the parameter `arrange(tensor)`, with its masks arranged likewise."""
    parameter = nn.Parameter(arrange(tensor), requires_grad=state.requires_grad)
    setattr(module, name, parameter)
    if storage := storages_of(module).get(name):
        storage.attach(module, name)  # Now on the parameter's device.
    if state.frozen.any() or state.pruned.any():
        ref = next(ref for ref in param_refs(module) if ref.parameter is parameter)
        masks = MaskState(arrange(state.frozen), arrange(state.pruned), state.requires_grad)
        apply_changes(module, [MaskChange(ref, masks)])


def copy_bounds(source: nn.Module | Tensor, module: nn.Module) -> None:
    """Give a new module the bounds of the weight and the bias that it was made from."""

    def role(ref: ParamRef) -> str:
        return "bias" if "bias" in ref.aliases else "weight"

    own = {role(ref): ref for ref in param_refs(module)}
    for ref in param_refs(source):
        if ref.name in ("tensor", "weight", "values", "bias") and (bounds := bounds_of(ref)):
            set_bounds(own[role(ref)], bounds)
