"""Sorting a graph's units into groups, and finding out which groups the model can do without."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from maskgrad.pruning.units.cutting import outline
from maskgrad.pruning.units.graph import UnitGraph, components
from maskgrad.pruning.units.resizing import trying
from maskgrad.pruning.units.running import ExampleInputs, run

# In place of infinite scores, so that they can be averaged.
LOWEST, HIGHEST = -1e40, 1e80


class Grouping:
    """The units of a graph, by the tensors that they run through.

    Attributes:
        family: For each unit, a number that it shares with those that run through the same tensors.
        is_free: Whether it may go.
        groups: The units of each set of families that a grouped convolution or a split ties.
        reasons: For each group, why it is left alone, or None.
        fixed_in_code: The groups without which the model did not run, by their place in `groups`.
    """

    def __init__(self, graph: UnitGraph, excluded: Iterable[str] = ()) -> None:
        self.graph = graph
        is_made, is_read = graph.filled(False), graph.filled(False)
        for connection in graph.connections.values():
            is_made[connection.outputs], is_read[connection.inputs] = True, True
        by_name = graph.axes_by_name()
        blocked = [
            *graph.blocked,
            *(
                (a.labels, f"{name} is excluded")
                for name in excluded
                for a in by_name.get(name, ())
            ),
            ((~is_read).nonzero(), "no layer reads them"),
        ]
        reason = graph.filled(-1)
        for number, (labels, _) in reversed(list(enumerate(blocked))):
            reason[labels] = number
        self.is_free = is_made & (reason < 0)
        self.family, count = self.is_free.long(), 2
        for axis in graph.axes.values():
            found, numbers = self.family[axis.labels].unique(return_inverse=True)
            self.family[axis.labels], count = numbers + count, count + len(found)
        tied = [self.family[parts[self.is_free[parts]]].unique() for parts in graph.balances]
        group = components(count, [torch.stack([t, t.roll(1)]) for t in tied])[self.family]
        units = is_made.nonzero().flatten()
        found, order = group[units].sort(stable=True)
        sizes = found.unique_consecutive(return_counts=True)[1].tolist()
        self.groups = sorted(units[order].split(sizes), key=lambda units: int(units[0]))
        self.reasons = [
            None if self.is_free[units[0]] else blocked[int(reason[units].min())][1]
            for units in self.groups
        ]
        self.fixed_in_code: list[int] = []

    def bundles(self, scores: Tensor) -> Tensor:
        """For each unit, a number that it shares with those that have to go when it does.

        Parts that must stay equally large lose their worst together, then their second worst.
        """
        bundle = torch.arange(self.graph.count, device="cpu")
        scores = scores.masked_fill(~self.is_free, HIGHEST)
        for parts in sorted(self.graph.balances, key=len, reverse=True):
            members = bundle[parts].sort(1).values
            ranked = members.gather(1, means(scores, bundle)[members].argsort(dim=1, stable=True))
            pairs = torch.stack([ranked, ranked[:1].expand_as(ranked)]).flatten(1)
            bundle = components(self.graph.count, [pairs])[bundle]
        return bundle

    def probe(self, model: nn.Module, example: ExampleInputs, outputs: list[Tensor]) -> None:
        """Run the model with a little less of each group, and leave those alone where it fails.

        A trace cannot tell a size that is read from a tensor from one that is written in the code.
        """
        bundle = self.bundles(self.graph.filled(0.0))
        is_fixed = self.graph.filled(False).index_fill_(0, bundle[~self.is_free], True)
        spare = {}
        for number, units in enumerate(self.groups):
            if self.reasons[number] is None:
                options = bundle[units][~is_fixed[bundle[units]]]
                families = self.family[units]
                if (
                    not len(options)
                    or not torch.isin(families, families[bundle[units] != options[0]]).all()
                ):
                    continue
                spare[number] = int(options[0])
        pending = [list(spare)] if spare else []
        while pending:
            numbers = pending.pop()
            kept = ~torch.isin(bundle, bundle.new_tensor([spare[number] for number in numbers]))
            problem = _failure(model, example, outputs, self.graph, kept)
            if problem and len(numbers) > 1:
                pending += [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]
            elif problem:
                self.reasons[numbers[0]] = f"the model's code fixes their number ({problem})"
                self.is_free[self.groups[numbers[0]]] = False
                self.fixed_in_code.append(numbers[0])

    def layers_of(self, units: Tensor) -> list[str]:
        """The weights that make these units."""
        is_member = self.graph.filled(False).index_fill_(0, units, True)
        return [name for name, c in self.graph.connections.items() if is_member[c.outputs].any()]


def means(values: Tensor, numbers: Tensor) -> Tensor:
    """The mean of the values that have each number."""
    return torch.zeros_like(values).scatter_reduce_(0, numbers, values, "mean", include_self=False)


def _failure(
    model: nn.Module, example: ExampleInputs, outputs: list[Tensor], graph: UnitGraph, kept: Tensor
) -> str | None:
    try:
        with trying(model, outline(model, graph, kept)):
            shapes = [output.shape for output in run(model, example)]
    except Exception as error:
        return str(error).partition("\n")[0][:100] or type(error).__name__
    return None if shapes == [output.shape for output in outputs] else "an output changes its shape"
