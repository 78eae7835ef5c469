"""Patterns and frozen bases are buffers, which tools may read, replace, copy and average."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import maskgrad as mg
from tests.oracle import train

X = torch.randn(5, 40)
LAYERS = {
    "sparse": lambda keep: mg.SparseLinear(40, 30, keep),
    "pruned": lambda keep: mg.pack(mg.prune(nn.Linear(40, 30), keep=keep)),
    "frozen": lambda keep: mg.pack(mg.freeze(nn.Linear(40, 30), ~keep)),
}


@pytest.mark.parametrize("density", [0.01, 0.5])
@pytest.mark.parametrize("average_fn", [None, get_ema_multi_avg_fn(0.999)])
@pytest.mark.parametrize("kind", LAYERS)
def test_averaging_the_buffers_leaves_the_pattern_whole(kind, average_fn, density):
    layer = LAYERS[kind](torch.rand(30, 40) < density)
    average = AveragedModel(layer, multi_avg_fn=average_fn, use_buffers=True)
    for _ in range(3):
        average.update_parameters(layer)
    torch.testing.assert_close(average(X), layer(X))


def test_copying_parameters_and_buffers_brings_the_pattern():
    keep = torch.rand(30, 40) < 0.3
    source, layer = LAYERS["sparse"](keep), LAYERS["sparse"](keep.flip(0))
    with pytest.raises(mg.MaskError, match="average over layers with different connections"):
        layer.weight_pattern.copy_(0.9 * layer.weight_pattern + 0.1 * source.weight_pattern)
    for tensors in (nn.Module.parameters, nn.Module.buffers):
        for own, other in zip(tensors(layer), tensors(source), strict=True):
            own.detach().copy_(other)
    assert layer(X).equal(source(X))


def test_a_functional_call_takes_the_frozen_base():
    keep = torch.rand(30, 40) < 0.3
    layer, other = LAYERS["frozen"](keep), LAYERS["frozen"](keep)
    tensors = dict(other.named_parameters()) | dict(other.named_buffers())
    assert torch.func.functional_call(layer, tensors, X).equal(other(X))


@pytest.mark.parametrize("change", [copy.deepcopy, nn.Module.double])
def test_tied_weights_keep_one_base(change):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model = change(mg.pack(mg.freeze(model, {"0.weight": mg.at[0]})))
    train(model, torch.ones(4, dtype=model[0].bias.dtype))
    assert model[0].weight_base is model[1].weight_base
    assert not list(mg.unpack(model).buffers())
