"""Freezing and pruning."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.changes import Change, State, apply_changes, state_of
from maskgrad.core.resolve import resolve, resolve_values
from maskgrad.core.selection import Selections
from maskgrad.core.slots import slots_of
from maskgrad.errors import MaskError

Target = TypeVar("Target", bound=Tensor | nn.Module)


def freeze(target: Target, where: Selections | None = None, *, value: Any = None) -> Target:
    """Hold the selected elements at their values, under any optimizer. Returns `target`.

    Args:
        target: A leaf tensor or a module.
        where: The elements to freeze; by default, all.
        value: Written to them first: a number, a tensor shaped like the parameter, what
            `tensor[index] = ...` takes, or a dict of those by name.

    >>> import torch, maskgrad as mg
    >>> w = mg.freeze(torch.ones(3, requires_grad=True), where=mg.at[1], value=5.0)
    >>> w.sum().backward()
    >>> torch.optim.SGD([w], lr=0.5, weight_decay=1.0).step()
    >>> w.tolist(), w.grad.tolist()
    ([0.0, 5.0, 0.0], [1.0, 0.0, 1.0])
    """
    resolved = resolve(target, where)
    values = {} if value is None else resolve_values(target, resolved, value)
    changes = []
    for slot, (mask, _, _) in resolved.items():
        state = state_of(slot)
        written = (mask, values[slot]) if slot in values else None
        changes.append(Change(slot, replace(state, frozen=state.frozen | mask), written))
    apply_changes(target, changes)
    return target


def unfreeze(
    target: Target, where: Selections | None = None, *, optimizer: Optimizer | None = None
) -> Target:
    """Let the selected elements train, unless they are pruned. Returns `target`.

    In a parameter with `requires_grad=False`, the other elements stay frozen.

    Args:
        target: A leaf tensor or a module.
        where: The elements to release; by default, all.
        optimizer: Forgets its momentum and other state for the released elements.
    """
    changes = []
    for slot, (mask, _, _) in resolve(target, where).items():
        if mask.any():
            state = state_of(slot)
            changes.append(
                Change(slot, State(state.effectively_frozen & ~mask, state.pruned, True))
            )
    apply_changes(target, changes, optimizer)
    return target


def train_only(target: Target, where: Selections, *, optimizer: Optimizer | None = None) -> Target:
    """Train the selected elements of `target` and no others; pruned ones stay so. Returns it.

    Args:
        target: A leaf tensor or a module.
        where: The elements that train.
        optimizer: Forgets its momentum and other state for the released elements.

    >>> import torch, maskgrad as mg
    >>> embedding = mg.train_only(torch.nn.Embedding(4, 2), mg.at[-1:])
    >>> mg.trainable(embedding.weight).all(dim=1).tolist()
    [False, False, False, True]
    """
    if where is None:
        raise MaskError("train_only: got where=None, expected the elements that should train.")
    chosen = {id(slot.parameter): found.mask for slot, found in resolve(target, where).items()}
    changes = []
    for slot in slots_of(target):
        if slot.is_maskable:
            slot.check_maskable()
            pruned = state_of(slot).pruned
            mask = chosen.get(id(slot.parameter), torch.zeros_like(pruned))
            changes.append(Change(slot, State(~mask, pruned, True)))
    apply_changes(target, changes, optimizer)
    return target


def prune(
    target: Target, where: Selections | None = None, *, keep: Selections | None = None
) -> Target:
    """Set elements to zero and hold them there, under any optimizer. Returns `target`.

    Args:
        target: A leaf tensor or a module.
        where: The elements to remove.
        keep: Instead of `where`, the elements that stay in each parameter that it names.

    >>> import torch, maskgrad as mg
    >>> w = torch.tensor([0.05, -2.0, 0.5], requires_grad=True)
    >>> mg.prune(w, where=w.abs() < 0.1).tolist()
    [0.0, -2.0, 0.5]
    """
    if (where is None) == (keep is None):
        raise MaskError(
            f"prune: got {'neither' if where is None else 'both'} of where= (the elements to "
            "remove) and keep= (the elements that stay), expected exactly one."
        )
    changes = []
    for slot, (mask, _, _) in resolve(target, keep if where is None else where).items():
        state = state_of(slot)
        removed = ~mask if where is None else mask
        changes.append(Change(slot, replace(state, pruned=state.pruned | removed)))
    apply_changes(target, changes)
    return target


def unprune(
    target: Target, where: Selections | None = None, *, optimizer: Optimizer | None = None
) -> Target:
    """Bring pruned elements back, at zero. Those that were also frozen stay so. Returns `target`.

    Args:
        target: A leaf tensor or a module.
        where: The elements to bring back; by default, all.
        optimizer: Forgets its momentum and other state for the released elements.
    """
    changes = []
    for slot, (mask, _, _) in resolve(target, where).items():
        state = state_of(slot)
        changes.append(Change(slot, replace(state, pruned=state.pruned & ~mask)))
    apply_changes(target, changes, optimizer)
    return target
