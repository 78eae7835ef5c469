"""`how="shrink"`: whole heads, neurons and channels go, and the modules get smaller."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from maskgrad.compression.allocation import Choices, Plan
from maskgrad.compression.curves import unit_errors
from maskgrad.compression.form import Form, cheapest, pruned
from maskgrad.compression.measuring import LayerStatistics
from maskgrad.compression.trials import Trial, unit_trial
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import choose_params
from maskgrad.errors import MaskError
from maskgrad.pruning import UnitGroup, Units, shrink, uses_of

# Dense kernels work on this many channels at a time, and waste what is left of the last lot.
_MULTIPLE = 8
# The hidden size is cut only if the other units cannot go this far below the wanted work.
_HEADROOM = 0.75


class Shrinking(Form):
    """Prunes the units that `mg.Units` finds, by what their loss costs the layers that read them.

    Args:
        model: The original.
        example: Its inputs.
        exclude: The names of the parameters to keep whole.
        wanted: About which fraction of the work is to stay.
        uniform: Whether to keep to sizes that the model's config can express.
    """

    def __init__(
        self,
        model: nn.Module,
        example: ExampleInputs,
        exclude: list[str],
        wanted: float,
        uniform: bool,
    ) -> None:
        self._units, self._example = Units(model, example, exclude or None), example
        refs = choose_params(model, None)
        self._shapes = {ref.name: ref.shape for ref in refs if ref.name not in exclude}
        self._inputs = {
            ref.name: uses[0].layout.axes.inputs
            for ref, uses in uses_of(model, refs).items()
            if len({use.layout for use in uses}) == 1
        }
        groups = [g for g in self._units.groups if self._readers(g) and len(g.counts) > 1]
        tied = self._units.uniform_sets() if uniform else [[group] for group in groups]
        # Each part is some groups that keep one fraction.
        self._parts = {part[0].name: part for part in tied if all(g in groups for g in part)}
        self._scores = {g.name: torch.zeros(g.size, dtype=torch.float64) for g in groups}
        self._errors: dict[str, dict[str, Tensor]] = {}  # By weight, and then by group.
        self._mean_errors = dict.fromkeys(self._scores, 0.0)
        # Errors in the hidden size pass through every norm, which the measurements do not see.
        narrow = {name for name, part in self._parts.items() if part[0].kind == "width"}
        others = {name: least for name, least in self.smallest().items() if name not in narrow}
        if self.macs(others) <= _HEADROOM * wanted * self.macs({}):
            self._parts = {name: self._parts[name] for name in others}
        if not self._parts:
            raise MaskError(
                f"model: has no heads, neurons or channels that can go{' uniformly' * uniform}. "
                "print(mg.Units(model, batch)) says why. how='sparse' may serve instead."
            )

    def leave_whole(self, costs: Mapping[str, float], allowance: float) -> None:
        for name in cheapest({name: self._cost(name, costs) for name in self._parts}, allowance):
            del self._parts[name]
        self._groups = [group for part in self._parts.values() for group in part]
        read = {name for group in self._groups for name in self._readers(group)}
        self.refitted = [name for name in self._inputs if name in read]

    def _readers(self, group: UnitGroup) -> list[str]:
        return [
            part.param
            for part in group.slices
            if part.role == "reads" and self._inputs.get(part.param) == part.axis
        ]

    def _fractions(self, name: str) -> list[float]:
        """List the fractions that all groups of a part can keep, in falling order."""
        options = []
        for group in self._parts[name]:
            is_wide = group.size * group.width >= 8 * _MULTIPLE
            counts = [n for n in group.counts if not (is_wide and n * group.width % _MULTIPLE)]
            options.append({n / group.size for n in (counts if len(counts) > 2 else group.counts)})
        common = set.intersection(*options) | {1.0}
        # Emptying all groups of a uniform part would leave no block at all.
        return sorted(common - ({0.0} if len(options) > 1 else set()), reverse=True)

    def add(self, statistics: LayerStatistics) -> Trial:
        name, layout = statistics.ref.name, statistics.layout
        groups = [group for group in self._groups if name in self._readers(group)]
        inputs, start = layout.shape[layout.axes.inputs], 0
        labels = torch.full((layout.count, inputs), -1, device="cpu")
        for group in groups:
            for part in group.slices:
                if (part.param, part.axis, part.role) == (name, layout.axes.inputs, "reads"):
                    own = labels.view(-1, part.blocks * inputs)
                    own[:, part.indices] = part.units + start
            start += group.size
            self._mean_errors[group.name] += statistics.mean_error
        labels = labels.repeat(1, layout.features // inputs)
        errors = unit_errors(statistics, labels, start)
        by_group = errors.split([group.size for group in groups])
        self._errors[name] = {g.name: own for g, own in zip(groups, by_group, strict=True)}
        return unit_trial(statistics, labels, errors)

    def scale_errors(self, factors: Mapping[str, float]) -> None:
        for name, by_group in self._errors.items():
            for group, errors in by_group.items():
                self._scores[group] += factors[name] * errors

    def choices(self, costs: Mapping[str, float], is_time: bool) -> dict[str, Choices]:
        found = {}
        for name, part in self._parts.items():
            fractions = self._fractions(name)
            errors, cost = torch.zeros(len(fractions), dtype=torch.float64), self._cost(name, costs)
            for group in part:
                scores = self._scores[group.name].sort().values
                lost = torch.cat([scores.new_zeros(1), scores.cumsum(0)])
                # An emptied branch also loses its bias.
                lost[-1] += self._mean_errors[group.name]
                errors += lost[[round((1 - fraction) * group.size) for fraction in fractions]]
            found[name] = Choices(fractions, errors.tolist(), [cost * f for f in fractions])
        return found

    def _cost(self, name: str, costs: Mapping[str, float]) -> float:
        """Return what a part costs: its share of each weight that it runs through."""
        cost = 0.0
        for group in self._parts[name]:
            for part in group.slices:
                if part.param in self._shapes:
                    size = part.blocks * self._shapes[part.param][part.axis]
                    cost += costs.get(part.param, 0) * len(part.indices.unique()) / size
        return cost

    def smallest(self) -> Plan:
        return {name: self._fractions(name)[-1] for name in self._parts}

    def _chosen(self, plan: Plan) -> dict[str, Tensor]:
        return {
            group.name: self._units.best(group, self._scores[group.name], round(kept * group.size))
            for name, kept in plan.items()
            for group in self._parts[name]
            if kept < 1
        }

    def macs(self, plan: Plan) -> int:
        return self._units.macs_of(self._chosen(plan))

    def kept(self, plan: Plan) -> dict[str, float]:
        masks = self._units.masks(self._chosen(plan))
        return {
            name: int(masks[name].count_nonzero()) / math.prod(shape) if name in masks else 1.0
            for name, shape in self._shapes.items()
        }

    def masks(self, plan: Plan) -> tuple[Mapping[str, Tensor], dict[str, float]]:
        masks = self._units.masks(self._chosen(plan))
        for name in [name for name, mask in masks.items() if mask.all()]:
            del masks[name]
        return masks, {
            name: 1.0 for name in self.refitted if name not in masks or masks[name].any()
        }

    def finish(self, model: nn.Module, example: ExampleInputs) -> None:
        shrink(model, example)

    def for_timing(self, model: nn.Module, plan: Plan | None) -> nn.Module:
        if plan is not None:
            model = shrink(pruned(copy.deepcopy(model), self.masks(plan)[0]), self._example)
        return model
