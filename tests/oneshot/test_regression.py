"""The fit of one layer to wanted outputs, against plain least squares."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from maskgrad.layer_types import weight_type
from maskgrad.pruning.oneshot.regression import Regression
from maskgrad.pruning.oneshot.residuals import ResidualSums
from maskgrad.pruning.scores import MatrixLayout

LAYOUT = MatrixLayout((3, 6), weight_type(nn.Linear, "weight").axes, 1)


def fitted_outputs(has_bias, keeps_variance):
    """Return the inputs, the wanted outputs and those of the fit. One input is constant."""
    x, weight = torch.rand(400, 6).double(), torch.randn(3, 6).double()
    x[:, 0] = 1
    wanted = x @ (3 * torch.randn(6, 3).double()) + 0.5 * torch.randn(400, 3)
    halves = [Regression(LAYOUT, weight, has_bias, None, keeps_variance) for _ in range(2)]
    for half, rows, outputs in zip(halves, x.chunk(2), wanted.chunk(2), strict=True):
        half.add(0, 0, rows[None])
        half.add_outputs(0, rows[None], None, rows[None] @ weight.T, outputs[None])
    sums = halves[0]
    sums.absorb(halves[1])
    new = sums.fitted(0, weight, sums.gram(0), 1e-10)
    bias = sums.mean_error(0) - (new - weight) @ sums.mean(0) if has_bias else 0
    return x, wanted, x @ new.T + bias


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("keeps_variance", [False, True])
def test_the_fit_is_least_squares_stretched_around_its_mean(has_bias, keeps_variance):
    x, wanted, found = fitted_outputs(has_bias, keeps_variance)
    best, mean = x @ torch.linalg.lstsq(x, wanted).solution, wanted.mean(0)
    stretch = wanted.std(0) / best.std(0)
    assert (stretch > 1.005).all()
    assert_close(found, mean + (best - mean) * (stretch if keeps_variance else 1))


NORM = nn.BatchNorm1d(4).eval()


@pytest.mark.parametrize(
    ("then", "is_rectified"),
    [
        (lambda y, x: F.relu(NORM(y).add_(x), inplace=True), True),
        (lambda y, x: F.silu(x + y), True),
        (lambda y, x: nn.ReLU6()(F.dropout(y, training=False) + x), True),
        (lambda y, x: F.layer_norm(x + y, [4]).relu(), False),
        (lambda y, x: NORM(x + y).relu(), False),
        (lambda y, x: y + x.relu(), False),
    ],
)
def test_a_sum_is_followed_to_its_activation(then, is_rectified):
    (y, x), others = torch.randn(2, 5, 4), []
    with torch.no_grad(), ResidualSums() as sums:
        sums.follow(y, others.append)
        then(y, x)
    assert len(others) == 1 and len(sums.rectified) == is_rectified
