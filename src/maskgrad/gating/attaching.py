"""Adding gates to a model, and what is done with all of them at once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from maskgrad import _torch
from maskgrad.core.computed import (
    adapt_parents,
    add_transform,
    compute,
    evaluating,
    remove_transform,
    transforms_of,
)
from maskgrad.core.distributed import is_sharded, replica_groups, whole
from maskgrad.core.masks import Model, check_optimizer, parameters_of, uninterrupted
from maskgrad.core.selection import Owner, ParamRef, Params, check_module, choose_params
from maskgrad.errors import MaskError
from maskgrad.gating.blocks import Block
from maskgrad.gating.gate_transform import FixedDraw, GateTransform, keeping_random_state
from maskgrad.interop import adapt_enclosing_models

# These would take a gate among their children for one of their items.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Gates(Mapping[str, nn.Module]):
    """What `add_gates` returns: the gate of each weight, by the weight's name."""

    def __init__(self, gates: dict[str, nn.Module]) -> None:
        self._gates = gates

    def __getitem__(self, name: str) -> nn.Module:
        return self._gates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._gates)

    def __len__(self) -> int:
        return len(self._gates)

    def __repr__(self) -> str:
        return f"Gates({self._gates})"

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters of all the gates, once each."""
        return nn.ModuleList(self._gates.values()).parameters()


def add_gates(
    model: nn.Module,
    gate: Callable[[Tensor], nn.Module] | nn.Module,
    params: Params = None,
    optimizer: Optimizer | None = None,
    *,
    exclude: Params = None,
) -> Gates:
    """Multiply weights by learned masks, until `remove_gates` or `bake`.

    A gate is a module with `forward(weight) -> mask`, and optionally `penalty()`. The gate of
    `fc.weight` becomes the submodule `fc.gate_of_weight`.

    Args:
        model: The module to gate, in place.
        gate: A function or class that makes a gate from a weight; or a gate, for a single weight.
        params: Names or patterns; by default, the weights of linear, convolution, recurrent and
            attention layers.
        exclude: Names or patterns to leave out of those.
        optimizer: Gets the gates' parameters as a new group, or in its first group if a
            learning-rate scheduler has already counted the groups.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(4, 2)
    >>> gates = mg.add_gates(layer, lambda weight: mg.gates.TopK(weight, density=0.25))
    >>> list(layer.state_dict()), int(layer.weight.count_nonzero())
    (['weight', 'bias', 'gate_of_weight.scores', 'gate_of_weight.kept'], 2)
    """
    check_module(model)
    check_optimizer(optimizer)
    refs = choose_params(model, params, exclude)
    if not callable(gate) or (isinstance(gate, nn.Module) and len(refs) != 1):
        raise MaskError(
            f"gate: got a {type(gate).__name__} for {len(refs)} weights, expected a function or "
            "class that makes one gate per weight. A ready gate needs params= to name one weight."
        )
    replicated = replica_groups(model)
    for ref in refs:
        _check_gateable(ref, id(ref.parameter) in replicated)
    places = [_place_for(ref) for ref in refs]
    with torch.inference_mode(False):
        transforms = [_make_transform(gate, ref) for ref in refs]
    gates = Gates({transform.name: transform.gate for transform in transforms})
    with uninterrupted():
        if optimizer is not None:
            _add_to_optimizer(optimizer, gates)
        for ref, (host, name), transform in zip(refs, places, transforms, strict=True):
            _torch.own_children(host)[name] = transform.gate.train(host.training)
            add_transform(ref.readers, transform)
        adapt_parents(model)
        adapt_enclosing_models(model)
    return gates


def remove_gates(model: Model) -> Model:
    """Drop all gates without folding them into the weights. Returns `model`.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(4, 2)
    >>> _ = mg.add_gates(layer, lambda weight: mg.gates.TopK(weight, density=0.25))
    >>> int(layer.weight.count_nonzero()), int(mg.remove_gates(layer).weight.count_nonzero())
    (2, 8)
    """
    with uninterrupted():
        for transform, readers in _gate_transforms(model).items():
            remove_transform(readers, transform)
        adapt_parents(model)
    return model


def penalty(model: nn.Module) -> Tensor:
    """The sum of `penalty()` over the gates that have one, or zero.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(5, 2)
    >>> _ = mg.add_gates(layer, lambda weight: mg.gates.HardConcrete(weight, init=0.0))
    >>> round(mg.penalty(layer).item(), 3)  # the expected number of weights that are not zero
    8.318
    """
    methods = [getattr(transform.gate, "penalty", None) for transform in _gate_transforms(model)]
    terms = [whole(method()) for method in methods if method is not None]
    if not terms:
        return torch.zeros(())
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


@contextmanager
def fixed_draw(model: nn.Module) -> Iterator[None]:
    """Within the block, each random gate repeats one draw in all calls.

    >>> import torch, maskgrad as mg
    >>> layer, x = torch.nn.Linear(8, 8), torch.ones(8)
    >>> _ = mg.add_gates(layer, mg.gates.Bernoulli)
    >>> with mg.fixed_draw(layer):
    ...     torch.equal(layer(x), layer(x))
    True
    """
    block = Block("mg.fixed_draw")
    transforms = _gate_transforms(model)
    with block.opened_on(model), ExitStack() as undo:
        for transform, readers in transforms.items():
            if not transform.fixed:
                undo.callback(setattr, transform, "fixed", None)
                transform.fixed = FixedDraw(transform, compute(*readers[0], until=transform), block)
        yield


def _gate_transforms(model: nn.Module) -> dict[GateTransform, list[Owner]]:
    check_module(model)
    found: dict[GateTransform, list[Owner]] = {}
    for module in model.modules():
        for name, transforms in transforms_of(module).items():
            for transform in transforms:
                if isinstance(transform, GateTransform):
                    found.setdefault(transform, []).append((module, name))
    return found


def _check_gateable(ref: ParamRef, is_replicated: bool) -> None:
    ref.check_computable()
    transforms = [
        transform
        for module, name in ref.readers
        for transform in transforms_of(module).get(name, ())
    ]
    if any(isinstance(transform, GateTransform) for transform in transforms):
        problem = "has a gate already. Call mg.remove_gates or mg.bake first."
    elif is_replicated or is_sharded(ref.parameter):
        problem = "is distributed already, so ranks would not share its gate. Add gates first."
    else:
        return
    raise MaskError(f"{ref.name}: {problem}")


def _place_for(ref: ParamRef) -> Owner:
    """The module that takes the gate as a child, and the child's name."""
    owner, name = ref.readers[0]
    for path, host in owner.named_modules():
        # Not `weight_gate`, which tools that match names by prefix would take for the weight.
        child = f"gate_of_{'parent_' * len(path.split('.')) if path else ''}{name}"
        if not isinstance(host, _CONTAINERS) and not hasattr(host, child):
            return host, child
    raise MaskError(f"{ref.name}: its module has no room for a child named gate_of_{name}.")


