"""Optimizers from outside torch, whose state is more than momentum."""

import copy
from functools import partial

import madgrad
import pytest
import schedulefree
import torch
from torch import nn

import maskgrad as mg
from tests.oracle import same_bits, train
from tests.tables import OPTIMIZERS, build

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
HELD = torch.eye(4).bool()


class Anchored(torch.optim.SGD):
    """Pulls the weights toward a slow copy, under a name that the library does not know."""

    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            anchor = self.state[p].setdefault("anchor", p.detach().clone())
            p.data.copy_(anchor.lerp_(p.detach(), 0.5))


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner
        super().__init__(inner.param_groups, {})

    def step(self):
        self.inner.step()


SCHEDULE_FREE = {
    name: partial(getattr(schedulefree, name), weight_decay=0.1)
    for name in ("AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree")
}
COPYING = {
    **SCHEDULE_FREE,
    "MADGRAD": madgrad.MADGRAD,
    "MADGRAD-decay": partial(madgrad.MADGRAD, weight_decay=0.1),
    "MirrorMADGRAD": madgrad.MirrorMADGRAD,
    "Anchored": partial(Anchored, momentum=0.9),
}


def started(make, model, lr):
    optimizer = make(model.parameters(), lr=lr)
    getattr(optimizer, "train", list)()
    return optimizer


@pytest.mark.parametrize("name", COPYING)
@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_released_weights_go_on_from_where_they_were_held(name, pruned, steps_before):
    layer = nn.Linear(4, 4)
    optimizer = started(COPYING[name], layer, 1e-4)
    train(layer, X, optimizer, steps_before)
    mg.prune(layer, HELD) if pruned else mg.freeze(layer, HELD, value=1.0)
    train(layer, X, optimizer)
    (mg.unprune if pruned else mg.unfreeze)(layer, optimizer=optimizer)
    train(layer, X, optimizer, 8)
    apart = (layer.weight[HELD] - float(not pruned)).abs()
    assert 0 < apart.max() < 0.03


@pytest.mark.parametrize("name", SCHEDULE_FREE)
@pytest.mark.parametrize("verb", [mg.freeze, mg.prune])
@pytest.mark.parametrize("where", [HELD, True])
@pytest.mark.parametrize("steps_after", [0, 3])
def test_schedule_free_switches_leave_held_elements(name, verb, where, steps_after):
    layer = mg.freeze(nn.Linear(4, 4), {"bias": mg.at[0]})
    optimizer = started(SCHEDULE_FREE[name], layer, 0.1)
    train(layer, X, optimizer, 8)
    held = verb(layer, where).weight[HELD].detach()
    train(layer, X, optimizer, steps_after)
    for switch in (optimizer.eval, optimizer.train):
        switch()
        assert same_bits(layer.weight[HELD], held)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "Rprop", "ASGD"])
def test_a_release_reaches_the_optimizer_inside_a_wrapper(name):
    layer = nn.Linear(4, 4)
    twin = copy.deepcopy(layer)
    for model, wrap in ((layer, Wrapping), (twin, lambda inner: inner)):
        optimizer = wrap(OPTIMIZERS[name](model.parameters()))
        train(model, X, optimizer)
        mg.unprune(mg.prune(model, HELD), optimizer=optimizer)
        train(model, X, optimizer)
    assert same_bits(layer.weight, twin.weight)


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW4bit", "AdamFp8"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_release_resets_quantized_state(name):
    import torchao.optim

    weight = nn.Parameter(torch.randn(64, 64))
    optimizer = getattr(torchao.optim, name)([weight], lr=0.1, weight_decay=0)
    with torch.compiler.set_stance("force_eager"):
        weight.grad = torch.ones(64, 64)
        optimizer.step()
        mg.unprune(mg.prune(weight, mg.at[:32]), optimizer=optimizer)
        weight.grad, before = torch.zeros(64, 64), weight.detach().clone()
        optimizer.step()
    moved = (before - weight).abs()
    assert moved[:32].max() < 1e-3 and moved[32:].min() > 0.03


@pytest.mark.parametrize(
    "kind", ["linear", "conv1d", "conv2d", "embedding", "layer_norm", "group_norm"]
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_sees_no_gradient_at_held_elements(kind):
    from opacus import GradSampleModule

    model, x = build(kind)
    twin, held = (
        copy.deepcopy(model),
        {name: torch.rand(p.shape) < 0.5 for name, p in model.named_parameters()},
    )
    mg.freeze(
        model, {name: mask.index_fill(0, torch.tensor(0), False) for name, mask in held.items()}
    )
    for each in (model, twin):
        GradSampleModule(each, loss_reduction="sum")(x).square().sum().backward()
    for own, plain in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(own.grad_sample, plain.grad_sample * mg.trainable(own))
