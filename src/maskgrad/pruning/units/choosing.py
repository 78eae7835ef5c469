"""From the scores of elements to the units that stay."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from maskgrad.pruning.budgets import least_count
from maskgrad.pruning.units.graph import UnitGraph
from maskgrad.pruning.units.grouping import HIGHEST, LOWEST, Grouping, means


def unit_scores(graph: UnitGraph, scores: Mapping[str, Tensor]) -> Tensor:
    """The mean score of each unit's elements, to which a pruned one adds nothing.

    A unit with only pruned elements ranks last. One without any score ranks first, as does one with
    an infinite score.
    """
    sums, sizes, live = graph.filled(0.0), graph.filled(0.0), graph.filled(0.0)
    for axis in graph.axes.values():
        # Both axes of a depthwise weight have the same units.
        is_repeated = axis.axis == 1 and axis.name not in graph.connections
        if (tensor := scores.get(axis.name)) is not None and not is_repeated:
            is_live, labels = tensor > -math.inf, axis.labels.flatten()
            values = tensor.where(is_live, 0).to(torch.promote_types(tensor.dtype, torch.float32))
            sums.index_add_(0, labels, axis.sums(values).flatten().double())
            live.index_add_(0, labels, axis.sums(is_live).flatten().double())
            sizes.index_add_(0, labels, sums.new_full(labels.shape, tensor.numel() / len(labels)))
    return (sums / sizes).where(live > 0, LOWEST).where((sizes > 0) & sums.isfinite(), HIGHEST)


@dataclass
class _Queue:
    """The candidates of one group, best first.

    Attributes:
        counts: How many of them may stay, in rising order.
        scores: Those by which they compete with other groups.
    """

    units: Tensor
    counts: Tensor
    scores: Tensor


class Chooser:
    """Ranks the units once, and then says which stay at any density."""

    def __init__(self, grouping: Grouping, scores: Tensor, multiple: int, floor: float) -> None:
        self._graph = grouping.graph
        bundle = grouping.bundles(scores)
        scores = means(scores.masked_fill(~grouping.is_free, HIGHEST), bundle)[bundle]
        self._queues = []
        for units in grouping.groups:
            units = units[bundle[units].argsort(stable=True)]
            units = units[scores[units].argsort(descending=True, stable=True)]
            held = int((scores[units] > -LOWEST).sum())
            if held == len(units):
                continue
            # The best of each family comes first, so that no layer is left without channels.
            family = grouping.family[units]
            best = [int((family == number).nonzero()[0]) for number in family.unique()]
            is_needed = torch.isin(bundle[units], bundle[units[best]]) | (scores[units] > -LOWEST)
            units = torch.cat([units[is_needed], units[~is_needed]])
            counts = bundle[units].unique_consecutive(return_counts=True)[1].cumsum(0)
            least = max(int(is_needed.sum()), least_count(floor, len(units)))
            counts = counts[(counts >= least) & (counts % multiple == 0)]
            if len(counts):
                ranks = scores[units].index_fill(0, torch.arange(int(counts[0])), HIGHEST)
                self._queues.append(_Queue(units[held:], counts - held, ranks[held:]))
        joined = [queue.scores for queue in self._queues] or [scores[:0]]
        places = torch.cat(joined).argsort(descending=True, stable=True).argsort()
        self._places = places.split([len(part) for part in joined])

    def kept(self, density: float, scope: str) -> Tensor:
        """For each unit, whether it stays."""
        kept, total = self._graph.filled(True), sum(map(len, self._places))
        for queue, places in zip(self._queues, self._places, strict=False) if density < 1 else ():
            if scope == "layer":
                wanted = round(density * len(places))
            else:
                wanted = int((places < round(density * total)).sum())
            # The larger of two counts that are equally near.
            counts = queue.counts.flip(0)
            kept[queue.units[int(counts[(counts - wanted).abs().argmin()]) :]] = False
        return kept
