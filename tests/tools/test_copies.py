"""Averages, in-place loads and replaced buffers, where the two layers have different patterns."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, get_swa_multi_avg_fn
from torch.testing import assert_close

import maskgrad as mg
from tests.tools.kinds import KEEP, OTHER, X, assert_same_function, build, train, twin_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)", "ignore:TypedStorage is deprecated"
)


def dense_of(layer):
    weight = layer.dense_weight() if isinstance(layer, mg.SparseLinear) else layer.weight
    return weight.detach().clone()


def live_of(layer):
    if isinstance(layer, mg.SparseLinear):
        return layer.pattern.to_mask()
    return mg.trainable(layer.weight)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("variant", ["pruned", "packed-pruned", "sparse"])
def test_an_average_follows_each_connection_through_rewirings(variant, use_buffers):
    model = build(variant)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = mg.schedules.SET(model, optimizer, every=2, params="0.weight", seed=0)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    average.update_parameters(model)
    expected = dense_of(model[0])
    for _ in range(6):
        train(model, optimizer, steps=1)
        schedule.step()
        average.update_parameters(model)
        expected = (expected * live_of(model[0]) + dense_of(model[0])) / 2
        assert_close(dense_of(average.module[0]), expected)
    assert not live_of(model[0]).equal(KEEP)
    assert average.module.state_dict().keys() == model.state_dict().keys()
    average(X)


def test_an_average_that_is_older_than_the_masks_gets_them():
    model = nn.Linear(16, 8)
    average = AveragedModel(model)
    average.update_parameters(model)
    average.update_parameters(mg.prune(model, ~KEEP))
    assert_close(average.module.weight, model.weight)
    average.update_parameters(mg.unprune(model))
    assert not mg.masks(average)


@pytest.mark.parametrize("variant", ["sparse", "packed-pruned"])
def test_foreach_averages_leave_the_pattern_whole(variant):
    model = build(variant)
    average = AveragedModel(model, multi_avg_fn=get_swa_multi_avg_fn(), use_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    assert_same_function(average, model)


def test_an_average_by_hand_across_a_rewiring_raises():
    average, model = build("sparse"), build("sparse", keep=OTHER)
    for own, theirs in zip(average.parameters(), model.parameters(), strict=True):
        own.detach().lerp_(theirs.detach(), 0.1)
    with pytest.raises(mg.MaskError, match="does not have its values"):
        average[0].weight_pattern.copy_(model[0].weight_pattern)


@pytest.mark.parametrize("cast", [torch.Tensor.long, torch.Tensor.float])
@pytest.mark.parametrize("variant", ["sparse", "packed-frozen", "packed-pruned"])
def test_averaging_a_state_dict_in_place_is_harmless(variant, cast):
    average, model = build(variant), build(variant)
    state = average.state_dict()
    for decay in (0.999, 0.9997, 0.7):
        for key, theirs in model.state_dict().items():
            blend = decay * state[key] + (1 - decay) * theirs
            state[key].copy_(blend if theirs.is_floating_point() else cast(blend))
        state = average.state_dict()
    assert_same_function(average, model)


def test_averaging_the_state_dicts_of_different_patterns_raises():
    own, theirs = (build("sparse", keep=keep).state_dict()["0.positions"] for keep in (KEEP, OTHER))
    with pytest.raises(mg.MaskError, match="different connections"):
        own.copy_(0.99 * own + 0.01 * theirs)


def test_an_in_place_load_brings_the_pattern_and_moves_the_masks(tmp_path):
    saved, fresh = build("sparse", keep=OTHER), build("sparse", seed=1)
    mg.freeze(fresh[0], {"weight": KEEP & OTHER})
    mg.prune(fresh[0], {"weight": KEEP & ~OTHER})
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(fresh.state_dict(), checkpoint_id=tmp_path)
    assert_same_function(fresh, saved)
    assert mg.trainable(fresh[0].values).equal(~KEEP[OTHER])


def test_an_in_place_load_brings_the_pattern_of_a_pruned_packed_weight(tmp_path):
    saved, fresh = build("packed-pruned", keep=OTHER), build("packed-pruned", seed=1)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(fresh.state_dict(), checkpoint_id=tmp_path)
    assert_same_function(fresh, saved)
    assert_close(mg.masks(fresh), mg.masks(saved))


@pytest.mark.parametrize("kind", ["frozen", "pruned"])
def test_a_full_state_dict_of_a_plain_model_reaches_the_packed_values(kind):
    fresh, options = build(f"packed-{kind}", seed=1), StateDictOptions(full_state_dict=True)
    set_model_state_dict(fresh, build(kind).state_dict(), options=options)
    assert_same_function(fresh, twin_of(kind))


def test_an_in_place_load_that_a_layer_cannot_follow_raises(tmp_path):
    dcp.save(build("packed-frozen", keep=OTHER).state_dict(), checkpoint_id=tmp_path)
    fresh = build("packed-frozen")
    with pytest.raises(dcp.CheckpointException, match="MaskError: positions: got another pattern"):
        dcp.load(fresh.state_dict(), checkpoint_id=tmp_path)


def test_an_in_place_load_of_other_names_raises():
    layer, other = (
        mg.SparseLinear.from_connections(mg.Connections(inputs=names, outputs=["x", "x"]))
        for names in (["a", "b"], ["c", "d"])
    )
    with pytest.raises(mg.MaskError, match="has other inputs"):
        layer.state_dict()["names"].copy_(other.state_dict()["names"])


def test_a_replaced_pattern_serves_for_a_functional_call_or_for_good():
    model, source = build("sparse"), build("sparse", seed=1, keep=OTHER)
    tensors = dict(source.named_parameters()) | dict(source.named_buffers())
    assert_close(torch.func.functional_call(model, tensors, X), source(X))
    assert_same_function(model, twin_of("sparse"))
    model.load_state_dict(dict(source.named_parameters()), strict=False)
    model[0].weight_pattern = copy.deepcopy(source[0].weight_pattern)
    assert_same_function(model, source)
    assert model.state_dict()["0.positions"].equal(source[0].pattern.positions)


@pytest.mark.parametrize("variant", ["sparse", "packed-pruned", "packed-frozen"])
def test_an_ensemble_under_vmap_needs_one_pattern(variant):
    def outputs(models):
        call = torch.vmap(lambda *state: torch.func.functional_call(models[0], state, X))
        return call(*torch.func.stack_module_state(models))

    models = [build(variant, seed) for seed in range(2)]
    assert_close(outputs(models), torch.stack([model(X) for model in models]))
    with pytest.raises(mg.MaskError, match="different connections"):
        outputs([models[0], build(variant, keep=OTHER)])
