"""Reading a model's masks, and giving them to another model."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.modules import forget_departed, masks_of
from maskgrad.core.masks.norms import plan_replaced_statistics
from maskgrad.core.masks.tensors import masks_on
from maskgrad.core.selection import (
    ComputedWeight,
    Masks,
    Match,
    ParamRef,
    check_module,
    disagreement,
    match,
    param_refs,
    read_selection,
)
from maskgrad.core.state import reconnect_all
from maskgrad.errors import MaskError

Model = TypeVar("Model", bound=nn.Module)


def trainable(tensor: Tensor) -> Tensor:
    """`requires_grad` for each element of a leaf tensor, as a new bool tensor of its shape.

    >>> import torch, maskgrad as mg
    >>> mg.trainable(mg.freeze(torch.ones(3, requires_grad=True), where=mg.at[0]))
    tensor([False,  True,  True])
    """
    if not isinstance(tensor, Tensor):
        raise MaskError(
            f"trainable: got a {type(tensor).__name__}, expected a leaf tensor. For a module, use "
            "mg.masks."
        )
    if isinstance(tensor, ComputedWeight) and tensor.is_whole:
        module, name = tensor.owner
        return mask_state(next(ref for ref in param_refs(module) if name in ref.aliases)).trainable
    if not tensor.is_leaf:
        raise MaskError(
            "trainable: got a tensor that is computed from others, expected a leaf. mg.responds "
            "tells which of its elements depend on something trainable."
        )
    if masks_on(tensor) is None:
        # It may have just replaced a masked parameter.
        reconnect_all()
    return mask_state(ParamRef("tensor", tensor)).trainable


def masks(model: nn.Module) -> dict[str, Masks]:
    """Copies of the masks of each parameter that has any, by name.

    A parameter with `requires_grad=False` is wholly frozen. A pruned element is not also listed as
    frozen. The masks of a sparse layer are shaped like its `values`, so they mean the same only
    on a layer with the same pattern and names.

    >>> import torch, maskgrad as mg
    >>> mg.masks(mg.prune(torch.nn.Linear(2, 1), where=mg.at[0, 0]))
    {'weight': Masks(frozen=tensor([[False, False]]), pruned=tensor([[ True, False]]))}
    """
    check_module(model)
    found = {}
    for ref in param_refs(model):
        unmasked = ref.parameter.requires_grad and not (ref.has_fixed_masks or masks_of(ref))
        if ref.is_maskable and not unmasked:
            state = mask_state(ref)
            if not state.trainable.all():
                pruned = state.pruned.clone(memory_format=torch.contiguous_format)
                found[ref.name] = Masks(state.effectively_frozen & ~pruned, pruned)
    return found


def set_masks(
    model: Model, masks: Mapping[str, Masks], *, optimizer: Optimizer | None = None
) -> Model:
    """Replace all masks of `model`; a parameter that is not named trains whole. Returns `model`.

    Masks cannot name a norm without parameters. Its statistics stay frozen only if the model has
    frozen elements and all of them stay so.

    Args:
        model: The module to change.
        masks: Pairs `(frozen, pruned)` by name, as `mg.masks` returns them.
        optimizer: Forgets the released elements now. Any other does so by its next step.

    >>> import torch, maskgrad as mg
    >>> pruned = mg.prune(torch.nn.Linear(3, 1), {"weight": mg.at[:, 0]})
    >>> fresh = mg.set_masks(torch.nn.Linear(3, 1), mg.masks(pruned))
    >>> fresh.weight == 0
    tensor([[ True, False, False]])
    """
    check_module(model)
    if not isinstance(masks, Mapping):
        raise MaskError(f"masks: got a {type(masks).__name__}, expected what mg.masks returns.")
    states = {}
    for ref, (first, *others) in match(model, masks).items():
        state = states[id(ref.parameter)] = _read_pair(ref, first)
        for other in others:
            rival = _read_pair(ref, other)
            if not (rival.frozen.equal(state.frozen) and rival.pruned.equal(state.pruned)):
                raise disagreement(ref, first, other)
    changes = [
        MaskChange(ref, states.get(id(ref.parameter)) or unmasked_state(ref, requires_grad=True))
        for ref in param_refs(model)
        if ref.is_maskable and not nn.parameter.is_lazy(ref.parameter)
    ]
    apply_changes(model, changes, optimizer, plan_replaced_statistics(model, changes), restart=True)
    forget_departed(model)
    return model


def unmasked_state(ref: ParamRef, *, requires_grad: bool) -> MaskState:
    """The state of a parameter that has no frozen or pruned element."""
    nothing = read_selection(ref, Match(None, True)).mask.logical_not()
    return MaskState(nothing, nothing, requires_grad)


def _read_pair(ref: ParamRef, given: Match) -> MaskState:
    if not (isinstance(given.given, tuple) and len(given.given) == 2):
        raise MaskError(
            f"{ref.name}: got a {type(given.given).__name__}, expected mg.Masks(frozen, pruned). "
            "For a single mask, use mg.freeze or mg.prune."
        )
    frozen, pruned = (read_selection(ref, Match(given.key, part)).mask for part in given.given)
    return MaskState(frozen, pruned, True)
