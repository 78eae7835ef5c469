"""`not-in-optimizer`, `stale-optimizer` and `drift`: what the next step will and will not move."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad.core.masks import parameters_of, trainable
from maskgrad.core.running import leaf_tensors, node_of
from maskgrad.core.selection import helper_modules
from maskgrad.diagnostics.auditing.recording import TracedStep
from maskgrad.diagnostics.auditing.report import Finding


def check_membership(
    model: nn.Module, step: TracedStep, optimizers: Sequence[Optimizer]
) -> Iterator[Finding]:
    """Find trainable parameters that no optimizer holds, and held ones that the model lacks."""
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    of_gates = {id(parameter) for gate in helper_modules(model) for parameter in gate.parameters()}
    missing = {
        name: parameter
        for name, parameter in step.parameters.items()
        if id(parameter) not in held and trainable(parameter).any()
    }
    for name, parameter in missing.items():
        if id(parameter) in of_gates:
            fix = "Pass optimizer= to mg.add_gates, or make the optimizer after the gates."
        elif name in step.new_parameters:
            fix = (
                "The forward pass makes it anew, after the optimizer was made. Make it once, in "
                "__init__, and keep what is computed from it in a local variable."
            )
        else:
            fix = (
                "Add it with optimizer.add_param_group, or pass mg.audit a list of all the "
                "optimizers. If it is not meant to train, say so with mg.freeze."
            )
        yield Finding("not-in-optimizer", name, "It is trainable, but nothing steps it.", fix)

    # A tensor outside the model that the step uses, such as a loss's temperature, is not stale.
    current = set(map(id, model.parameters())) | step.trace.first_uses.keys()
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if id(parameter) in current or not parameter.requires_grad:
                    continue
                if parameter.grad is not None:
                    continue
                # Replacements come in the same order as what they replaced.
                replacement = next(
                    (n for n, p in missing.items() if p.shape == parameter.shape), None
                )
                missing.pop(replacement or "", None)
                given = group["param_names"][place] if "param_names" in group else None
                yield Finding(
                    "stale-optimizer",
                    given or replacement or f"param_groups[{number}]['params'][{place}]",
                    f"{type(optimizer).__name__} holds a tensor that the model no longer has and "
                    "the step does not use.",
                    "Make the optimizer after whatever replaces parameters: a new layer, "
                    "load_state_dict(assign=True), a resize, mg.pack or mg.remove_gates.",
                )


def check_drift(step: TracedStep, optimizers: Sequence[Optimizer]) -> Iterator[Finding]:
    """Find elements whose gradient is masked by hand, and that the next step moves anyway."""
    groups = {
        id(parameter): (optimizer, group)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    detached = _detached_elements(step)
    for name, parameter in step.parameters.items():
        gradient = parameter.grad
        if id(parameter) not in groups or gradient is None or gradient.layout != torch.strided:
            continue
        # A zero is no sign of a mask: an unused embedding row and a dead unit have those too.
        by_hand = gradient == 0
        if not by_hand.any():
            continue
        causes = _zeroed_by_hooks(parameter)
        for cause in (step.before_edits.get(name), detached.get(id(parameter))):
            causes = causes if cause is None else causes | cause
        by_hand &= causes & trainable(parameter)
        optimizer, group = groups[id(parameter)]
        if by_hand.any() and (moving := by_hand & _moved(optimizer, group, parameter)).any():
            yield Finding(
                "drift",
                name,
                f"The gradient of {int(by_hand.sum()):,} of its elements is masked by hand, but "
                f"{type(optimizer).__name__} will move {int(moving.sum()):,} of them anyway, by "
                "weight decay, earlier momentum or mixing elements.",
                f"Hold them with mg.freeze(model, where={{{name!r}: mask}}) instead.",
            )


def _zeroed_by_hooks(parameter: Tensor) -> Tensor:
    """Find the elements that the parameter's hooks zero, by sending them a gradient of ones."""
    gradient, parameter.grad = parameter.grad, None
    parameter.backward(torch.ones_like(parameter))
    zeroed, parameter.grad = parameter.grad == 0, gradient
    return torch.as_tensor(zeroed, device=parameter.device)


def _detached_elements(step: TracedStep) -> dict[int, Tensor]:
    """Find the elements that the step reads unchanged but detached, by their parameter's `id`."""
    found, own = {}, set(map(id, step.parameters.values()))
    for mixed in step.trace.partly_detached:
        sources = leaf_tensors([node_of(mixed)]) if mixed.grad_fn in step.flow.nodes else []
        if len(sources) != 1 or sources[0].shape != mixed.shape or id(sources[0]) not in own:
            continue
        (source,) = sources
        if (unchanged := (mixed == source) & (source != 0)).any():
            (slope,) = torch.autograd.grad(mixed, source, torch.ones_like(mixed), retain_graph=True)
            found[id(source)] = (slope.to_dense() == 0) & unchanged
    return found


def _moved(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> Tensor:
    """Find the elements that change when a copy of the optimizer steps a copy of the parameter."""
    trial = parameter.detach().clone().requires_grad_()
    trial.grad = copy.deepcopy(parameter.grad)
    state = optimizer.state.get(parameter, {})
    # The peak rate, since early in a warm-up the weight decay is lost in rounding.
    rates = [group[key] for key in ("lr", "initial_lr", "max_lr") if group.get(key) is not None]
    rate = {"lr": max(rates)} if rates else {}
    twin = object.__new__(type(optimizer))
    try:
        twin.__setstate__(
            {
                "defaults": dict(optimizer.defaults),
                "param_groups": [{**group, **rate, "params": [trial]}],
                "state": defaultdict(dict, {trial: copy.deepcopy(state)}),
            }
        )
        twin.step()
    except Exception:
        # It needs a closure, like LBFGS, or attributes that the copy lacks. Use its settings.
        has_history = any(optimizer.state.values())
        return ((parameter != 0) & bool(group.get("weight_decay"))) | has_history
    return trial != parameter
