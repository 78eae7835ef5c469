"""Freezing and pruning. `docs/architecture.md` follows one call from here to the step."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.statistics import has_statistics, set_frozen_statistics
from maskgrad.core.selection import Selections, param_refs, resolve, resolve_values
from maskgrad.errors import MaskError, warn

Target = TypeVar("Target", bound=Tensor | nn.Module)


def freeze(
    target: Target,
    where: Selections | None = None,
    *,
    value: object = None,
    statistics: bool = False,
) -> Target:
    """Hold the selected elements at their values, under any optimizer. Returns `target`.

    Args:
        target: A leaf tensor or a module.
        where: The elements to freeze; by default, all.
        value: Written to them first: a number, a tensor shaped like the parameter, what
            `tensor[index] = ...` takes, or a dict of those by name.
        statistics: Also freeze the running statistics of each normalisation channel in `target`
            whose scale is frozen, so that it normalises by them in training too.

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
    for ref, (mask, _, _) in resolved.items():
        state = mask_state(ref)
        written = (mask, values[ref]) if ref in values else None
        changes.append(MaskChange(ref, replace(state, frozen=state.frozen | mask), written))
    _apply(target, changes, None, statistics)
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

    >>> import torch, maskgrad as mg
    >>> weight = mg.freeze(torch.ones(3, requires_grad=True), mg.at[:2])
    >>> mg.trainable(mg.unfreeze(weight, mg.at[0]))
    tensor([ True, False,  True])
    """
    changes = []
    for ref, (mask, _, _) in resolve(target, where).items():
        if mask.any():
            state = mask_state(ref)
            changes.append(
                MaskChange(ref, MaskState(state.effectively_frozen & ~mask, state.pruned, True))
            )
    apply_changes(target, changes, optimizer)
    return target


def train_only(
    target: Target,
    where: Selections,
    *,
    optimizer: Optimizer | None = None,
    statistics: bool = False,
) -> Target:
    """Train the selected elements of `target` and no others; pruned ones stay so. Returns it.

    Args:
        target: A leaf tensor or a module.
        where: The elements that train.
        optimizer: Forgets its momentum and other state for the released elements.
        statistics: As in `freeze`.

    >>> import torch, maskgrad as mg
    >>> embedding = mg.train_only(torch.nn.Embedding(4, 2), mg.at[-1:])
    >>> mg.trainable(embedding.weight).all(dim=1).tolist()
    [False, False, False, True]
    """
    if where is None:
        raise MaskError("train_only: got where=None, expected the elements that should train.")
    chosen = {id(ref.parameter): found.mask for ref, found in resolve(target, where).items()}
    changes = []
    for ref in param_refs(target):
        if ref.is_maskable:
            ref.check_maskable()
            pruned = mask_state(ref).pruned
            mask = chosen.get(id(ref.parameter), torch.zeros_like(pruned))
            changes.append(MaskChange(ref, MaskState(~mask, pruned, True)))
    _apply(target, changes, optimizer, statistics)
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
    for ref, (mask, _, _) in resolve(target, keep if where is None else where).items():
        state = mask_state(ref)
        removed = ~mask if where is None else mask
        changes.append(MaskChange(ref, replace(state, pruned=state.pruned | removed)))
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

    >>> import torch, maskgrad as mg
    >>> weight = mg.prune(torch.ones(3, requires_grad=True), mg.at[:2])
    >>> mg.unprune(weight, mg.at[0]).tolist(), mg.trainable(weight).tolist()
    ([0.0, 0.0, 1.0], [True, False, True])
    """
    changes = []
    for ref, (mask, _, _) in resolve(target, where).items():
        state = mask_state(ref)
        changes.append(MaskChange(ref, replace(state, pruned=state.pruned & ~mask)))
    apply_changes(target, changes, optimizer)
    return target


def _apply(
    target: Target, changes: list[MaskChange], optimizer: Optimizer | None, statistics: bool
) -> None:
    """Make the changes; with `statistics`, freeze those of each frozen normalisation channel."""
    if not statistics:
        return apply_changes(target, changes, optimizer)
    if not isinstance(target, nn.Module):
        raise MaskError("statistics: got True for a tensor, expected a module that has them.")
    after = {id(change.ref.parameter): change.state for change in changes}
    channels: dict[nn.Module, Tensor] = {}
    for ref in param_refs(target):
        for module, name in ref.readers:
            if name == "weight" and has_statistics(module):
                state = after.get(id(ref.parameter)) or mask_state(ref)
                channels[module] = state.effectively_frozen
    norms = [(path, module) for path, module in target.named_modules() if has_statistics(module)]
    if unscaled := [path or type(norm).__name__ for path, norm in norms if norm not in channels]:
        warn(
            f"{', '.join(unscaled[:5])}: has running statistics but no scale to say which channels "
            "are frozen, so they go on moving. Call .eval() on it after each model.train()."
        )

    def freeze_statistics() -> None:
        for norm, frozen in channels.items():
            set_frozen_statistics(norm, frozen)

    apply_changes(target, changes, optimizer, then=freeze_statistics)
