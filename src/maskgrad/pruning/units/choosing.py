"""From the scores of elements to the units that stay."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from maskgrad.pruning.budgets import least_count
from maskgrad.pruning.units.graph import UnitGraph
from maskgrad.pruning.units.grouping import Group, Grouping

# In place of infinite scores, so that they can be averaged.
LOWEST, HIGHEST = -1e40, 1e80


def mean_scores(graph: UnitGraph, scores: Mapping[str, Tensor]) -> Tensor:
    """The mean score of each unit's elements, to which a pruned one adds nothing.

    A unit with only pruned elements ranks last. One without any score ranks first, as does one with
    an infinite score.
    """
    sums, sizes, live = graph.filled(0.0), graph.filled(0.0), graph.filled(0.0)
    for axis in graph.axes.values():
        # Both axes of a depthwise weight have the same units.
        is_repeated = axis.role == "carries" and len(axis.labels) > 1 and len(axis.shape) > 2
        if (tensor := scores.get(axis.name)) is not None and not is_repeated:
            is_live, labels = tensor > -math.inf, axis.labels.flatten()
            values = tensor.where(is_live, 0).to(torch.promote_types(tensor.dtype, torch.float32))
            sums.index_add_(0, labels, axis.sums(values).flatten().double())
            live.index_add_(0, labels, axis.sums(is_live).flatten().double())
            sizes.index_add_(0, labels, sums.new_full(labels.shape, tensor.numel() / len(labels)))
    is_pruned = (live == 0) & (sizes > 0)
    for keys, queries in graph.shared_keys:
        for total in (sums, sizes, live):
            total[queries] += total[keys, None] / queries.shape[1]
    means = (sums / sizes).where((live > 0) & ~is_pruned, LOWEST)
    return means.where((sizes > 0) & sums.isfinite(), HIGHEST)


@dataclass
class Ranking:
    """The units of one or more groups, best first.

    Attributes:
        counts: How many of them may stay, in rising order.
        held: How many stay whatever their scores. The fraction to remove is taken of the others.
    """

    units: Tensor
    counts: Tensor
    held: int


def ranking_of(
    groups: Mapping[Group, int],
    scores: Tensor,
    multiple: int,
    floor: float,
    may_be_empty: bool,
    allowed: set[Fraction] | None,
) -> Ranking | None:
    """Rank groups that keep one fraction together, or return None if they have to stay whole.

    Args:
        groups: Each with the number of channels in one of its units.
        floor: The least fraction that may stay.
        allowed: The fractions that may stay, if not all that the groups can keep.
    """
    orders, options = [], [] if allowed is None else [allowed]
    for group, channels in groups.items():
        orders.append(order := group.ranked(scores))
        is_held = (scores[order] > -LOWEST).nonzero()
        last_held = int(is_held[-1]) + 1 if len(is_held) else 0
        least = max(last_held, least_count(floor, len(order)), not may_be_empty)
        counts = [n for n in group.counts() if n >= least and n * channels % multiple == 0]
        # Groups that go together may all stay whole, whatever their sizes are multiples of.
        counts += [len(order)] * (len(groups) > 1)
        options.append({Fraction(count, len(order)) for count in counts})
    fractions = sorted(set.intersection(*options))
    if not fractions or fractions[0] == 1:
        return None
    steps = []
    for order in orders:
        ends = order.new_tensor([int(fraction * len(order)) for fraction in fractions])
        steps.append(torch.bucketize(torch.arange(len(order), device="cpu"), ends, right=True))
    units = torch.cat(orders)[torch.cat(steps).argsort(stable=True)]
    totals = units.new_tensor([int(fraction * len(units)) for fraction in fractions])
    return Ranking(units, totals, int((scores[units] > -LOWEST).sum()))


class Chooser:
    """Says how many units of each ranking stay at any density."""

    def __init__(self, grouping: Grouping, rankings: list[Ranking], scores: Tensor) -> None:
        self._grouping, self._rankings = grouping, rankings
        competing = [scores[:0]]
        for ranking in rankings:
            # Units that go in one step compete with their mean score.
            places = torch.arange(len(ranking.units), device="cpu")
            step = torch.bucketize(places, ranking.counts, right=True)
            means = scores.new_zeros(len(ranking.counts) + 1)
            means.scatter_reduce_(0, step, scores[ranking.units], "mean", include_self=False)
            means[0] = HIGHEST
            competing.append(means[step][ranking.held :])
        ranks = torch.cat(competing).argsort(descending=True, stable=True).argsort()
        self._ranks = ranks.split([len(part) for part in competing])[1:]

    def counts(self, density: float, scope: str) -> list[int]:
        """For each ranking, how many of its units stay."""
        if density == 1:
            return [len(ranking.units) for ranking in self._rankings]
        found, total = [], sum(map(len, self._ranks))
        for ranking, ranks in zip(self._rankings, self._ranks, strict=True):
            if scope == "layer":
                wanted = round(density * len(ranks))
            else:
                wanted = int((ranks < round(density * total)).sum())
            # The larger of two counts that are equally near.
            counts = ranking.counts.flip(0)
            found.append(int(counts[(counts - ranking.held - wanted).abs().argmin()]))
        return found

    def kept(self, counts: list[int]) -> Tensor:
        """For each unit, whether it stays."""
        dropped = [r.units[count:] for r, count in zip(self._rankings, counts, strict=True)]
        return self._grouping.with_keys(~self._grouping.graph.among(dropped))

    def alternatives(self, counts: list[int], steps: int) -> Iterator[list[int]]:
        """Yield the counts, then those with one ranking up to `steps` lower, nearest first."""
        yield counts
        lower = [
            (1 - other / count, place, other)
            for place, (ranking, count) in enumerate(zip(self._rankings, counts, strict=True))
            for other in ranking.counts[ranking.counts < count][-steps:].tolist()
        ]
        for _, place, other in sorted(lower):
            yield [*counts[:place], other, *counts[place + 1 :]]
        yield self.counts(0, "layer")
