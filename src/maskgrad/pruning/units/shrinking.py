"""`shrink`: removing the units that have no effect."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from maskgrad.core.computed import transforms_of
from maskgrad.core.distributed import replica_groups
from maskgrad.core.masks import Bounds, Limit, Model, check_optimizer, masks_of, uninterrupted
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import ParamRef, Shape, check_module, param_refs
from maskgrad.errors import MaskError
from maskgrad.pruning.units.cutting import axes_to_cut, cut
from maskgrad.pruning.units.graph import TensorAxis
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.planning import ShrinkPlanner
from maskgrad.pruning.units.pretrained import fit_configs
from maskgrad.pruning.units.replacements import RemovedBranch
from maskgrad.pruning.units.resizing import Constraints, Resize, constraints_of, place_of, resize
from maskgrad.pruning.units.tracing import trace

# For an old parameter, the new one and its state in the optimizer.
_Successors: TypeAlias = dict[Tensor, tuple[Tensor, dict[str, object]]]
_STALE = (
    "by mg.shrink after this optimizer was made. Pass the optimizer to mg.shrink as optimizer=, or "
    "make a new one."
)


def shrink(
    model: Model,
    example_inputs: ExampleInputs,
    optimizer: Optimizer | None = None,
    zeros: bool = False,
) -> Model:
    """Remove every unit that the masks keep from affecting the output, in place. Returns `model`.

    The outputs in `eval()` are compared before and after. If they differ by more than rounding,
    this raises and changes nothing. What remains keeps its masks and bounds. A residual branch
    with no unit left is removed, and so is a block with no branch left, after which the later
    blocks are numbered again. A model of transformers or diffusers gets a config with its new
    sizes; if there is none, its `save_pretrained` raises.

    Args:
        model: A module with pruned elements.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        optimizer: Gets the new parameters, with its state cut along. Any other optimizer raises at
            its next step.
        zeros: Count plain zeros as pruned, as after baking gates.

    >>> import torch, maskgrad as mg
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> model = mg.prune(model, {"0.weight": mg.at[:5]})
    >>> mg.shrink(model, torch.randn(1, 4))[0]
    Linear(in_features=4, out_features=3, bias=True)
    """
    check_module(model)
    check_optimizer(optimizer)
    refs = {ref.name: ref for ref in param_refs(model)}
    _check_plain(model, list(refs.values()))
    graph, outputs = trace(model, example_inputs, zeros)
    with torch.inference_mode(False), torch.no_grad():
        planner = ShrinkPlanner(model, example_inputs, outputs, Grouping(graph))
        kept, change = planner.plan()
        if not (change.tensors or change.children):
            planner.warn_of_kept_units()
            return model
        axes, successors = axes_to_cut(graph, kept), _stand_in_biases(change)
        for name, ref in refs.items():
            if (place := place_of(model, name)) in change.tensors:
                own = axes.get(name, [])
                new = _as_parameter(ref, change, own, kept, change.tensors[place])
                change.tensors[place] = new
                if optimizer is not None:
                    successors[ref.parameter] = new, _cut_state(optimizer, ref, own, kept)
    if isinstance(optimizer, LBFGS):
        raise _optimizer_error(optimizer, "its history")
    fit_configs(model, change, example_inputs)
    # Before any write, since a warning may be set to raise.
    planner.warn_of_kept_units()
    with uninterrupted():
        resize(model, change, _STALE)
        if optimizer is not None:
            gone = {ref.parameter for ref in refs.values()} - set(model.parameters())
            _hand_over(optimizer, successors, gone)
    return model


def _stand_in_biases(change: Resize) -> _Successors:
    """In an optimizer, the bias that is left of a branch succeeds the branch's last parameter."""
    return {
        list(parent.get_submodule(key).parameters())[-1]: (child.bias, {})
        for parent, children in change.children.items()
        for key, child in children.items()
        if isinstance(child, RemovedBranch) and child.bias is not None
        if child not in parent.children()
    }


def _check_plain(model: nn.Module, refs: list[ParamRef]) -> None:
    if replica_groups(model):
        raise MaskError(
            "model: DistributedDataParallel would not see the new parameters. Shrink the bare "
            "model on each rank, and wrap it afterwards."
        )
    for ref in refs:
        if any(name in transforms_of(module) for module, name in ref.readers):
            raise MaskError(
                f"{ref.name}: is gated, packed or inside mg.masked, expected a plain weight. Call "
                "mg.unpack(model); or for gates mg.bake(model), and then shrink with zeros=True."
            )


def _as_parameter(
    ref: ParamRef, change: Resize, axes: list[TensorAxis], kept: Tensor, values: Tensor
) -> nn.Parameter:
    """Make the new parameter, with the gradient, and add its masks and bounds to the change."""
    old, masks = ref.parameter, masks_of(ref)
    new = nn.Parameter(values, old.requires_grad or bool(masks and masks.turned_off_grad))
    if old.grad is not None:
        new.grad = cut(old.grad, axes, kept)
    if constraints := constraints_of(ref):
        cut_like = partial(cut, axes=axes, kept=kept)
        change.constraints[new] = _cut_constraints(constraints, cut_like, tuple(new.shape))
    return new


def _cut_constraints(
    constraints: Constraints, cut_like: Callable[[Tensor], Tensor], shape: Shape
) -> Constraints:
    masks, bounds, statistics = constraints
    masks = replace(masks, frozen=cut_like(masks.frozen), pruned=cut_like(masks.pruned))
    if bounds:
        sides = [side.dense(bounds.shape) for side in (bounds.min, bounds.max)]
        # Whole, since each group of a convolution loses other columns.
        cuts = [cut_like(s.expand(bounds.shape)) if isinstance(s, Tensor) else s for s in sides]
        bounds = Bounds(shape, *map(Limit, cuts))
    return Constraints(masks, bounds, None if statistics is None else cut_like(statistics))


def _cut_state(
    optimizer: Optimizer, ref: ParamRef, axes: list[TensorAxis], kept: Tensor
) -> dict[str, object]:
    state, shape = dict(optimizer.state.get(ref.parameter, {})), ref.parameter.shape
    for key, value in state.items():
        if isinstance(value, Tensor) and value.ndim == len(shape):
            is_plain = type(value) is Tensor and (value.is_floating_point() or value.is_complex())
            if is_plain and all(n in (1, size) for n, size in zip(value.shape, shape, strict=True)):
                state[key] = cut(value, axes, kept)
                continue
        is_single = value.numel() == 1 if isinstance(value, Tensor) else True
        if not is_single or isinstance(value, list | tuple | dict):
            raise _optimizer_error(optimizer, f"{ref.name}'s {key!r}")
    return state


def _optimizer_error(optimizer: Optimizer, what: str) -> MaskError:
    return MaskError(
        f"optimizer: {type(optimizer).__name__} keeps {what} in a form that cannot be cut with the "
        "parameter. Leave out optimizer=, and make a new one afterwards."
    )


def _hand_over(optimizer: Optimizer, new: _Successors, gone: set[Tensor]) -> None:
    """Put the new parameters in the places of the old, and drop those of removed modules."""
    for group in optimizer.param_groups:
        for place, old in reversed(list(enumerate(group["params"]))):
            if old in gone:
                optimizer.state.pop(old, None)
            if old in new:
                group["params"][place], state = new[old]
                if state:
                    optimizer.state[group["params"][place]] = state
            elif old in gone:
                for key in {"params", "param_names"} & group.keys():
                    del group[key][place]
