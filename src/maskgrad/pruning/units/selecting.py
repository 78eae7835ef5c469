"""`Units`: a model's channels, neurons and heads, and masks that drop some of them."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import get_args

import torch
from torch import Tensor, nn

from maskgrad.core.masks import mask_state, masks_of
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import Params, check_module, choose_params, param_refs, unwrapped
from maskgrad.errors import MaskError
from maskgrad.pruning.arguments import checked_fraction, checked_int, density_of
from maskgrad.pruning.selecting import checked_scores
from maskgrad.pruning.units.choosing import HIGHEST, LOWEST, Chooser, mean_scores, ranking_of
from maskgrad.pruning.units.cutting import mask_of, skips_for, smaller
from maskgrad.pruning.units.depth import empty_blocks
from maskgrad.pruning.units.graph import Kind, parents_of
from maskgrad.pruning.units.grouping import Group, Grouping
from maskgrad.pruning.units.handles import UnitGroup, UnitMasks, channels_in_unit, describe
from maskgrad.pruning.units.pretrained import fit_configs
from maskgrad.pruning.units.probing import Prober
from maskgrad.pruning.units.skipping import Skip
from maskgrad.pruning.units.tracing import trace
from maskgrad.pruning.units.uniform import UniformSet, uniform_sets

# Enough to tell a million units apart.
_BISECTIONS = 21
# How far `uniform=True` goes below a size that the config refuses.
_STEPS_DOWN = 32
ByGroup = Mapping[str, Tensor] | Mapping[UnitGroup, Tensor]


class Units:
    """The channels, neurons, heads and experts of a model. Prints as a table of their groups.

    A unit is every slice that stays or goes with it: its rows in the layers that make it, their
    biases and normalisations, and its columns in the layers that read it.

    Args:
        model: It runs in `eval()`, and is left as it was.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        exclude: Names or patterns of parameters to keep whole, with all the units that touch them.
        kinds: The kinds of groups that may lose units, if not all; see `UnitGroup.kind`.

    Attributes:
        groups: Those that can be pruned, in the order in which the model makes them.
        left_alone: The others, each with its reason.
        params: The names of the parameters that `select` gives masks for.
        macs: The multiply-adds of the dense model on the example.

    >>> import torch, maskgrad as mg
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> units = mg.Units(model, torch.randn(1, 4))
    >>> units
    units   width   made by    left alone because
        8       1   0.weight
        2       1   2.weight   they are outputs of the model
    >>> keep = units.select(mg.scores.magnitude(model), sparsity=0.75)
    >>> {name: int(mask.sum()) for name, mask in keep.items()}
    {'0.weight': 8, '0.bias': 2, '2.weight': 4}
    """

    # For `uniform=True`, which tries configs out.
    _traced: tuple[nn.Module, ExampleInputs] | None = None
    _uniform_sets: list[UniformSet] | None = None

    def __init__(
        self,
        model: nn.Module,
        example_inputs: ExampleInputs,
        exclude: Params = None,
        *,
        kinds: Collection[Kind] | None = None,
    ) -> None:
        check_module(model)
        kinds = get_args(Kind) if kinds is None else [kinds] if isinstance(kinds, str) else kinds  # type: ignore[list-item]
        if not (isinstance(kinds, Collection) and all(kind in get_args(Kind) for kind in kinds)):
            raise MaskError(f"kinds: got {reprlib.repr(kinds)}, expected some of {get_args(Kind)}.")
        refs = param_refs(model)
        excluded = set() if exclude is None else {ref.name for ref in choose_params(model, exclude)}
        graph, outputs = trace(model, example_inputs)
        for connection in graph.connections.values():
            connection.links = None  # As large as the masks, and of use to `shrink` alone.
        axes = [axis for axis in graph.axes.values() if axis.name in excluded]
        grouping = Grouping(graph, [(axis.labels, f"{axis.name} is excluded") for axis in axes])
        for group in grouping.groups:
            if group.reason is None and group.kind not in kinds:
                grouping.leave_alone(group, f"{group.kind!r} is not among kinds=")
            elif group.reason is None and len(group.counts()) == 1:
                grouping.leave_alone(group, "they are as few as their layers allow")
        free = [group for group in grouping.groups if group.reason is None]
        Prober(model, example_inputs, outputs, grouping, by_value=True).leave_fixed_alone(free)
        self._traced = model, example_inputs
        self._shapes = {ref.name: ref.shape for ref in refs}
        self._devices = {ref.name: ref.parameter.device for ref in refs}
        # Scores may come from the same model inside DDP or `torch.compile`.
        self._names = {unwrapped(alias): ref.name for ref in refs for alias in ref.aliases}
        self._describe(grouping, excluded | {ref.name for ref in refs if len(ref.owners) > 1})

    def _describe(self, grouping: Grouping, needed: set[str]) -> None:
        """Set the attributes. The parameters in `needed` may not go with a branch or block."""
        graph, self._grouping = grouping.graph, grouping
        self.macs = graph.macs(self._shapes, graph.filled(True))
        described = describe(grouping, self._shapes)
        self._members = {
            d.name: g for d, g in zip(described, grouping.groups, strict=True) if not d.reason
        }
        self.groups = [group for group in described if group.reason is None]
        self.left_alone = [group for group in described if group.reason is not None]
        self.left_alone += [
            UnitGroup((n,), 0, 0, reason, n) for n, reason in graph.untraced.items()
        ]
        branches = [group.units for group in self._members.values() if not group.least]
        fewest = ~graph.among(branches)
        self._blocks: dict[str, list[str]] = {path: [] for path in empty_blocks(graph, fewest)}
        for name in self._shapes:
            for path in filter(self._blocks.__contains__, parents_of(name)):
                self._blocks[path].append(name)
        self._blocks = {
            path: names for path, names in self._blocks.items() if needed.isdisjoint(names)
        }
        self._biases = {
            connection.bias: connection.inputs
            for connection in graph.connections.values()
            if connection.bias in self._shapes
            and connection.bias not in needed
            and not fewest[connection.inputs].any()
        }
        names = {axis.name for axis in graph.axes.values() if grouping.is_free[axis.labels].any()}
        names = names.union(filter(None, self._biases), *self._blocks.values())
        self.params = [name for name in self._shapes if name in names]

    def select(
        self,
        scores: ByGroup,
        sparsity: float | None = None,
        scope: str = "layer",
        multiple: int = 1,
        *,
        density: float | None = None,
        keep_macs: float | None = None,
        min_density: float = 0.0,
        uniform: bool = False,
    ) -> dict[str, Tensor]:
        """Masks for `mg.prune(keep=...)`, under which the units that score lowest have no effect.

        Pass the result on as it is: it also tells norms and routers which units to skip.

        Args:
            scores: Tensors by name, such as any `mg.scores` function returns; a unit then scores
                the mean of its elements. Or by group or its name, one score for each unit. A unit
                without any score stays.
            sparsity: The fraction of the units to remove.
            scope: `"layer"` removes that fraction of each group. `"global"` ranks all together,
                and may take all units of a residual branch.
            multiple: Each group keeps a multiple of this many channels, or else all.
            density: Instead of `sparsity`, the fraction to keep.
            keep_macs: Instead of either, the fraction of the multiply-adds to keep, at most. All
                experts stay then, since a token visits as many of them either way.
            min_density: Each group keeps at least this fraction.
            uniform: Choose sizes that the config of a transformers or diffusers model can express,
                so that `save_pretrained` works. In other models, layers that differ only in their
                numbers keep equally many.
        """
        if [sparsity, density, keep_macs].count(None) != 2:
            raise MaskError(
                f"select: got sparsity={sparsity}, density={density} and keep_macs={keep_macs}, "
                "expected exactly one of them."
            )
        if scope not in ("layer", "global"):
            raise MaskError(f"scope: got {scope!r}, expected 'layer' or 'global' for units.")
        multiple = checked_int(multiple, "multiple", 1)
        floor = checked_fraction(min_density, "min_density")
        if keep_macs is not None:
            fraction = checked_fraction(keep_macs, "keep_macs")
        else:
            fraction = (
                checked_fraction(density, "density") if sparsity is None else density_of(sparsity)
            )
        by_unit = self._by_unit(scores)
        channels = {self._members[group.name]: channels_in_unit(group) for group in self.groups}
        rankings = []
        for groups, allowed in self._sets() if uniform else [UniformSet([g]) for g in channels]:
            if keep_macs is None or any(group.kind != "experts" for group in groups):
                # A multiple of channels says nothing about experts.
                sizes = {g: multiple if g.kind == "experts" else channels[g] for g in groups}
                may_be_empty = scope == "global" and not uniform
                rankings.append(ranking_of(sizes, by_unit, multiple, floor, may_be_empty, allowed))
        if fraction < 1 and not any(rankings):
            raise MaskError(
                f"select: no unit can go{' in a way that the config can express' * uniform}. "
                "print(units) says why groups are left alone; the others need scores, and more "
                "channels than multiple= and min_density= ask for."
            )
        chooser = Chooser(self._grouping, list(filter(None, rankings)), by_unit)
        if keep_macs is not None:
            fraction = self._density_for(lambda d: chooser.kept(chooser.counts(d, scope)), fraction)
        counts = chooser.counts(fraction, scope)
        return self._masks(self._fitting(chooser, counts) if uniform else chooser.kept(counts))

    def unit_scores(self, scores: ByGroup) -> dict[str, Tensor]:
        """The score by which `select` ranks each unit, by the name of its group."""
        by_unit = self._by_unit(scores)
        by_unit = by_unit.masked_fill(by_unit >= HIGHEST, torch.inf).masked_fill(
            by_unit <= LOWEST, -torch.inf
        )
        return {name: by_unit[group.units] for name, group in self._members.items()}

    def best(self, group: UnitGroup | str, scores: Tensor, count: int) -> Tensor:
        """For each unit of a group, whether it is among the best `count` that can stay together."""
        members = self._member(group)
        if count not in (counts := members.counts()):
            raise MaskError(f"count: got {count!r}, expected one of {reprlib.repr(counts)}.")
        order = members.ranked(self._by_unit({getattr(group, "name", group): scores}))
        return torch.isin(members.units, order[:count])

    def masks(self, keep: ByGroup) -> dict[str, Tensor]:
        """Masks like those of `select`, from a bool for each unit of some groups: whether it stays.

        A residual branch without units also loses its bias. A block without branches is skipped.
        """
        return self._masks(self._kept(keep))

    def macs_of(self, keep: ByGroup) -> int:
        """The multiply-adds that are left if these units of some groups stay."""
        return self._grouping.graph.macs(self._shapes, self._kept(keep))

    def uniform_sets(self) -> list[list[UnitGroup]]:
        """The groups that keep one fraction together under `uniform=True`. Others stay whole."""
        described = {self._members[group.name]: group for group in self.groups}
        return [[described[group] for group in groups] for groups, _ in self._sets()]

    def gate_sites(self) -> dict[str, tuple[int, dict[str, Tensor]]]:
        """Where `mg.add_gates(units=...)` applies the gates of each group.

        Returns:
            By the group's name, its size and the weights that read its units. Each has a tensor
            that broadcasts to it and holds each element's unit, or -1.
        """
        graph, sites = self._grouping.graph, {}
        for group in self.groups:
            places = graph.filled(-1)
            places[self._members[group.name].units] = torch.arange(group.size, device="cpu")
            parts = [part for part in group.slices if part.role == "reads"]
            if group.kind == "experts":
                parts = [part for part in group.slices if part.param.endswith("down_proj")]
            sites[group.name] = (
                group.size,
                {part.param: graph.axes[part.param, part.axis].spread(places) for part in parts},
            )
        return sites

    def after_prune(self, model: nn.Module) -> None:
        """Tell the model's norms, routers and blocks which units its present masks drop whole."""
        graph = self._grouping.graph
        if not (graph.mixers or self._blocks):
            return
        refs = {self._names.get(unwrapped(ref.name)): ref for ref in param_refs(model)}
        kept = ~self._grouping.is_free
        for axis in graph.axes.values():
            if ref := refs.get(axis.name):
                is_live = axis.sums(~mask_state(ref).pruned) > 0 if masks_of(ref) else ...
                kept[axis.labels[is_live]] = True
        UnitMasks({}, self._skips(kept)).after_prune(model)

    def __repr__(self) -> str:
        rows = [("units", "width", "made by", "left alone because" * bool(self.left_alone))]
        for group in (*self.groups, *self.left_alone):
            more = f" and {len(group.weights) - 1} more" * (len(group.weights) > 1)
            numbers = (f"{number:,}" if number else "" for number in (group.size, group.width))
            rows.append((next(numbers), next(numbers), group.weights[0] + more, group.reason or ""))
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{w:>{a}}   {x:>{b}}   {y:<{c}}   {z}".rstrip() for w, x, y, z in rows)

    def _member(self, key: object) -> Group:
        name = key.name if isinstance(key, UnitGroup) else key
        if not isinstance(name, str) or name not in self._members:
            raise MaskError(
                f"group: got {reprlib.repr(name)}, expected one of units.groups or its name."
            )
        return self._members[name]

    def _by_unit(self, scores: object) -> Tensor:
        """Check scores of either form, and return one for each unit of the graph."""
        if not isinstance(scores, Mapping):
            raise MaskError(f"scores: got {reprlib.repr(scores)}, expected a dict of tensors.")
        graph, elements, given_units = self._grouping.graph, {}, {}
        for key, given in scores.items():
            key = key.name if isinstance(key, UnitGroup) else key
            name = key if key in self._shapes else self._names.get(unwrapped(str(key)))
            if name is None and key not in self._members:
                raise MaskError(
                    f"scores: has {key!r}, expected names of the model's parameters or groups."
                )
            tensor = checked_scores(key, given)
            if key in self._members and tensor.ndim == 1:
                given_units[self._members[key]], expected = (
                    tensor,
                    tuple(self._members[key].units.shape),
                )
            else:
                elements[name], expected = tensor, self._shapes.get(name or "", ())
                expected = expected if name in self.params or name is None else tensor.shape
            if tensor.shape != expected:
                raise MaskError(
                    f"{key}: its scores have shape {tuple(tensor.shape)}, expected {expected}. "
                    "After mg.shrink, make new mg.Units and new scores."
                )
        by_unit = mean_scores(
            graph, {name: elements[name] for name in self.params if name in elements}
        )
        for group, tensor in given_units.items():
            by_unit[group.units] = tensor.detach().cpu().double().clamp(LOWEST, HIGHEST)
        return by_unit

    def _kept(self, keep: ByGroup) -> Tensor:
        if not isinstance(keep, Mapping):
            raise MaskError(
                f"keep: got {reprlib.repr(keep)}, expected a dict of bool tensors by group."
            )
        kept = self._grouping.graph.filled(True)
        for key, stays in keep.items():
            group, name = self._member(key), getattr(key, "name", key)
            if not (
                isinstance(stays, Tensor)
                and (stays.dtype, stays.shape) == (torch.bool, group.units.shape)
            ):
                raise MaskError(
                    f"{name}: got {reprlib.repr(stays)}, expected {len(group.units)} bools."
                )
            kept[group.units] = stays.cpu()
            if not group.allows(kept):
                raise MaskError(
                    f"{name}: cannot keep just these {int(stays.sum())} units, expected "
                    f"one of its counts, with the same share of each of {len(group.parts)} parts. "
                    "units.best gives such a choice."
                )
        return self._grouping.with_keys(kept)

    def _masks(self, kept: Tensor) -> UnitMasks:
        axes, skips = self._grouping.graph.axes_by_name(), self._skips(kept)
        whole = {name for name, inputs in self._biases.items() if not kept[inputs].any()}
        whole = whole.union(*(names for path, names in self._blocks.items() if path in skips))
        masks = {}
        for name in self.params:
            shape, device = self._shapes[name], self._devices[name]
            if name in whole or name not in axes:
                masks[name] = torch.full(shape, name not in whole, device=device)
            else:
                masks[name] = mask_of(axes[name], kept, device)
        return UnitMasks(masks, skips)

    def _skips(self, kept: Tensor) -> dict[str, Skip]:
        graph = self._grouping.graph
        blocks = filter(self._blocks.__contains__, empty_blocks(graph, kept))
        return skips_for(graph, kept) | {path: Skip() for path in blocks}

    def _model_and_example(self) -> tuple[nn.Module, ExampleInputs]:
        if self._traced is None or self._shapes != {
            r.name: r.shape for r in param_refs(self._traced[0])
        }:
            raise MaskError("uniform: needs the model as it was traced. Make new mg.Units.")
        return self._traced

    def _sets(self) -> list[UniformSet]:
        if self._uniform_sets is None:
            self._uniform_sets = uniform_sets(*self._model_and_example(), self._grouping)
        return self._uniform_sets

    def _fitting(self, chooser: Chooser, counts: list[int]) -> Tensor:
        """The units that stay at these counts, or at the nearest lower ones that a config takes."""
        model, example = self._model_and_example()
        for other in chooser.alternatives(counts, _STEPS_DOWN):
            kept = chooser.kept(other)
            if fit_configs(model, smaller(model, self._grouping.graph, kept), example):
                return kept
        raise MaskError(
            "uniform: the config takes no sizes near these. Try another target, or multiple=8."
        )

    def _density_for(self, kept_at: Callable[[float], Tensor], fraction: float) -> float:
        def share(density: float) -> float:
            return self._grouping.graph.macs(self._shapes, kept_at(density)) / max(self.macs, 1)

        if fraction == 1:
            return 1.0
        if share(0) > fraction:
            raise MaskError(
                f"keep_macs: got {fraction}, expected at least {share(0):.3g}, which is left when "
                "each group is at its smallest. print(units) says which are left alone."
            )
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if share(middle) <= fraction else (low, middle)
        return low
