"""`recover` brings a pruned model closer to its original, and never takes it further away."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import maskgrad as mg
from maskgrad.compression import recovery
from tests.compression import models
from tests.compression.models import assert_same, error, with_copy
from tests.distributed.ranks import Ranks


def pruned(model, sparsity=0.6):
    return mg.prune(model, keep=mg.select(mg.scores.magnitude(model), sparsity, scope="layer"))


def shrunk(model, example):
    keep = mg.Units(model, example, kinds=["channels", "heads"]).select(
        mg.scores.magnitude(model), 0.4
    )
    return mg.shrink(mg.prune(model, keep=keep), example)


@pytest.mark.parametrize("family", ["perceptron", "bert", "resnet"])
@pytest.mark.parametrize("form", ["masked", "packed", "shrunk"])
def test_any_pruned_model_gets_closer(family, form):
    model, original, inputs, tests = with_copy(getattr(models, family))
    untouched = copy.deepcopy(original.train())
    model = shrunk(model, inputs[0]) if form == "shrunk" else pruned(model)
    zeros = [parameter == 0 for parameter in model.parameters() if parameter.ndim > 1]
    model = mg.pack(model) if form == "packed" else model
    before = error(model, copy.deepcopy(original).eval(), tests)
    assert mg.recover(model, original, iter(inputs), steps=60) is model
    assert_same(original, untouched)
    assert original.training and not model.training
    assert error(model, original.eval(), tests) < 0.9 * before
    weights = {name: p for name, p in mg.unpack(model).named_parameters() if p.ndim > 1}
    assert sum(int((p == 0).sum()) for p in weights.values()) == sum(int(z.sum()) for z in zeros)


def test_training_that_diverges_changes_nothing(monkeypatch):
    monkeypatch.setattr(recovery, "_RATE", 1e6)
    model, original, inputs, _ = with_copy(models.perceptron)
    before = copy.deepcopy(pruned(model))
    assert_same(mg.recover(model, original, inputs, steps=20), before)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
def test_ctrl_c_keeps_the_best_state_and_an_error_keeps_the_first(stop):
    model, original, inputs, tests = with_copy(models.perceptron)
    before, calls = copy.deepcopy(pruned(model)), itertools.count()

    def interrupt(*_):
        if next(calls) == 70:
            raise stop

    with original.register_forward_pre_hook(interrupt):
        if stop is RuntimeError:
            with pytest.raises(stop):
                mg.recover(model, original, inputs, steps=100)
            assert_same(model, before)
        else:
            mg.recover(model, original, inputs, steps=100)
            assert error(model, original, tests) < error(before, original, tests)


def test_endless_inputs_end_with_the_time():
    model, original, inputs, tests = with_copy(models.perceptron)
    before = error(pruned(model), original, tests)
    mg.recover(model, original, itertools.cycle(inputs), minutes=0.02)
    assert error(model, original, tests) <= before


def test_a_slow_start_does_not_use_up_the_warm_up(monkeypatch):
    """On a clock where setting up takes half of the time, and each step a second."""
    ticks, rates = itertools.chain([0], itertools.count(30)), []
    monkeypatch.setattr(recovery, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(recovery, "_step", lambda optimizer, loss, rate, group: rates.append(rate))
    model, original, inputs, _ = with_copy(models.perceptron)
    mg.recover(model, original, inputs, minutes=1)
    assert len(rates) == 29 and rates[0] < rates[1] > rates[2]


def test_frozen_norms_keep_their_statistics():
    model, original, inputs, _ = with_copy(models.resnet)
    norm = next(module for module in model.modules() if isinstance(module, nn.BatchNorm2d))
    before = copy.deepcopy(mg.freeze(norm))
    mg.recover(pruned(model), original, inputs, steps=5)
    assert_same(norm, before)


def test_refusals():
    model, original, inputs, _ = with_copy(models.perceptron)
    with pytest.raises(mg.MaskError, match="deepcopy"):
        mg.recover(model, model, inputs)
    with pytest.raises(mg.MaskError, match="original: got"):
        mg.recover(model, inputs, inputs)
    with pytest.raises(mg.MaskError, match=r"has shape \(16, 64\), expected the original's"):
        mg.recover(model[:3], original, inputs)


def recover_on_a_rank():
    model, original, inputs, tests = with_copy(models.resnet)
    before = error(pruned(model), original, tests)
    own = inputs[:4] if dist.get_rank() else inputs[4:]
    mg.recover(nn.parallel.DistributedDataParallel(model), original, own, steps=30)
    values = torch.cat([x.flatten().float() for x in model.state_dict().values()])
    return values.tolist(), error(model, original, tests) / before


def test_ranks_with_their_own_inputs_end_with_one_better_model():
    ranks = Ranks(2)
    try:
        first, second = ranks.run(recover_on_a_rank)
    finally:
        ranks.close()
    assert first == second and first[1] < 0.9
