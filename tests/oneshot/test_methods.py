"""The methods on single layers, against exact least squares and plain loops."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from maskgrad.pruning.oneshot.admm import Admm, CoupledAdmm
from maskgrad.pruning.oneshot.budget import Budget

every_method = pytest.mark.parametrize("method", ["admm", "sparsegpt", "wanda"])
every_amount = pytest.mark.parametrize(
    "amount", [{"sparsity": 0.7}, {"pattern": (2, 4)}], ids=["70%", "2:4"]
)


def correlated(rows, features):
    mixing = torch.eye(features) + torch.randn(features, features) / features**0.5
    return (torch.randn(rows, features) @ mixing * (0.2 + torch.rand(features))).double()


def problem(features=24, outputs=10, rows=200):
    return nn.Linear(features, outputs).double(), correlated(rows, features)


def pruned(layer, x, **options):
    twin = copy.deepcopy(layer)
    return mg.prune_oneshot(twin, twin, x.chunk(2), **options)


def kept(layer):
    return ~mg.masks(layer)["weight"].pruned


def error(layer, weight, x):
    return ((x @ (weight - layer.weight).T).norm() / (x @ layer.weight.T).norm()).item()


def least_squares(weight, x, free, fixed):
    result = fixed.clone()
    for row, chosen in enumerate(free):
        target = x @ (weight[row] - fixed[row])
        result[row, chosen] = torch.linalg.lstsq(x[:, chosen], target[:, None]).solution[:, 0]
    return result


def plain_sparsegpt(weight, x, sparsity=None, pattern=None):
    """Optimal brain surgeon, with the inverse for the remaining columns made anew for each."""
    weight, gram = weight.detach().clone(), x.T @ x
    gram += 0.01 * gram.diagonal().mean() * torch.eye(len(gram))
    rows = [torch.linalg.inv(gram[j:, j:])[0] for j in range(len(gram))]
    pivots, width = torch.stack([row[0] for row in rows]), pattern[1] if pattern else 128
    for j, row in enumerate(rows):
        if j % width == 0:
            scores = weight[:, j : j + width] ** 2 / pivots[j : j + width]
            keep = mg.select(scores, sparsity, pattern=pattern)
        weight[:, j:] -= torch.outer(weight[:, j] * ~keep[:, j % width] / row[0], row)
    return weight


@pytest.mark.parametrize("has_frozen", [False, True])
def test_the_refit_is_the_least_squares_solution(has_frozen):
    layer, x = problem()
    keep = torch.rand(10, 24) < 0.5
    frozen = keep & (torch.rand(10, 24) < 0.3 * has_frozen)
    found = pruned(mg.freeze(layer, frozen), x, keep=keep, damping=0)
    weight = layer.weight.detach()
    assert_close(found.weight, least_squares(weight, x, keep & ~frozen, weight * frozen))
    assert kept(found).equal(keep) and found.bias.equal(layer.bias)


def test_damping_is_ridge_regression_towards_the_old_weights():
    layer, x = problem()
    keep, weight = torch.rand(10, 24) < 0.5, layer.weight.detach()
    extended = torch.cat([x, torch.diag(0.3**0.5 * x.norm(dim=0))])
    expected = least_squares(weight, extended, keep, weight * 0)
    assert_close(pruned(layer, x, keep=keep, damping=0.3).weight, expected)


@every_amount
def test_admm_ends_at_the_optimum_for_its_mask_and_beats_the_others(amount):
    layer, x = problem(64, 32)
    found, weight = pruned(layer, x, damping=0, **amount), layer.weight.detach()
    exact = least_squares(weight, x, kept(found), weight * 0)
    assert error(layer, found.weight, x) == pytest.approx(error(layer, exact, x), rel=1e-3)
    errors = [
        error(layer, pruned(layer, x, method=method, **amount).weight, x)
        for method in ("admm", "sparsegpt", "wanda")
    ]
    assert errors[0] < 0.95 * errors[1] < 0.95 * errors[2]


@every_amount
def test_sparsegpt_matches_a_plain_loop_over_columns(amount):
    layer, x = problem(160, 10, 400)
    found = pruned(layer, x, method="sparsegpt", **amount)
    assert_close(found.weight, plain_sparsegpt(layer.weight, x, **amount))


@pytest.mark.parametrize(
    "amount", [{"sparsity": 0.5}, {"pattern": (2, 4)}, {"pattern": (5, 12)}], ids=str
)
def test_wanda_keeps_the_best_scores_of_each_row(amount):
    layer, x = problem()
    scope = "row" if "sparsity" in amount else "global"
    keep = mg.select(layer.weight.abs() * x.norm(dim=0), scope=scope, **amount)
    assert pruned(layer, x, method="wanda", **amount).weight.equal(layer.weight * keep)


@every_method
def test_large_float32_products_agree_with_float64(method):
    layer, x = problem(520, 24, 600)
    errors = {}
    pruned(layer, x, sparsity=0.5, method=method, report=errors.__setitem__)
    single = pruned(copy.deepcopy(layer).float(), x.float(), sparsity=0.5, method=method)
    assert error(layer, single.weight, x) == pytest.approx(errors["weight"], rel=0.02)


@every_method
@every_amount
def test_held_elements_stay_and_the_amount_is_exact(method, amount):
    layer, x = problem(132, 7)
    mg.prune(mg.freeze(layer, mg.at[:3, ::4]), mg.at[2:, 1::8])
    errors = {}
    found = pruned(layer, x, method=method, report=errors.__setitem__, **amount)
    assert found.weight[:3, ::4].equal(layer.weight[:3, ::4]) and not found.weight[2:, 1::8].any()
    assert mg.masks(found)["weight"].frozen.equal(mg.masks(layer)["weight"].frozen)
    assert kept(found).equal(found.weight != 0)
    if "pattern" in amount:
        assert kept(found).view(-1, 4).sum(1).eq(2).all()
    else:
        assert kept(found).sum() == round(0.3 * 132 * 7)
    assert errors == {"weight": pytest.approx(error(layer, found.weight, x))}
    assert pruned(found, x, method=method, **amount).weight.equal(found.weight)


@every_method
@pytest.mark.parametrize("damping", [None, 0])
@pytest.mark.parametrize("rows", [2, 50])
def test_too_few_repeated_and_dead_inputs(method, damping, rows):
    layer, x = problem(rows=rows)
    layer, x = layer.float(), x.float()
    x[:, 1], x[:, 2], x[:, 3], x[:, 4:8] = x[:, 0], 1, 1e-12 * x[:, 3], 0
    found = pruned(layer, x, pattern=(2, 4), method=method, damping=damping)
    dead = layer.weight[:, 4:8]
    assert found.weight[:, 4:8].equal(dead * mg.select(dead.abs(), pattern=(2, 4)))
    assert found.weight.abs().max() < 100
    if method != "wanda":
        plain = layer.weight * mg.select(layer.weight.abs(), pattern=(2, 4))
        assert error(layer, found.weight, x) < error(layer, plain, x)


@every_method
@pytest.mark.parametrize("sparsity", [0, 1])
def test_nothing_and_everything(method, sparsity):
    layer, x = problem()
    assert pruned(layer, x, sparsity=sparsity, method=method).weight.equal(
        layer.weight * (1 - sparsity)
    )


CONVOLUTIONS = {
    "1d": lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2),
    "same": lambda: nn.Conv2d(4, 6, (2, 3), padding="same", padding_mode="reflect"),
    "grouped": lambda: nn.Conv2d(8, 4, 3, stride=(1, 2), padding=(0, 1), groups=2),
    "3d": lambda: nn.Conv3d(4, 2, 2, padding=1, padding_mode="circular"),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_refitted_convolution_has_no_gradient_left(kind):
    layer = CONVOLUTIONS[kind]().double()
    x = torch.randn(4, layer.in_channels, *[6] * len(layer.kernel_size)).double().cumsum(-1)
    keep = kept(pruned(layer, x, pattern=(2, 4)))
    assert keep.unflatten(1, (-1, 4)).sum(2).eq(2).all()
    found = pruned(layer, x, keep=keep, damping=0)
    (found(x) - layer(x)).square().mean().backward()
    assert found.weight.grad.abs().max() < 1e-8 and not found.weight.equal(layer.weight * keep)


def test_a_depthwise_convolution_gets_the_exact_sparsity():
    layer = nn.Conv2d(10, 10, 3, groups=10)
    assert kept(pruned(layer, torch.randn(2, 10, 6, 6), sparsity=0.7)).sum() == 27


def test_the_masks_hold_in_training():
    layer, x = problem()
    found = pruned(layer, x, sparsity=0.5)
    found(x).sum().backward()
    torch.optim.AdamW(found.parameters()).step()
    assert found.weight.count_nonzero() == 120


def test_a_sparsity_for_each_weight():
    model = nn.Sequential(*(nn.Linear(10, 10) for _ in range(3)))
    x = torch.randn(40, 10)
    with pytest.raises(mg.MaskError, match=r"0.weight: sparsity= gives it both 0.5 and 0.2"):
        mg.prune_oneshot(model, model, [x], {"*.weight": 0.5, "0.weight": 0.2})
    mg.prune_oneshot(model, model, [x], {"0.weight": 0.2, "2.w*": 0.7})
    assert [int(layer.weight.count_nonzero()) for layer in model] == [80, 100, 30]


def test_the_reader_of_removed_units_is_the_least_squares_fit_to_the_dense_outputs():
    model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 4))
    model, x = model.double().eval(), correlated(200, 6)
    hidden, weight = model[:3](x).detach(), model[3].weight.detach().clone()
    keep = mg.Units(model, x).select(mg.scores.magnitude(model), sparsity=0.5)
    mg.prune_oneshot(model, model, [x], keep=keep, damping=0)
    assert_close(model[3].weight, least_squares(weight, hidden, keep["3.weight"], weight * 0))
    assert all(mg.masks(model)[name].pruned.equal(~mask) for name, mask in keep.items())
    assert mg.shrink(model, x)[0].out_features == 6


def test_coupled_rows_reach_the_optimum_for_their_mask_and_beat_separate_rows():
    weight, x, gradients = torch.randn(10, 12).double(), correlated(200, 12), correlated(14, 10)
    gram, correlations = x.T @ x, gradients.T.corrcoef()
    none = torch.zeros(10, 12, dtype=torch.bool)
    budget, hessian = Budget(none, none, 48, None), torch.kron(correlations, gram)

    def cost(found):
        change = (found - weight).flatten()
        return (change @ hessian @ change).item()

    found, keep = CoupledAdmm(gram, 0, correlations)(weight, budget)
    free, exact = keep.flatten(), torch.zeros(120).double()
    exact[free] = torch.linalg.solve(hessian[free][:, free], hessian[free] @ weight.flatten())
    assert keep.sum() == 48 and not found[~keep].any()
    assert cost(found) == pytest.approx(cost(exact.view(10, 12)), rel=0.05)
    assert cost(found) < 0.7 * cost(Admm(gram, 0)(weight, budget)[0])
