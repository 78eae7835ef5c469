"""What a step and a verb cost, counted in Python calls."""

import gc
import itertools
import sys

import pytest
import torch
from torch import nn

import maskgrad as mg


def calls_in(action, *arguments):
    gc.collect()
    counter, earlier = itertools.count(), sys.getprofile()
    sys.setprofile(lambda *_: next(counter))
    try:
        action(*arguments)
    finally:
        sys.setprofile(earlier)
    return next(counter)


def frozen_layers(count):
    return nn.Sequential(*(mg.freeze(nn.Linear(2, 2), mg.at[0]) for _ in range(count)))


def test_a_step_costs_only_what_its_optimizer_holds():
    model = frozen_layers(1)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    alone = calls_in(optimizer.step)
    others = frozen_layers(100)
    assert calls_in(optimizer.step) < alone + len(others)


def gated(model):
    mg.add_gates(model, mg.gates.Threshold)
    return model


def releasing(model):
    mg.unfreeze(model, optimizer=torch.optim.SGD(model.parameters()))


def rewiring(model):
    mg.schedules.SET(model, torch.optim.SGD(model.parameters()), 0.5, every=1).step()


@pytest.mark.parametrize(
    ("prepare", "verb"),
    [
        (mg.pack, mg.bake),
        (mg.pack, mg.unpack),
        (gated, mg.bake),
        (gated, mg.remove_gates),
        *((nn.Module.train, verb) for verb in (mg.pack, mg.masks, gated, releasing, rewiring)),
    ],
)
def test_verbs_are_linear_in_the_number_of_layers(prepare, verb):
    _, small, large = (calls_in(verb, prepare(frozen_layers(count))) for count in (1, 25, 100))
    assert large < 4.3 * small