def _make_transform(
    gate: Callable[[Tensor], nn.Module] | nn.Module, ref: ParamRef
) -> GateTransform:
    weight = ref.weight() if ref.storage is None else ref.weight().detach()
    made = gate if isinstance(gate, nn.Module) else gate(weight)
    if not isinstance(made, nn.Module):
        raise MaskError(
            f"{ref.name}: the gate factory returned a {type(made).__name__}, expected a "
            "torch.nn.Module whose forward(weight) returns the mask."
        )
    transform = GateTransform(made, ref.name)
    # A trial, so that a gate that does not fit is refused now.
    with torch.no_grad(), keeping_random_state(weight.device), evaluating(made.modules()):
        transform.draw(weight)
    return transform


def _add_to_optimizer(optimizer: Optimizer, gates: Gates) -> None:
    if isinstance(optimizer, LBFGS):
        raise MaskError("optimizer: LBFGS cannot take more parameters. Make it after the gates.")
    known = {id(parameter) for parameter in parameters_of(optimizer)}
    named = {
        id(parameter): (f"{weight}.gate.{name}", parameter)
        for weight, gate in gates.items()
        for name, parameter in gate.named_parameters()
        if id(parameter) not in known
    }
    if not named:
        return
    first = optimizer.param_groups[0]
    pairs = list(named.values())
    optimizer.add_param_group(
        {"params": pairs if "param_names" in first else [p for _, p in pairs]}
    )
    if "initial_lr" in first:
        added = optimizer.param_groups.pop()
        for key in {"params", "param_names"} & added.keys():
            first[key] += added[key]
