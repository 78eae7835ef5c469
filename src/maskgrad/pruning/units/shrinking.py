"""`shrink`: removing the units that have no effect."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from maskgrad.core.computed import transforms_of
from maskgrad.core.distributed import replica_groups
from maskgrad.core.masks import Bounds, Limit, Model, check_optimizer, masks_of, uninterrupted
from maskgrad.core.selection import ParamRef, Shape, check_module, param_refs
from maskgrad.errors import MaskError, warn
from maskgrad.pruning.units.configs import matching_configs
from maskgrad.pruning.units.cutting import axes_to_cut, cut, outline
from maskgrad.pruning.units.dead import units_to_keep
from maskgrad.pruning.units.graph import TensorAxis, UnitGraph, by_group
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.resizing import (
    Constraints,
    Resize,
    constraints_of,
    resize,
    tensors_of,
    trying,
)
from maskgrad.pruning.units.running import ExampleInputs, run
from maskgrad.pruning.units.tracing import trace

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
    this raises and changes nothing. What remains keeps its masks and bounds.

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
    grouping = Grouping(graph)
    kept = hoped = units_to_keep(model, grouping, grouping.is_free)
    if kept.all():
        return model
    grouping.probe(model, example_inputs, outputs)
    if grouping.fixed_in_code:
        kept = units_to_keep(model, grouping, grouping.is_free)
    axes = axes_to_cut(graph, kept)
    with torch.inference_mode(False), torch.no_grad():
        change = _smaller(model, refs, graph, kept)
        states = {
            name: _cut_state(optimizer, refs[name], axes.get(name, []), kept)
            for name in change.tensors
            if optimizer is not None and name in refs
        }
    _check_same_function(model, example_inputs, change, outputs)
    shapes = {name: tuple(tensor.shape) for name, tensor in change.tensors.items()}
    configs, without_config = matching_configs(model, shapes)
    change.attributes.update(configs)
    # Before any write, since a warning may be set to raise.
    for number in grouping.fixed_in_code:
        if not hoped[units := grouping.groups[number]].all():
            name = grouping.layers_of(units)[0]
            warn(f"{name}: keeps its dead units, because {grouping.reasons[number]}.")
    for name in without_config:
        warn(
            f"{name}: its config cannot express the new sizes, so from_pretrained would not read "
            "what save_pretrained writes. Use mg.save, and mg.load into a full-size model."
        )
    with uninterrupted():
        resize(model, change, _STALE)
        if optimizer is not None:
            new = {refs[name].parameter: (change.tensors[name], s) for name, s in states.items()}
            _hand_over(optimizer, new)
    return model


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


def _smaller(model: nn.Module, refs: dict[str, ParamRef], graph: UnitGraph, kept: Tensor) -> Resize:
    tensors, axes = tensors_of(model), axes_to_cut(graph, kept)
    biases = _folded_biases(tensors, graph, kept)
    change = Resize(attributes=outline(model, graph, kept).attributes)
    for name in {**axes, **biases}:
        old, own = tensors[name], axes.get(name, [])
        new = change.tensors[name] = cut(biases.get(name, old), own, kept)
        if name not in refs:
            continue
        masks = masks_of(refs[name])
        flag = old.requires_grad or bool(masks and masks.turned_off_grad)
        new = change.tensors[name] = nn.Parameter(new, flag)
        if old.grad is not None:
            new.grad = cut(old.grad, own, kept)
        if constraints := constraints_of(refs[name]):
            smaller = partial(cut, axes=own, kept=kept)
            change.constraints[name] = _cut_constraints(constraints, smaller, tuple(new.shape))
    return change


def _cut_constraints(
    constraints: Constraints, smaller: Callable[[Tensor], Tensor], shape: Shape
) -> Constraints:
    masks, bounds, statistics = constraints
    masks = replace(masks, frozen=smaller(masks.frozen), pruned=smaller(masks.pruned))
    if bounds:
        sides = [side.dense(bounds.shape) for side in (bounds.min, bounds.max)]
        # Whole, since each group of a convolution loses other columns.
        cuts = [smaller(s.expand(bounds.shape)) if isinstance(s, Tensor) else s for s in sides]
        bounds = Bounds(shape, *map(Limit, cuts))
    return Constraints(masks, bounds, None if statistics is None else smaller(statistics))


def _folded_biases(tensors: dict[str, Tensor], graph: UnitGraph, kept: Tensor) -> dict[str, Tensor]:
    """Each bias that takes up the constants of removed inputs, at its full size."""
    biases = {}
    for connection in graph.connections.values():
        constants = connection.constants.nan_to_num() * ~kept[connection.inputs]
        if connection.bias and constants.any():
            bias, weight = tensors[connection.bias], tensors[connection.weight].cpu()
            grouped = by_group(weight, len(constants), connection.is_transposed)
            shift = (grouped.sum(3, dtype=torch.float64) @ constants[..., None]).flatten()
            if shift[kept[connection.outputs.flatten()]].any():
                biases[connection.bias] = (bias.cpu().double() + shift).to(bias)
    return biases


def _check_same_function(
    model: nn.Module, example: ExampleInputs, change: Resize, expected: list[Tensor]
) -> None:
    remedy = (
        "so nothing was removed. Its forward does something with these units that a trace cannot "
        "see, such as reading their number. Find the layer with mg.Units(exclude=...)."
    )
    name = type(model).__name__
    try:
        with trying(model, change):
            found = run(model, example)
    except Exception as error:
        raise MaskError(f"{name}: fails without its dead units ({error}), {remedy}") from error
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        raise MaskError(f"{name}: has outputs of other shapes without its dead units, {remedy}")
    tensors = [t for t in (*expected, *change.tensors.values()) if t.is_floating_point()]
    # Accelerators may multiply float32 with the ten bits of float16.
    dtypes = {torch.half if t.dtype == torch.float and not t.is_cpu else t.dtype for t in tensors}
    tolerance = max((torch.finfo(dtype).eps ** 0.5 for dtype in dtypes), default=0)
    for new, old in zip(found, expected, strict=True):
        is_rounded = old.numel() and (old.is_floating_point() or old.is_complex())
        scale = float(old.abs().nan_to_num(0, 0, 0).max()) if is_rounded else 0
        if not torch.allclose(new, old, rtol=0, atol=tolerance * scale, equal_nan=True):
            raise MaskError(
                f"{name}: its output changes by {float((new * 1.0 - old * 1.0).abs().max()):.3g} "
                f"without its dead units, expected at most {tolerance * scale:.3g}, {remedy}"
            )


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
    if isinstance(optimizer, LBFGS):
        raise _optimizer_error(optimizer, "its history")
    return state


def _optimizer_error(optimizer: Optimizer, what: str) -> MaskError:
    return MaskError(
        f"optimizer: {type(optimizer).__name__} keeps {what} in a form that cannot be cut with the "
        "parameter. Leave out optimizer=, and make a new one afterwards."
    )


def _hand_over(optimizer: Optimizer, new: dict[Tensor, tuple[Tensor, dict[str, object]]]) -> None:
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if old in new:
                group["params"][place], state = new[old]
                optimizer.state.pop(old, None)
                if state:
                    optimizer.state[group["params"][place]] = state
