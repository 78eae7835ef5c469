"""Finding out by trial which groups the model can do without.

A trace cannot tell a size that is read from a tensor from one that is written in the code. So the
model runs with a few units less in each group, and is compared with the model masked in that way.
"""

import random
import re

import torch
from torch import Tensor, nn

from maskgrad.core.running import ExampleInputs
from maskgrad.pruning.units.comparing import problem_with, run, tolerance_of
from maskgrad.pruning.units.cutting import masked, smaller
from maskgrad.pruning.units.grouping import Group, Grouping
from maskgrad.pruning.units.resizing import trying
from maskgrad.pruning.units.skipping import active_skip


class Prober:
    """Runs the trials.

    Args:
        outputs: Those of the model as it is.
        by_value: Compare the outputs' values, and not only their shapes.
    """

    def __init__(
        self,
        model: nn.Module,
        example: ExampleInputs,
        outputs: list[Tensor],
        grouping: Grouping,
        by_value: bool,
    ) -> None:
        self._model, self._example, self._outputs = model, example, outputs
        self._grouping, self._by_value = grouping, by_value
        self._dropped: dict[Group, Tensor] = {}
        # The first units go, which moves all others. Before them go those that are gone already.
        self._scores = torch.arange(grouping.graph.count, device="cpu")
        for path, mixer in grouping.graph.mixers.items():
            if (skip := active_skip(model.get_submodule(path))) and skip.gone is not None:
                self._scores[mixer.labels[skip.gone]] = -1
        # Other amounts in each layer, which shows sizes that several layers take from one place.
        self._random = random.Random(0)

    def leave_fixed_alone(self, groups: list[Group]) -> list[Group]:
        """Leave alone those of the groups whose number the code fixes, and return them."""
        grouping = self._grouping
        names = {
            group: re.sub(r"\d+", "", axes[0].name)
            for group, axes in zip(grouping.groups, grouping.axes_of_groups(), strict=True)
        }
        groups = sorted(filter(self._choose_units, groups), key=names.__getitem__)
        problems = self._problems(groups, names) if groups else {}
        for kinds in (("heads", "width"), ("width",)):
            self._try_together([g for g in problems if g.kind in kinds and not g.is_grid], problems)
        for group, problem in problems.items():
            grouping.leave_alone(group, f"the model's code fixes their number ({problem})")
        return list(problems)

    def _choose_units(self, group: Group) -> bool:
        if counts := [count for count in group.counts()[-4:-1] if count]:
            self._dropped[group] = group.ranked(self._scores)[self._random.choice(counts) :]
        return bool(counts)

    def _problems(self, groups: list[Group], names: dict[Group, str]) -> dict[Group, str]:
        """Find the groups that fail, by bisection."""
        problem = self._problem(groups)
        if problem is None or len(groups) == 1:
            return {groups[0]: problem} if problem else {}
        # Layers of one name run the same code, and a trial for each would take quadratic time.
        is_one_kind = len(groups) > 3 and names[groups[0]] == names[groups[-1]]
        if is_one_kind and self._problem(groups[:1]) and self._problem(groups[-1:]):
            return dict.fromkeys(groups, problem)
        middle = len(groups) // 2
        return self._problems(groups[:middle], names) | self._problems(groups[middle:], names)

    def _try_together(self, tied: list[Group], problems: dict[Group, str]) -> None:
        """Merge groups that can shrink in proportion, as under `head_dim = width // heads`."""
        if len(tied) < 2:
            return
        units = torch.cat([group.units for group in tied]).sort().values
        merged = Group(units, [part for group in tied for part in group.parts], "width")
        if self._choose_units(merged) and not self._problem([merged]):
            groups = self._grouping.groups
            groups[groups.index(min(tied, key=groups.index))] = merged
            groups[:] = [group for group in groups if group not in tied]
            for group in tied:
                del problems[group]

    def _problem(self, groups: list[Group]) -> str | None:
        model, graph = self._model, self._grouping.graph
        kept = self._grouping.with_keys(~graph.among([self._dropped[group] for group in groups]))
        expected, tolerance = self._outputs, None
        if self._by_value:
            try:
                with trying(model, masked(model, graph, kept)):
                    expected = run(model, self._example)
            except Exception as error:
                return str(error).partition("\n")[0][:100]
            tolerance = tolerance_of(model, expected)
        return problem_with(model, self._example, smaller(model, graph, kept), expected, tolerance)
