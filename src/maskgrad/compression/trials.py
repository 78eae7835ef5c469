"""Checks the predicted errors by pruning one weight or one block at a time, roughly.

A prediction is linear in the change, and is made on the inputs that are also fitted. It can be ten
times too low, as for the last block of a ResNet, where few samples meet many features.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskgrad.compression.measuring import LayerStatistics
from maskgrad.compression.outputs import Comparison, Runner
from maskgrad.core.running import ExampleInputs, observing
from maskgrad.core.selection import ParamRef
from maskgrad.pruning import damped_factor, find_blocks, quickly_pruned, reading_as

_DENSITY, _LOST_UNITS = 0.25, 0.5
# A trial runs on few samples, which may miss what a block is for. So its say has a limit.
_MOST_FACTOR = 10.0
# A trial of each block takes about this many passes over the batches in all, whatever the depth.
_PASSES = 8


class Trial(NamedTuple):
    """A roughly pruned weight, and the error that is predicted for it."""

    weight: Tensor
    error: float


def sparse_trial(statistics: LayerStatistics, densities: Tensor, errors: Tensor) -> Trial:
    """Prune a copy of a weight to one of the `densities`, whose predicted `errors` are given."""
    at, moments = (densities - _DENSITY).abs().argmin(), statistics.moments
    matrices = [
        quickly_pruned(matrix, moments.uncentered_gram(n), float(densities[at]), moments.damping(n))
        for n, matrix in enumerate(statistics.matrices)
    ]
    return Trial(statistics.layout.as_weight(torch.stack(matrices)), float(errors[at]))


def unit_trial(statistics: LayerStatistics, labels: Tensor, errors: Tensor) -> Trial:
    """Take the cheapest units from a copy of a weight's inputs, and refit the others.

    `labels` and `errors` are what `unit_errors` takes and returns.
    """
    units = labels[labels >= 0].unique()
    lost = units[errors[units].argsort(stable=True)[: math.ceil(_LOST_UNITS * len(units))]]
    matrices = statistics.matrices.clone()
    for number, is_lost in enumerate(torch.isin(labels, lost)):
        matrix = matrices[number]
        gone, stay = (mask.nonzero()[:, 0].to(matrix.device) for mask in (is_lost, ~is_lost))
        if len(gone) and len(stay):
            gram = statistics.moments.uncentered_gram(number)
            gram.diagonal().add_(statistics.moments.unseen_squares(number))
            rows = gram[stay]
            factor, scales = damped_factor(rows[:, stay], statistics.moments.damping(number))
            missing = rows[:, gone] @ matrix[:, gone].T / scales[:, None]
            matrix[:, stay] += torch.cholesky_solve(missing, factor).T / scales
        matrix[:, gone] = 0
    return Trial(statistics.layout.as_weight(matrices), float(errors[lost].sum()))


def error_factors(
    model: nn.Module,
    trials: Mapping[ParamRef, Trial],
    batches: list[ExampleInputs],
    comparison: Comparison,
    by_block: bool,
) -> dict[str, float]:
    """Return how much worse than predicted each weight or its block does, beside the others."""
    blocks = find_blocks(model, {module for ref in trials for module, _ in ref.readers})
    groups = [
        [ref for ref in trials if ref.readers[0][0] in modules and trials[ref].error > 0]
        for modules in (set(block.modules()) for block in blocks)
    ]
    groups = [refs for refs in groups if refs]
    batches = batches[: math.ceil(len(batches) * _PASSES / max(len(groups), 1))]
    if not by_block:
        groups = [[ref] for refs in groups for ref in refs]
    factors = {ref.name: 1.0 for ref in trials}
    if len(groups) < 2:
        return factors
    runner = Runner(model)
    with observing(model):
        expected = list(map(runner, batches))

    def distance(refs: list[ParamRef]) -> float:
        with ExitStack() as stack:
            for ref in refs:
                stack.enter_context(reading_as(ref.readers, trials[ref].weight.type_as))
            with observing(model):
                return comparison.mean_distance(map(runner, batches), expected)

    measured = list(map(distance, groups))
    predicted = [sum(trials[ref].error for ref in refs) for refs in groups]
    usual = median(m / p for m, p in zip(measured, predicted, strict=True))
    if not (usual > 0 and math.isfinite(sum(measured))):
        return factors
    return factors | {
        ref.name: min(max(found / error / usual, 1 / _MOST_FACTOR), _MOST_FACTOR)
        for refs, found, error in zip(groups, measured, predicted, strict=True)
        for ref in refs
    }
