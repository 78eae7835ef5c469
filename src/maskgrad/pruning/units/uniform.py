"""Which groups have to keep the same fraction, so that a config can express their sizes."""

import re
from collections.abc import Iterable
from fractions import Fraction

import torch
from torch import nn

from maskgrad.core.running import ExampleInputs
from maskgrad.pruning.units import configs
from maskgrad.pruning.units.cutting import smaller
from maskgrad.pruning.units.graph import parents_of
from maskgrad.pruning.units.grouping import Group, Grouping
from maskgrad.pruning.units.pretrained import fit_configs

# A config may refuse some sizes, such as a number of heads that does not divide the hidden size.
_TRIALS = 6


def common_fractions(groups: Iterable[Group]) -> list[Fraction]:
    """The fractions above zero that each of the groups can keep, in rising order."""
    options = [{Fraction(n, len(group.units)) for n in group.counts() if n} for group in groups]
    return sorted(set.intersection(*options))


def uniform_sets(model: nn.Module, example: ExampleInputs, grouping: Grouping) -> list[list[Group]]:
    """Sort the groups into sets that depend on the same entries of a config.

    A group of a model with a config is in no set if no entry changes it. Elsewhere, the groups of
    layers that differ only in their numbers form a set.
    """
    owners = configs.models_in(model)
    by_name: dict[tuple[str, int], list[Group]] = {}
    for group, axes in zip(grouping.groups, grouping.axes_of_groups(), strict=True):
        places = {"", *(path for axis in axes for path in parents_of(axis.name))}
        if group.reason is None and not places & owners.keys():
            by_name.setdefault((re.sub(r"\d+", "", axes[0].name), len(group.units)), []).append(
                group
            )
    found = list(by_name.values())
    pending = _merged([s for item in owners.items() for s in _groups_by_entry(*item, grouping)])
    while pending:
        entries = pending.pop()
        groups = [group for group in grouping.groups if any(group in each for each in entries)]
        if _can_shrink(model, example, grouping, groups):
            found.append(groups)
        else:
            # Without the hidden size, say, the neurons may still have an entry to themselves.
            widest = max(map(len, entries))
            pending += _merged([each for each in entries if len(each) < widest])
    return sorted(found, key=lambda groups: int(groups[0].units[0]))


def _groups_by_entry(path: str, model: nn.Module, grouping: Grouping) -> list[set[Group]]:
    """For each entry that changes nothing but free units, their groups."""
    numbers, prefix = grouping.numbers().where(grouping.is_free, -1), f"{path}.".lstrip(".")
    names = {
        name: configs.plain_name(name.removeprefix(prefix))
        for name, _ in grouping.graph.axes
        if name.startswith(prefix)
    }
    on_axis: dict[configs.Measure, set[Group]] = {
        (names[name], place): {
            grouping.groups[n] for n in numbers[axis.labels].unique().tolist() if n >= 0
        }
        for (name, place), axis in grouping.graph.axes.items()
        if name in names
    }
    # A tied tensor has its labels under one name, and a buffer that is computed may have none.
    known = {configs.plain_name(name) for name, _ in model.named_parameters()}
    found = []
    values = configs.spelled_out(model, configs.values_of(model))
    for powers in configs.dependence(model, values).values():
        sets = [on_axis.get(m, set()) for m in powers if m[1] is not None and m[0] in known]
        if sets and all(sets):
            found.append(set().union(*sets))
    return found


def _merged(entries: list[set[Group]]) -> list[list[set[Group]]]:
    """Gather the entries that have a group in common, directly or through others."""
    gathered: list[list[set[Group]]] = []
    for entry in entries:
        apart = [others for others in gathered if not any(entry & each for each in others)]
        joined = [each for others in gathered if others not in apart for each in others]
        gathered = [*apart, [*joined, entry]]
    return gathered


def _can_shrink(
    model: nn.Module, example: ExampleInputs, grouping: Grouping, groups: list[Group]
) -> bool:
    graph = grouping.graph
    scores = torch.zeros(graph.count, device="cpu")
    fractions = sorted(common_fractions(groups)[:-1], key=lambda fraction: abs(2 * fraction - 1))
    for fraction in fractions[:_TRIALS]:
        dropped = [group.ranked(scores)[int(fraction * len(group.units)) :] for group in groups]
        kept = grouping.with_keys(~graph.among(dropped))
        if fit_configs(model, smaller(model, graph, kept), example):
            return True
    return False
