"""`Units`: a model's channels, neurons and heads, and masks that drop some of them."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maskgrad.core.selection import Params, check_module, choose_params, param_refs, unwrapped
from maskgrad.errors import MaskError, warn
from maskgrad.pruning.arguments import checked_fraction, checked_int, density_of
from maskgrad.pruning.selecting import checked_scores
from maskgrad.pruning.units.choosing import Chooser, unit_scores
from maskgrad.pruning.units.grouping import Grouping
from maskgrad.pruning.units.running import ExampleInputs
from maskgrad.pruning.units.tracing import trace

# Enough to tell a million units apart.
_BISECTIONS = 21


@dataclass(frozen=True)
class UnitGroup:
    """Units that run through the same layers.

    Attributes:
        weights: The names of the weights that make them.
        size: How many they are.
        width: How many outputs of the first weight make one of them: more than 1 for heads.
        reason: Why they are left alone, or None if they can go.
    """

    weights: tuple[str, ...]
    size: int
    width: int
    reason: str | None


class Units:
    """The channels, neurons and attention heads of a model. Prints as a table of their groups.

    A unit is every slice that stands or falls with it: its rows in the layers that make it, their
    biases and normalisations, and its columns in the layers that read it.

    Args:
        model: It runs in `eval()`, and is left as it was.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments.
        exclude: Names or patterns of parameters to keep whole, with all the units that touch them.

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

    def __init__(
        self, model: nn.Module, example_inputs: ExampleInputs, exclude: Params = None
    ) -> None:
        check_module(model)
        refs = param_refs(model)
        excluded = [] if exclude is None else [ref.name for ref in choose_params(model, exclude)]
        graph, outputs = trace(model, example_inputs)
        for connection in graph.connections.values():
            connection.links = None  # As large as the masks, and of use to `shrink` alone.
        self._grouping = Grouping(graph, excluded)
        self._grouping.probe(model, example_inputs, outputs)
        self._shapes = {ref.name: ref.shape for ref in refs}
        self._devices = {ref.name: ref.parameter.device for ref in refs}
        # Scores may come from the same model inside DDP or `torch.compile`.
        self._names = {unwrapped(alias): ref.name for ref in refs for alias in ref.aliases}
        self.macs = graph.macs(self._shapes, graph.filled(True))
        free = {a.name for a in graph.axes.values() if self._grouping.is_free[a.labels].any()}
        self.params = [name for name in self._shapes if name in free]
        groups = []
        for units, reason in zip(self._grouping.groups, self._grouping.reasons, strict=True):
            weights = tuple(self._grouping.layers_of(units))
            rows = graph.connections[weights[0]].outputs
            width = int((rows == rows[torch.isin(rows, units)][0]).sum())
            groups.append(UnitGroup(weights, len(units), width, reason))
        groups += [UnitGroup((name,), 0, 0, reason) for name, reason in graph.untraced.items()]
        self.groups = [group for group in groups if group.reason is None]
        self.left_alone = [group for group in groups if group.reason is not None]

    def select(
        self,
        scores: Mapping[str, Tensor],
        sparsity: float | None = None,
        scope: str = "layer",
        multiple: int = 1,
        *,
        density: float | None = None,
        keep_macs: float | None = None,
        min_density: float = 0.0,
    ) -> dict[str, Tensor]:
        """Masks for `mg.prune(keep=...)`, under which the units that score lowest have no effect.

        A unit's score is the mean over its elements in `scores`. One that has none there stays.

        Args:
            scores: Tensors by name, such as any `mg.scores` function returns.
            sparsity: The fraction of the units to remove.
            scope: `"layer"` removes that fraction of each group, and `"global"` ranks all together.
            multiple: Each group keeps a multiple of this many units, or else all.
            density: Instead of `sparsity`, the fraction to keep.
            keep_macs: Instead of either, the fraction of the multiply-adds to keep, at most.
            min_density: Each group keeps at least this fraction, and always one unit.
        """
        if [sparsity, density, keep_macs].count(None) != 2:
            raise MaskError(
                f"select: got sparsity={sparsity}, density={density} and keep_macs={keep_macs}, "
                "expected exactly one of them."
            )
        if scope not in ("layer", "global"):
            raise MaskError(f"scope: got {scope!r}, expected 'layer' or 'global' for units.")
        graph = self._grouping.graph
        chooser = Chooser(
            self._grouping,
            unit_scores(graph, self._checked(scores)),
            checked_int(multiple, "multiple", 1),
            checked_fraction(min_density, "min_density"),
        )
        if keep_macs is not None:
            density = self._density_for(chooser, checked_fraction(keep_macs, "keep_macs"), scope)
        density = checked_fraction(density, "density") if sparsity is None else density_of(sparsity)
        kept = chooser.kept(density, scope)
        if density < 1 and chooser.kept(0, scope).all():
            warn(
                "select: no unit can go, so the masks keep everything. print(units) says why "
                "groups are left alone; the others need scores, and more units than multiple=."
            )
        masks, axes = {}, graph.axes_by_name()
        for name in self.params:
            mask = torch.ones(self._shapes[name], dtype=torch.bool, device=self._devices[name])
            for axis in axes[name]:
                mask &= axis.spread(kept).to(mask.device)
            masks[name] = mask
        return masks

    def __repr__(self) -> str:
        rows = [("units", "width", "made by", "left alone because" * bool(self.left_alone))]
        for group in (*self.groups, *self.left_alone):
            more = f" and {len(group.weights) - 1} more" * (len(group.weights) > 1)
            numbers = (f"{number:,}" if number else "" for number in (group.size, group.width))
            rows.append((next(numbers), next(numbers), group.weights[0] + more, group.reason or ""))
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{w:>{a}}   {x:>{b}}   {y:<{c}}   {z}".rstrip() for w, x, y, z in rows)

    def _checked(self, scores: object) -> dict[str, Tensor]:
        if not isinstance(scores, Mapping):
            raise MaskError(f"scores: got {reprlib.repr(scores)}, expected a dict of tensors.")
        checked = {}
        for key, given in scores.items():
            name = key if key in self._shapes else self._names.get(unwrapped(str(key)))
            if name is None:
                raise MaskError(f"scores: has {key!r}, expected names of the model's parameters.")
            checked[name] = tensor = checked_scores(key, given)
            if (name, 0) in self._grouping.graph.axes and tensor.shape != self._shapes[name]:
                raise MaskError(
                    f"{key}: its scores have shape {tuple(tensor.shape)}, expected "
                    f"{self._shapes[name]}. After mg.shrink, make new mg.Units and new scores."
                )
        return checked

    def _density_for(self, chooser: Chooser, fraction: float, scope: str) -> float:
        def share(density: float) -> float:
            kept = chooser.kept(density, scope)
            return self._grouping.graph.macs(self._shapes, kept) / max(self.macs, 1)

        if share(0) > fraction:
            raise MaskError(
                f"keep_macs: got {fraction}, expected at least {share(0):.3g}, which is left when "
                "each group is at its smallest. print(units) says which are left alone."
            )
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if share(middle) <= fraction else (low, middle)
        return 1.0 if fraction == 1 else low
