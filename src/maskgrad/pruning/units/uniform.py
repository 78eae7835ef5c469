"""Which groups have to keep the same fraction, so that a config can express their sizes."""

import re
from fractions import Fraction
from typing import NamedTuple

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


class UniformSet(NamedTuple):
    """Groups that all keep one of `fractions`, or any that they can if that is None."""

    groups: list[Group]
    fractions: set[Fraction] | None = None


class _Setting(NamedTuple):
    """The value of an entry of a config, and the groups whose sizes depend on it."""

    value: float
    groups: set[Group]


def uniform_sets(model: nn.Module, example: ExampleInputs, grouping: Grouping) -> list[UniformSet]:
    """Sort the groups into sets that depend on the same entries of a config.

    A group of a model with a config is in no set if no entry changes it. Elsewhere, the groups of
    layers that differ only in their numbers form a set.
    """
    owners = configs.models_in(model)
    by_name: dict[tuple[str, int], list[Group]] = {}
    for group, axes in zip(grouping.groups, grouping.axes_of_groups(), strict=True):
        places = {"", *(path for axis in axes for path in parents_of(axis.name))}
        if group.reason is None and not places & owners.keys():
            key = re.sub(r"\d+", "", axes[0].name), len(group.units)
            by_name.setdefault(key, []).append(group)
    found = [UniformSet(groups) for groups in by_name.values()]
    pending = _merged([each for item in owners.items() for each in _settings(*item, grouping)])
    while pending:
        settings = pending.pop()
        groups = [g for g in grouping.groups if any(g in each.groups for each in settings)]
        fractions = set.intersection(*(_fractions(group, settings) for group in groups))
        if _can_shrink(model, example, grouping, groups, fractions):
            found.append(UniformSet(groups, fractions))
        else:
            # Without the hidden size, say, the neurons may still have an entry to themselves.
            widest = max(len(each.groups) for each in settings)
            pending += _merged([each for each in settings if len(each.groups) < widest])
    return sorted(found, key=lambda each: int(each.groups[0].units[0]))


def _settings(path: str, model: nn.Module, grouping: Grouping) -> list[_Setting]:
    """List the entries of the model's config that change nothing but free units."""
    numbers, prefix = grouping.numbers().where(grouping.is_free, -1), f"{path}.".lstrip(".")
    on_axis: dict[configs.Measure, set[Group]] = {}
    for (name, place), axis in grouping.graph.axes.items():
        if name.startswith(prefix):
            groups = {grouping.groups[n] for n in numbers[axis.labels].unique().tolist() if n >= 0}
            on_axis[configs.plain_name(name.removeprefix(prefix)), place] = groups
    # A tied tensor has its labels under one name, and a buffer that is computed may have none.
    known = {configs.plain_name(name) for name, _ in model.named_parameters()}
    found = []
    values = configs.spelled_out(model, configs.values_of(model))
    for entry, powers in configs.dependence(model, values).items():
        sets = [on_axis.get(m, set()) for m in powers if m[1] is not None and m[0] in known]
        if sets and all(sets):
            found.append(_Setting(configs.value_at(values, entry), set().union(*sets)))
    return found


def _merged(settings: list[_Setting]) -> list[list[_Setting]]:
    """Gather the settings that have a group in common, directly or through others."""
    gathered: list[list[_Setting]] = []
    for new in settings:
        apart = [part for part in gathered if not any(new.groups & each.groups for each in part)]
        joined = [each for part in gathered if part not in apart for each in part]
        gathered = [*apart, [*joined, new]]
    return gathered


def _fractions(group: Group, settings: list[_Setting]) -> set[Fraction]:
    """The fractions that the group can keep and that one of its config entries can be scaled by."""
    values = [each.value for each in settings if group in each.groups]
    return {
        fraction
        for fraction in (Fraction(count, len(group.units)) for count in group.counts() if count)
        if any(isinstance(value, float) or value % fraction.denominator == 0 for value in values)
    }


def _can_shrink(
    model: nn.Module,
    example: ExampleInputs,
    grouping: Grouping,
    groups: list[Group],
    fractions: set[Fraction],
) -> bool:
    graph = grouping.graph
    scores = torch.zeros(graph.count, device="cpu")
    for fraction in sorted(fractions - {1}, key=lambda f: (abs(2 * f - 1), f))[:_TRIALS]:
        dropped = [group.ranked(scores)[int(fraction * len(group.units)) :] for group in groups]
        kept = grouping.with_keys(~graph.among(dropped))
        if fit_configs(model, smaller(model, graph, kept), example):
            return True
    return False
