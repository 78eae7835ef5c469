"""Reading a model's masks, moving them to another model, and loading weights under them."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.anchor import hold_of
from maskgrad.core.changes import Change, State, apply_changes, state_of
from maskgrad.core.names import Match, match, unwrapped
from maskgrad.core.optimizer_state import check_optimizer, reset_parameters
from maskgrad.core.protocol import Masks
from maskgrad.core.read_only import ReadOnlyWeight
from maskgrad.core.record import forget, reconnect_all, record_of
from maskgrad.core.resolve import disagreement, read
from maskgrad.core.slots import Slot, check_module, slots_of
from maskgrad.errors import MaskError, MaskWarning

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
    if isinstance(tensor, ReadOnlyWeight) and tensor.is_whole:
        module, name = tensor.owner
        return state_of(next(slot for slot in slots_of(module) if name in slot.aliases)).trainable
    if not tensor.is_leaf:
        raise MaskError(
            "trainable: got a tensor that is computed from others, expected a leaf. mg.responds "
            "tells which of its elements depend on something trainable."
        )
    if hold_of(tensor) is None:
        # It may have just replaced a masked parameter.
        reconnect_all()
    return state_of(Slot("tensor", tensor)).trainable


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
    for slot in slots_of(model):
        unmasked = slot.parameter.requires_grad and not (slot.is_packed or hold_of(slot.parameter))
        if slot.is_maskable and not unmasked:
            state = state_of(slot)
            if not state.trainable.all():
                pruned = state.pruned.clone(memory_format=torch.contiguous_format)
                found[slot.name] = Masks(state.effectively_frozen & ~pruned, pruned)
    return found


def set_masks(
    model: Model, masks: Mapping[str, Masks], *, optimizer: Optimizer | None = None
) -> Model:
    """Replace all masks of `model`; a parameter that is not named trains whole. Returns `model`.

    Args:
        model: The module to change.
        masks: Pairs `(frozen, pruned)` by name, as `mg.masks` returns them.
        optimizer: Forgets its momentum and other state for the released elements.
    """
    check_module(model)
    if not isinstance(masks, Mapping):
        raise MaskError(f"masks: got a {type(masks).__name__}, expected what mg.masks returns.")
    states = {}
    for slot, (first, *others) in match(model, masks).items():
        state = states[id(slot.parameter)] = _read_pair(slot, first)
        for other in others:
            rival = _read_pair(slot, other)
            if not (rival.frozen.equal(state.frozen) and rival.pruned.equal(state.pruned)):
                raise disagreement(slot, first, other)
    changes = [
        Change(slot, states.get(id(slot.parameter)) or unmasked_state(slot, requires_grad=True))
        for slot in slots_of(model)
        if slot.is_maskable and not nn.parameter.is_lazy(slot.parameter)
    ]
    apply_changes(model, changes, optimizer)
    forget_departed(model)
    return model


def rewind(
    model: Model, state_dict: Mapping[str, Any], optimizer: Optimizer | None = None
) -> Model:
    """Load earlier weights under the current masks, without a warning. Returns `model`.

    Args:
        model: The module to load into.
        state_dict: A *copy* of an earlier state, such as `copy.deepcopy(model.state_dict())`.
        optimizer: Forgets all its state for the parameters of `model`.
    """
    check_module(model)
    check_optimizer(optimizer)
    if not isinstance(state_dict, Mapping):
        raise MaskError(f"state_dict: got a {type(state_dict).__name__}, expected a mapping.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MaskWarning)
        current = model.state_dict()
        own_keys = {unwrapped(key): key for key in current}
        if state_dict.keys() != current.keys():
            state_dict = {own_keys.get(unwrapped(k), k): v for k, v in state_dict.items()}
        # Torch copies what fits before it reports what does not.
        backup = copy.deepcopy(current)
        try:
            model.load_state_dict(state_dict)
        except (RuntimeError, MaskError) as error:
            model.load_state_dict(backup, strict=False)
            raise MaskError(f"The state_dict does not fit this model. {error}") from error
    if optimizer is not None:
        reset_parameters(optimizer, model.parameters())
    return model


def unmasked_state(slot: Slot, *, requires_grad: bool) -> State:
    nothing = read(slot, Match(None, True)).mask.logical_not()
    return State(nothing, nothing, requires_grad)


def forget_departed(model: nn.Module) -> None:
    """Drop the masks of parameters that their modules no longer have."""
    for module in model.modules():
        if record := record_of(module):
            for name in list(record.holds):
                if _torch.own_parameters(module).get(name) is None:
                    forget(module, name)


def _read_pair(slot: Slot, given: Match) -> State:
    if not (isinstance(given.given, tuple) and len(given.given) == 2):
        raise MaskError(
            f"{slot.name}: got a {type(given.given).__name__}, expected mg.Masks(frozen, pruned). "
            "For a single mask, use mg.freeze or mg.prune."
        )
    frozen, pruned = (read(slot, Match(given.key, part)).mask for part in given.given)
    return State(frozen, pruned, True)
