"""Predicts the error of pruning a layer by any amount, given that what stays is refitted."""

import math

import torch
from torch import Tensor

from maskgrad.compression.measuring import LayerStatistics
from maskgrad.pruning import damped_factor

# Units leave in about this many rounds, after each of which the others are rated again.
_ROUNDS = 24
_SAMPLES = 2**18
# A unit that is seldom active matters more than its variance shows, as it then decides the output.
_RARE_UNITS = 4


def sparse_errors(statistics: LayerStatistics, densities: Tensor) -> Tensor:
    """Return the error at each of the `densities`.

    A removed element costs its square times the variance of its input. The elements that stay in
    its row make up for part of that, as far as so many inputs can predict another one.
    """
    generator = torch.Generator().manual_seed(0)
    costs, unexplained = [], []
    for number in range(statistics.layout.count):
        gram = statistics.moments.gram(number)
        costs.append(statistics.scaled(number, False).square_().mul_(gram.diagonal()).flatten())
        # A few of the experts or groups stand for all of them.
        if number < 4:
            order = torch.randperm(len(gram), generator=generator, device="cpu").to(gram.device)
            factor, _ = damped_factor(gram[order][:, order], statistics.moments.damping(number))
            # Pivot `k` is what remains of an input's variance once `k` others are known.
            pivots, weights = factor.diagonal().square(), (gram.diagonal()[order] > 0).to(gram)
            unexplained.append(torch.stack([pivots * weights, weights]).cpu().double())
    flat = torch.cat(costs)
    step = len(flat) // _SAMPLES | 1
    lost = flat[::step].cpu().double().sort().values.cumsum(0) * step
    lost = torch.cat([lost.new_zeros(1), lost])[((1 - densities) * len(lost)).round().long()]
    pivots, weights = torch.stack(unexplained).sum(0)
    places = torch.arange(len(pivots), device="cpu") / len(pivots)
    near = (-((places - densities[:, None]) / 0.04).square()).exp_().add_(1e-9)
    return lost * (near @ pivots) / (near @ weights).clamp(min=1e-30)


def unit_errors(statistics: LayerStatistics, labels: Tensor, count: int) -> Tensor:
    """Return what it costs this layer to lose each of `count` units among its inputs.

    The cheapest units are removed and the others refitted, again and again, as in OSSCAR (Meng et
    al., 2024). A unit's cost is that at its removal. So of two that can stand in for each other,
    one is cheap and the other is not.

    Args:
        statistics: Those of the layer.
        labels: The unit of each input, as (matrices, features). -1 for an input that stays.
        count: The number of all units.
    """
    errors = torch.zeros(count, dtype=torch.float64, device="cpu")
    for number, own in enumerate(labels):
        gram = statistics.moments.gram(number)
        gram.diagonal().add_(statistics.moments.unseen_squares(number), alpha=_RARE_UNITS)
        factor, scales = damped_factor(gram, statistics.moments.damping(number))
        weight = statistics.scaled(number, True) * gram.diagonal().sqrt().minimum(scales)
        _eliminate(weight.T.contiguous(), torch.cholesky_inverse(factor), own, errors)
    return errors


def _eliminate(columns: Tensor, inverse: Tensor, labels: Tensor, errors: Tensor) -> None:
    step = math.ceil(len(labels[labels >= 0].unique()) / _ROUNDS)
    while (labels >= 0).any():
        units, costs = _removal_costs(columns, inverse, labels)
        cheapest = units[costs.argsort(stable=True)[:step]]
        gone = (labels == cheapest[:, None]).nonzero()[:, 1]
        stay = (~torch.isin(labels, cheapest)).nonzero()[:, 0]
        removed, labels = labels[gone], labels[stay]
        gone, stay = gone.to(inverse.device), stay.to(inverse.device)
        rows = inverse[gone]
        # The triangular solves charge each unit for its removal after those before it.
        factor = _cholesky(rows[:, gone])
        lost = torch.linalg.solve_triangular(factor, columns[gone], upper=False)
        links = torch.linalg.solve_triangular(factor, rows[:, stay], upper=False)
        errors.index_add_(0, removed, lost.square().sum(1).cpu().double())
        columns = columns[stay].addmm_(links.T, lost, alpha=-1)
        inverse = inverse[stay][:, stay].addmm_(links.T, links, alpha=-1)


def _removal_costs(columns: Tensor, inverse: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the units, and the error of removing each one alone."""
    order = labels.argsort(stable=True)[int((labels < 0).sum()) :]
    units, widths = labels[order].unique_consecutive(return_counts=True)
    costs = torch.empty(len(units), dtype=columns.dtype, device="cpu")
    for width in widths.unique().tolist():
        at = order[(widths == width).repeat_interleave(widths)].view(-1, width).to(inverse.device)
        factors = _cholesky(inverse[at[:, :, None], at[:, None, :]])
        if width == 1:
            lost = columns[at] / factors
        else:
            lost = torch.linalg.solve_triangular(factors, columns[at], upper=False)
        costs[widths == width] = lost.square().sum((1, 2)).cpu()
    return units, costs


def _cholesky(blocks: Tensor) -> Tensor:
    # Rounding in the earlier rounds may have taken a little from the diagonal.
    diagonal = blocks.diagonal(dim1=-2, dim2=-1).abs()
    return torch.linalg.cholesky(blocks + torch.diag_embed(1e-3 * diagonal + 1e-6))
