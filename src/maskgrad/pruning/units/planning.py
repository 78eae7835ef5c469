"""Chooses what `shrink` removes: as much as leaves the outputs as they are."""

import torch
from torch import Tensor, nn

from maskgrad.core.running import ExampleInputs
from maskgrad.errors import MaskError, warn
from maskgrad.pruning.units import depth
from maskgrad.pruning.units.comparing import problem_with, tolerance_of
from maskgrad.pruning.units.cutting import axes_to_cut, cut, smaller
from maskgrad.pruning.units.dead import units_to_keep
from maskgrad.pruning.units.graph import UnitGraph, by_group
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.pretrained import fit_depth
from maskgrad.pruning.units.probing import Prober
from maskgrad.pruning.units.resizing import Resize, place_of
from maskgrad.pruning.units.skipping import active_skip


class ShrinkPlanner:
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
        if not problem:
            return kept, change
        # Get the units right with all modules in place, and then remove those one at a time.
        if candidates:
            kept, change, problem = self._attempt([])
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
                fewer, larger_change, problem = self._attempt([*removed, path])
                if not problem:
                    kept, change, removed = fewer, larger_change, [*removed, path]
        return kept, change

    def warn_of_kept_units(self) -> None:
        """Say which dead units the plan has to keep."""
        for message in self._warnings:
            warn(message)

    def _attempt(self, modules: list[str]) -> tuple[Tensor, Resize, str | None]:
        """Cut the dead units and remove these modules. Returns what stays, and what goes wrong."""
        model, graph, paths = self._model, self._graph, depth.outermost(modules)
        gone = set(paths)
        outside = [a.labels for a in graph.axes.values() if not depth.is_inside(a.name, gone)]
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
        problem = problem_with(model, self._example, change, self._outputs, self._tolerance)
        return kept, change, problem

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
        is_read = self._graph.filled(False)
        for each in self._graph.connections.values():
            is_read[each.inputs if each.links is None else each.inputs[each.links.any(1)]] = True
        for path, mixer in self._graph.mixers.items():
            norm, labels = self._model.get_submodule(path), mixer.labels
            if mixer.axis is None or active_skip(norm) or not is_read[labels].any():
                continue
            is_zero = next(norm.parameters()).flatten().cpu() == 0
            if (is_zero & self._grouping.is_free[labels] & ~is_read[labels]).any():
                self._warnings.append(
                    f"{path}: keeps the channels that no layer reads, because they count in its "
                    "statistics. Pass the masks of units.select to mg.prune as they are, which "
                    "tells the norms to skip them."
                )
                return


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
