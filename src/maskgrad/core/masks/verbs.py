"""Freezing and pruning. `docs/architecture.md` follows one call from here to the step."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.norms import plan_statistics
from maskgrad.core.selection import Selections, param_refs, resolve, resolve_values
from maskgrad.errors import MaskError

Target = TypeVar("Target", bound=Tensor | nn.Module)


def freeze(
    target: Target,
    where: Selections | None = None,
    *,
    value: object = None,
    statistics: bool | None = None,
) -> Target:
    """Hold the selected elements at their values, under any optimizer. Returns `target`.

    Args:
        target: A leaf tensor or a module.
        where: The elements to freeze; by default, all.
        value: Written to them first: a number, a tensor shaped like the parameter, what
            `tensor[index] = ...` takes, or a dict of those by name.
        statistics: By default, a normalisation channel whose scale and shift are both frozen
            keeps its running statistics, and normalises by them in training too, unless they are
            still the initial ones. True freezes them wherever the scale is frozen. False lets
            them update.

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
    then = plan_statistics(target, changes, statistics, is_whole=where is None)
    apply_changes(target, changes, then=then)
    return target


def unfreeze(
    target: Target, where: Selections | None = None, *, optimizer: Optimizer | None = None
) -> Target:
    """Let the selected elements train, unless they are pruned. Returns `target`.

    In a parameter with `requires_grad=False`, the other elements stay frozen.

    Args:
        target: A leaf tensor or a module.
        where: The elements to release; by default, all.
        optimizer: Forgets the released elements now. Any other does so by its next step.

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
    then = plan_statistics(target, [], False, is_whole=where is None)
    apply_changes(target, changes, optimizer, then, restart=True)
    return target


def train_only(
    target: Target,
    where: Selections,
    *,
    optimizer: Optimizer | None = None,
    statistics: bool | None = None,
) -> Target:
    """Train the selected elements of `target` and no others; pruned ones stay so. Returns it.

    Args:
        target: A leaf tensor or a module.
        where: The elements that train.
        optimizer: Forgets the released elements now. Any other does so by its next step.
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
    then = plan_statistics(target, changes, statistics, is_whole=True)
    apply_changes(target, changes, optimizer, then, restart=True)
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
    # The masks of whole units also tell norms which of their channels are gone.
    after_prune = getattr(keep, "after_prune", None)
    apply_changes(target, changes, then=after_prune and partial(after_prune, target))
    return target


def unprune(
    target: Target, where: Selections | None = None, *, optimizer: Optimizer | None = None
) -> Target:
    """Bring pruned elements back, at zero. Those that were also frozen stay so. Returns `target`.

    Args:
        target: A leaf tensor or a module.
        where: The elements to bring back; by default, all.
        optimizer: Forgets the released elements now. Any other does so by its next step.

    >>> import torch, maskgrad as mg
    >>> weight = mg.prune(torch.ones(3, requires_grad=True), mg.at[:2])
    >>> mg.unprune(weight, mg.at[0]).tolist(), mg.trainable(weight).tolist()
    ([0.0, 0.0, 1.0], [True, False, True])
    """
    changes = []
    for ref, (mask, _, _) in resolve(target, where).items():
        state = mask_state(ref)
        changes.append(MaskChange(ref, replace(state, pruned=state.pruned & ~mask)))
    apply_changes(target, changes, optimizer, restart=True)
    return target
