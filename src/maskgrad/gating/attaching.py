"""Adding and removing gates, summing their penalties, and fixing their draws."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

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
from maskgrad.core.running import fork_rng
from maskgrad.core.selection import (
    Owner,
    ParamRef,
    Params,
    broadcasts,
    check_module,
    choose_params,
    param_refs,
    unwrapped,
)
from maskgrad.errors import MaskError
from maskgrad.gating.blocks import Block
from maskgrad.gating.gate_transform import FixedDraw, GateTransform
from maskgrad.gating.unit_gates import HasUnits, Sites, UnitGates, choose_groups
from maskgrad.interop import adapt_enclosing_models

# These would take a gate among their children for one of their items.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

GateFactory: TypeAlias = Callable[[Tensor], nn.Module] | nn.Module
NewGates: TypeAlias = tuple[Mapping[str, tuple[nn.Module, ParamRef]], Mapping[ParamRef, nn.Module]]
"""Each gate by name, with the weight beside which it is stored; and what masks each weight."""


class Gates(Mapping[str, nn.Module]):
    """What `add_gates` returns: each gate, by the name of its weight or group of units."""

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
    units: HasUnits | None = None,
) -> Gates:
    """Multiply weights by learned masks, until `remove_gates` or `bake`.

    A gate is a module with `forward(weight) -> mask`, and optionally `penalty()`. The gate of
    `fc.weight` becomes the submodule `fc.gate_of_weight`. A tied weight has one gate, stored under
    its first name. On a sparse layer, the gate gets the 1-D `values`.

    Args:
        model: The module to gate, in place.
        gate: A function or class that makes a gate from a weight; or a gate, for a single weight.
        params: Names or patterns; by default, the weights of linear, convolution, recurrent and
            attention layers.
        exclude: Names or patterns to leave out of those.
        optimizer: Gets the gates' parameters as a new group, or in its first group if a
            learning-rate scheduler has already counted the groups.
        units: Gate the units of these groups, such as heads, instead of single weights. Each group
            gets one gate, made from and called with a 1-D tensor of ones, one for each unit. It
            multiplies the weights that read the units, and a random gate is drawn for each of
            them. `params` and `exclude` then name groups.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(4, 2)
    >>> gates = mg.add_gates(layer, lambda weight: mg.gates.TopK(weight, density=0.25))
    >>> list(layer.state_dict()), int(layer.weight.count_nonzero())
    (['weight', 'bias', 'gate_of_weight.scores', 'gate_of_weight.kept'], 2)
    """
    check_module(model)
    check_optimizer(optimizer)
    replicated = replica_groups(model)
    with torch.inference_mode(False):
        if units is None:
            named, gated = _gate_weights(model, gate, params, exclude, replicated)
        else:
            named, gated = _gate_units(
                model, gate, choose_groups(units, params, exclude), replicated
            )
        transforms = {ref: _checked_transform(each, ref) for ref, each in gated.items()}
    places: dict[Owner, nn.Module] = {}
    for made, ref in named.values():
        places[_place_for(ref, places)] = made
    gates = Gates({name: made for name, (made, _) in named.items()})
    with uninterrupted():
        if optimizer is not None:
            _add_to_optimizer(optimizer, gates)
        for (host, name), made in places.items():
            _torch.own_children(host)[name] = made.train(host.training)
        for ref, transform in transforms.items():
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
    gates = dict.fromkeys(gate for each in _gate_transforms(model) for gate in each.submodules)
    methods = [getattr(gate, "penalty", None) for gate in gates]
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


def _gate_weights(
    model: nn.Module, gate: GateFactory, params: Params, exclude: Params, replicated: Container[int]
) -> NewGates:
    refs = choose_params(model, params, exclude)
    _check_factory(gate, len(refs), "weight")
    for ref in refs:
        _check_gateable(ref, replicated)
    gated = {ref: _make_gate(gate, _weight_of(ref), ref.name) for ref in refs}
    return {ref.name: (made, ref) for ref, made in gated.items()}, gated


def _gate_units(
    model: nn.Module, gate: GateFactory, sites: Sites, replicated: Container[int]
) -> NewGates:
    _check_factory(gate, len(sites), "group")
    refs = {unwrapped(alias): ref for ref in param_refs(model) for alias in ref.aliases}
    named, gated = {}, defaultdict[ParamRef, UnitGates](UnitGates)
    for group, (size, readers) in sites.items():
        for name, units in readers.items():
            ref = refs.get(unwrapped(name))
            if ref is None or not broadcasts(units.shape, ref.mask_shape):
                raise MaskError(
                    f"units: has {name} with another shape than the model, or the model lacks it. "
                    "Make mg.Units from this model as it is now."
                )
            _check_gateable(ref, replicated)
            if group not in named:
                named[group] = _make_gate(gate, ref.parameter.new_ones(size), group), ref
            gated[ref].add(named[group][0], size, units.to(ref.mask_device))
    return named, gated


def _check_factory(gate: GateFactory, count: int, kind: str) -> None:
    if not callable(gate) or (isinstance(gate, nn.Module) and count != 1):
        raise MaskError(
            f"gate: got a {type(gate).__name__} for {count} {kind}s, expected a function or class "
            f"that makes one gate per {kind}. A ready gate needs params= to name one {kind}."
        )


def _check_gateable(ref: ParamRef, replicated: Container[int]) -> None:
    ref.check_computable()
    transforms = [
        transform
        for module, name in ref.readers
        for transform in transforms_of(module).get(name, ())
    ]
    if any(isinstance(transform, GateTransform) for transform in transforms):
        problem = "has a gate already. Call mg.remove_gates or mg.bake first."
    elif id(ref.parameter) in replicated or is_sharded(ref.parameter):
        problem = "is distributed already, so ranks would not share its gate. Add gates first."
    else:
        return
    raise MaskError(f"{ref.name}: {problem}")


def _place_for(ref: ParamRef, taken: Container[Owner]) -> Owner:
    """The module that takes the gate as a child, and the child's name."""
    owner, name = ref.readers[0]
    for path, host in owner.named_modules():
        # Not `weight_gate`, which tools that match names by prefix would take for the weight.
        child = f"gate_of_{'parent_' * len(path.split('.')) if path else ''}{name}"
        while (host, child) in taken:
            child += "_too"  # The weight reads several groups of units.
        if not isinstance(host, _CONTAINERS) and not hasattr(host, child):
            return host, child
    raise MaskError(f"{ref.name}: its module has no room for a child named gate_of_{name}.")


def _weight_of(ref: ParamRef) -> Tensor:
    return ref.weight() if ref.storage is None else ref.weight().detach()


def _make_gate(gate: GateFactory, weight: Tensor, name: str) -> nn.Module:
    made = gate if isinstance(gate, nn.Module) else gate(weight)
    if not isinstance(made, nn.Module):
        raise MaskError(
            f"{name}: the gate factory returned a {type(made).__name__}, expected a "
            "torch.nn.Module whose forward(weight) returns the mask."
        )
    return made


def _checked_transform(gate: nn.Module, ref: ParamRef) -> GateTransform:
    """Call the gate once, so that one that does not fit is refused before the model changes."""
    transform, weight = GateTransform(gate, ref.name), _weight_of(ref)
    with torch.no_grad(), fork_rng([weight.device]), evaluating(gate.modules()):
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
