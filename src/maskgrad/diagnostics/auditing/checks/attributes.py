"""`stale-graph` and `unregistered`: tensors that a module keeps outside its parameters."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from maskgrad import _torch
from maskgrad._torch import is_view_of_leaf
from maskgrad.core.running import leaf_tensors, named_leaves, node_of
from maskgrad.diagnostics.auditing.recording import TracedStep
from maskgrad.diagnostics.auditing.report import Finding


def loose_attributes(model: nn.Module) -> dict[str, Tensor | nn.Module]:
    """Find the modules and tensors that require grad which `model` holds but has not registered."""
    known = set(map(id, (*model.parameters(), *model.modules())))
    found: dict[str, Tensor | nn.Module] = {}
    for path, module in model.named_modules():
        buffers = dict(_torch.own_buffers(module).items())
        for attribute, value in {**buffers, **vars(module)}.items():
            for subscripts, item in named_leaves(value):
                if id(item) in known:
                    continue
                if isinstance(item, nn.Module) or (isinstance(item, Tensor) and item.requires_grad):
                    known.add(id(item))
                    found[f"{path}.{attribute}{subscripts}".lstrip(".")] = item
    return found


def check_registered(
    step: TracedStep, attributes: Mapping[str, Tensor | nn.Module]
) -> Iterator[Finding]:
    """Find what trains, or is meant to, although `parameters()` does not list it."""
    registered = set(map(id, step.parameters.values()))
    effect = "so parameters(), state_dict() and .to() miss it"
    for name, value in attributes.items():
        if isinstance(value, nn.Module):
            # A teacher or a parent is often hidden on purpose, and then no gradient reaches it.
            hidden = [p for p in value.parameters() if p.requires_grad and id(p) not in registered]
            if not any(node_of(parameter) in step.flow.nodes for parameter in hidden):
                continue
            message = f"This module gets gradients, but sits in a plain container, {effect}."
            fix = "Keep it in an nn.ModuleList or nn.ModuleDict."
        elif not value.is_leaf:
            if not is_view_of_leaf(value) or id(leaf_tensors([node_of(value)])[0]) in registered:
                continue
            message = f"This is a view of a trainable tensor that is no parameter, {effect}."
            fix = "Reshape first, and wrap the result in nn.Parameter."
        elif isinstance(value, nn.Parameter):
            message = f"This parameter sits in a plain container, {effect}."
            fix = "Keep it in an nn.ParameterList or nn.ParameterDict."
        else:
            message = "This tensor requires grad but is no Parameter, so parameters() misses it."
            fix = "Wrap it in nn.Parameter, or detach it if it is not meant to train."
        yield Finding("unregistered", name, message, fix)
    places = {
        (site.name, site.line): None
        for leaf, site, node in step.new_leaves
        if isinstance(leaf, nn.Parameter) and node is None and site.module is not None
    }
    for name, line in places:
        message = f"Each forward pass makes a new parameter ({line}), so it never learns."
        yield Finding("unregistered", name, message, "Make it, or its layer, once in __init__.")


def check_stale(
    step: TracedStep, attributes: Mapping[str, Tensor | nn.Module], *, carried: bool = False
) -> Iterator[Finding]:
    """Find tensors with an old graph. `carried` means that the previous run left `attributes`."""
    names = {id(value): name for name, value in attributes.items()}
    parameters = {id(parameter): name for name, parameter in step.parameters.items()}
    failure = "Its graph is freed by the first backward(), so the second fails or sees old values."
    for node, (tensor, site) in step.stale.items():
        name = names.get(id(tensor))
        sources = [parameters[id(leaf)] for leaf in leaf_tensors([node]) if id(leaf) in parameters]
        source = sources[0] if sources else "a tensor that is no parameter of the model"
        if carried:
            message = "One step leaves it for the next, with its graph."
            fix = "Store it with .detach() if it is state. If it is a cache, compute it each time."
        elif name is None:
            what = f"{site} uses a tensor that" if site else "The loss"
            message = f"{what} was computed from {source} before the closure ran."
            fix = "Compute it inside the closure, or .detach() it if it is a constant or a state."
        else:
            message = f"It was computed from {source} once, before this step."
            fix = (
                "Keep the trainable tensor as an nn.Parameter and compute this in forward(); for "
                "a product with a mask, mg.prune(parameter, keep=mask) does it for good. If it is "
                "state from the last step, store it with .detach()."
            )
        if name is not None or not carried:
            yield Finding("stale-graph", name or "closure", f"{message} {failure}", fix)
