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
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import ParamRef, Shape, check_module, param_refs
from maskgrad.errors import MaskError, warn
from maskgrad.pruning.units import depth
from maskgrad.pruning.units.comparing import problem_with, tolerance_of
from maskgrad.pruning.units.cutting import axes_to_cut, cut, smaller
from maskgrad.pruning.units.dead import units_to_keep
from maskgrad.pruning.units.graph import TensorAxis, UnitGraph, by_group
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.pretrained import fit_configs, fit_depth
from maskgrad.pruning.units.probing import Prober
from maskgrad.pruning.units.replacements import RemovedBranch
from maskgrad.pruning.units.resizing import Constraints, Resize, constraints_of, place_of, resize
from maskgrad.pruning.units.skipping import active_skip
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
        planner = _Planner(model, example_inputs, outputs, Grouping(graph))
        kept, change = planner.plan()
        if not (change.tensors or change.children):
            planner.warn_of_kept_units()
            return model
        axes, new = axes_to_cut(graph, kept), {}
        for name, ref in refs.items():
            if (place := place_of(model, name)) in change.tensors:
                parameter = _as_parameter(
                    ref, change, axes.get(name, []), kept, change.tensors[place]
                )
                change.tensors[place] = parameter
                if optimizer is not None:
                    state = _cut_state(optimizer, ref, axes.get(name, []), kept)
                    new[ref.parameter] = parameter, state
    for parent, children in change.children.items():
        for key, child in children.items():
            # The bias of a branch's stand-in takes the place of the branch's last parameter.
            old = getattr(parent, key, None)
            if isinstance(child, RemovedBranch) and child.bias is not None and old is not child:
                new[list(old.parameters())[-1]] = child.bias, {}
    if isinstance(optimizer, LBFGS):
        raise _optimizer_error(optimizer, "its history")
    fit_configs(model, change, example_inputs)
    # Before any write, since a warning may be set to raise.
    planner.warn_of_kept_units()
    with uninterrupted():
        resize(model, change, _STALE)
        if optimizer is not None:
            gone = {ref.parameter for ref in refs.values()} - set(model.parameters())
            _hand_over(optimizer, new, gone)
    return model


class _Planner:
    """Finds the largest change that leaves the outputs as they are."""

    def __init__(
        self, model: nn.Module, example: ExampleInputs, outputs: list[Tensor], grouping: Grouping
    ) -> None:
        self._model, self._example, self._outputs = model, example, outputs
        self._grouping, self._graph = grouping, grouping.graph
        self._tolerance = tolerance_of(model, outputs)
        self._warnings: list[str] = []

    def plan(self) -> tuple[Tensor, Resize]:
        """Return the units that stay, and the change. Raises if there is none."""
        live = units_to_keep(self._model, self._grouping, may_be_empty=self._graph.filled(True))
        self._note_unmarked_norms()
        candidates = depth.removable_modules(self._model, self._graph, live)
        kept, change, problem = self._attempt(candidates)
        if problem and candidates:
            kept, change, problem = self._attempt([])
        elif not problem:
            return kept, change
        if problem:
            self._leave_fixed_groups_alone(live)
            kept, change, problem = self._attempt([])
        if problem:
            raise MaskError(
                f"{type(self._model).__name__}: differs without its dead units ({problem}), "
                "so nothing was removed. Its forward does something with these units that a trace "
                "cannot see, such as reading their number. Choose them with mg.Units, which tries "
                "each group out."
            )
        removed: list[str] = []
        for path in candidates:
            if not depth.is_inside(path, set(removed)):
                *result, problem = self._attempt([*removed, path])
                if not problem:
                    (kept, change), removed = result, [*removed, path]  # type: ignore[assignment]
        return kept, change

    def warn_of_kept_units(self) -> None:
        for message in self._warnings:
            warn(message)

    def _attempt(self, modules: list[str]) -> tuple[Tensor, Resize, str | None]:
        """Cut the dead units and remove these modules. Returns what stays, and what goes wrong."""
        model, graph, paths = self._model, self._graph, depth.outermost(modules)
        outside = [a.labels for a in graph.axes.values() if not depth.is_inside(a.name, {*paths})]
        kept = units_to_keep(model, self._grouping, may_be_empty=~graph.among(outside))
        change = smaller(model, graph, kept)
        axes = axes_to_cut(graph, kept)
        for name, bias in _folded_biases(model, graph, kept).items():
            change.tensors[place_of(model, name)] = cut(bias, axes.get(name, []), kept)
        try:
            depth.remove(model, graph, kept, paths, change)
        except ValueError as error:
            return kept, change, str(error)
        if not (change.tensors or change.children):
            return kept, change, None
        if not fit_depth(model, change):
            return kept, change, "its config lists each layer"
        return (
            kept,
            change,
            problem_with(model, self._example, change, self._outputs, self._tolerance),
        )

    def _leave_fixed_groups_alone(self, live: Tensor) -> None:
        grouping = self._grouping
        prober = Prober(self._model, self._example, self._outputs, grouping, by_value=False)
        fixed = prober.leave_fixed_alone([g for g in grouping.groups if not live[g.units].all()])
        for group, axes in zip(grouping.groups, grouping.axes_of_groups(), strict=True):
            if group in fixed:
                name = next(axis.name for axis in axes if axis.role == "makes")
                self._warnings.append(f"{name}: keeps its dead units, because {group.reason}.")

    def _note_unmarked_norms(self) -> None:
        """Find channels that are pruned throughout, in a norm that was not told to skip them."""
        graph = self._graph
        unmarked = {
            path: mixer
            for path, mixer in graph.mixers.items()
            if not active_skip(self._model.get_submodule(path))
        }
        is_read = graph.among(
            [
                c.inputs if c.links is None else c.inputs[c.links.any(1)]
                for c in graph.connections.values()
            ]
        )
        for path, mixer in unmarked.items():
            is_dead = self._grouping.is_free[mixer.labels] & ~is_read[mixer.labels]
            if mixer.axis is not None and is_dead.any() and is_read[mixer.labels].any():
                self._warnings.append(
                    f"{path}: keeps the channels that no layer reads, because they count in its "
                    "statistics. Pass the masks of units.select to mg.prune as they are, which "
                    "tells the norms to skip them."
                )
                return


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


def _folded_biases(model: nn.Module, graph: UnitGraph, kept: Tensor) -> dict[str, Tensor]:
    """Each bias that takes up the constants of removed inputs, at its full size."""
    biases = {}
    for connection in graph.connections.values():
        constants = connection.constants.nan_to_num() * ~kept[connection.inputs]
        if connection.bias and constants.any():
            bias = getattr(*place_of(model, connection.bias))
            weight = model.get_parameter(connection.weight).cpu()
            grouped = by_group(weight, len(constants), connection.is_transposed)
            shift = (grouped.sum(3, dtype=torch.float64) @ constants[..., None]).flatten()
            if shift[kept[connection.outputs.flatten()]].any():
                biases[connection.bias] = (bias.cpu().double() + shift).to(bias)
    return biases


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


def _hand_over(
    optimizer: Optimizer, new: dict[Tensor, tuple[Tensor, dict[str, object]]], gone: set[Tensor]
) -> None:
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
