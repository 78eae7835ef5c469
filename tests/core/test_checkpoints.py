"""Pruned elements travel in a `state_dict`, and no load cuts weights unasked."""

import copy
import io

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.oracle import random_masks, train
from tests.tables import build, every_module


def stored(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def through_a_file(state):
    return torch.load(io.BytesIO(stored(state)), weights_only=True)


def pruned_sets(model):
    return {name: pair.pruned for name, pair in mg.masks(model).items() if pair.pruned.any()}


def assert_same(model, saved):
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(pruned_sets(model), pruned_sets(saved))


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


LOADS = {
    "copy": lambda model, state: model.load_state_dict(state),
    "assign": lambda model, state: model.load_state_dict(state, assign=True),
    "mg.load": mg.load,
    "mg.load, unmasked": lambda model, state: mg.load(mg.bake(model), state),
}


@every_module
@pytest.mark.parametrize("how", LOADS)
def test_a_model_takes_over_the_masks_of_a_checkpoint(kind, how):
    (saved, x), (model, _) = build(kind), build(kind)
    for each in (saved, model):
        mg.prune(each, random_masks(each))
    if how == "assign":
        # Which unties weights.
        saved.load_state_dict(copy.deepcopy(saved.state_dict()), assign=True)
    LOADS[how](model, through_a_file(saved.state_dict()))
    assert_same(model, saved)
    for each in (saved, model):
        train(each, x)
    assert_same(model, saved)


@every_module
@pytest.mark.parametrize("how", ["copy", "assign", "mg.load"])
def test_a_checkpoint_without_masks_is_refused_whole(kind, how):
    (dense, _), (model, _) = build(kind), build(kind)
    last, mask = random_masks(model).popitem()
    before = copy.deepcopy(mg.prune(model, {last: mask}))
    with pytest.raises(mg.MaskError, match=r"mg\.rewind.*mg\.unprune"):
        LOADS[how](model, dense.state_dict())
    assert_same(model, before)
    assert_same(mg.rewind(model, dense.state_dict()), mg.prune(dense, {last: mask}))


def test_layers_gain_and_lose_masks_but_keep_frozen_elements():
    saved = mg.freeze(mg.prune(mlp(), {"0.weight": mg.at[0]}), {"0.bias": mg.at[1]})
    model = mg.freeze(mg.prune(mlp(), {"2.weight": mg.at[1]}), {"2.bias": mg.at[0]})
    model.load_state_dict(saved.state_dict())
    assert_same(model, saved)
    assert mg.trainable(model[0].bias).all() and not mg.trainable(model[2].bias)[0]


def test_rewind_keeps_the_masks_of_the_model():
    saved, model = (mg.prune(mlp(), {"0.weight": mg.at[row]}) for row in (0, 1))
    mg.rewind(model, saved.state_dict())
    assert pruned_sets(model)["0.weight"].all(1).tolist() == [False, True, False, False]
    assert model[0].weight.any(1).tolist() == [False, False, True, True]


def test_layers_that_were_masked_one_by_one_inside_a_wrapper():
    saved, model = (nn.ModuleDict({"net": mlp()}) for _ in range(2))
    for row, each in enumerate((saved, model)):
        mg.prune(each.net[2], mg.at[row])
    model.load_state_dict(through_a_file(saved.state_dict()))
    assert_same(model, saved)


WRAPPERS = {"Sequential": nn.Sequential, "DataParallel": nn.DataParallel, "compile": torch.compile}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("by_layer", [False, True])
def test_a_masked_model_inside_another(wrapper, by_layer):
    saved, model = mlp(), mg.prune(mlp(), {"2.weight": mg.at[1]})
    for layer in (0, 2):
        mg.prune(saved[layer], mg.at[0]) if by_layer else mg.prune(saved, {f"{layer}.*": mg.at[0]})
    if by_layer:
        mg.prune(model, {"0.weight": mg.at[2]})
    wrap, before = WRAPPERS[wrapper], copy.deepcopy(model)
    with pytest.raises(mg.MaskError, match="rewind"):
        wrap(model).load_state_dict(wrap(mlp()).state_dict())
    assert_same(model, before)
    wrap(model).load_state_dict(through_a_file(wrap(saved).state_dict()))
    assert_same(model, saved)


def test_keys_that_have_lost_a_wrappers_prefix_keep_their_masks():
    saved, model = (mg.prune(mlp(), {"*.weight": mg.at[row]}) for row in (0, 1))
    state = nn.DataParallel(saved).state_dict()
    for key in list(state):
        state[key.removeprefix("module.")] = state.pop(key)
    model.load_state_dict(state)
    assert_same(model, saved)


def test_a_layer_that_was_unpruned_but_has_not_trained_yet():
    model = mg.prune(mlp(), {"*.weight": mg.at[0]})
    saved = mg.unprune(copy.deepcopy(model), {"0.weight": True})
    model.load_state_dict(saved.state_dict())
    assert_same(model, saved)


def test_weights_without_metadata_load_under_masks_that_fit_them():
    saved, model = (mg.prune(mlp(), {"0.weight": mg.at[0]}) for _ in range(2))
    model.load_state_dict(dict(saved.state_dict()))
    assert_same(model, saved)


def test_values_that_were_edited_into_a_checkpoint_are_not_cut():
    model = mg.prune(mlp(), {"0.weight": mg.at[0]})
    state = model.state_dict()
    state["0.weight"] = torch.ones(4, 4)
    with pytest.raises(mg.MaskError, match="4 non-zero values"):
        model.load_state_dict(state)


def test_a_sparse_layer_takes_masks_with_its_pattern():
    saved, model = (mg.SparseLinear(4, 4, torch.eye(4).roll(shift, 0)) for shift in (0, 1))
    mg.prune(saved, {"values": mg.at[0]})
    mg.prune(model, {"values": mg.at[2]})
    model.load_state_dict(through_a_file(saved.state_dict()))
    assert_same(model, saved)


@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_masks_take_at_most_a_bit_for_each_element(share):
    layer = nn.Linear(512, 512)
    plain = len(stored(layer.state_dict()))
    mg.prune(layer, torch.rand(512, 512) < share)
    fewer = min(share, 1 - share) * 512 * 512
    assert len(stored(layer.state_dict())) - plain < min(512 * 512 / 8, 3 * fewer) + 500


def test_mg_load_sees_through_wrappers_and_can_be_undone():
    saved, model = mg.prune(mlp(), {"0.weight": mg.at[0]}), mlp()
    before = copy.deepcopy(model)
    with mg.load(model, nn.DataParallel(saved).state_dict()):
        assert_same(model, saved)
    assert_same(model, before)
    state = saved.state_dict()
    del state["2.bias"]
    with pytest.raises(mg.MaskError, match=r"2\.bias"):
        mg.load(model, state)
    assert_same(model, before)
    assert b"maskgrad" not in stored(model)


class Tagged(nn.Linear):
    """Its extra state is neither a tensor nor JSON."""

    def __init__(self, *tags):
        super().__init__(4, 4)
        self.tags = set(tags)

    def get_extra_state(self):
        return self.tags

    def set_extra_state(self, tags):
        if "bad" in tags:
            raise KeyError("bad tag")
        self.tags.clear()
        self.tags.update(tags)


def tagged(tag, row):
    sparse = mg.SparseLinear(4, 4, torch.eye(4).roll(row, 0))
    model = nn.Sequential(nn.Linear(4, 4), Tagged(tag), nn.Linear(4, 4), sparse)
    return mg.prune(model, {"[02].weight": mg.at[row], "3.values": mg.at[row]})


def assert_same_tagged(model, saved):
    assert model[1].tags == saved[1].tags
    for own, other in zip(model.parameters(), saved.parameters(), strict=True):
        assert own.equal(other)
    assert model[3].to_dense().weight.equal(saved[3].to_dense().weight)
    torch.testing.assert_close(mg.masks(model), mg.masks(saved))


def test_extra_state_of_any_kind_is_loaded_and_undone():
    saved, model = tagged("saved", 0), tagged("own", 1)
    before = copy.deepcopy(model)
    with mg.load(model, saved.state_dict()) as handle:
        assert_same_tagged(model, saved)
    assert_same_tagged(model, before)
    handle.redo()
    assert_same_tagged(model, saved)
    assert mg.rewind(model, before.state_dict())[1].tags == {"own"}


@pytest.mark.parametrize("load", [mg.load, mg.rewind])
@pytest.mark.parametrize(("tag", "error"), [("saved", mg.MaskError), ("bad", KeyError)])
def test_a_load_that_raises_at_its_end_or_halfway_is_rolled_back(load, tag, error):
    model, state = tagged("own", 1), tagged(tag, 0).state_dict()
    before, state["unexpected"] = copy.deepcopy(model), torch.ones(1)
    with pytest.raises(error):
        load(model, state)
    model(torch.ones(4))
    assert_same_tagged(model, before)


@pytest.mark.parametrize("load", [mg.load, mg.rewind])
def test_a_packed_model_is_rolled_back(load):
    saved, model = (
        mg.pack(mg.freeze(mg.prune(mlp(), {"*.weight": mg.at[row]}), {"0.weight": mg.at[3]}))
        for row in (0, 1)
    )
    before, state = copy.deepcopy(model), saved.state_dict()
    state["unexpected"] = torch.ones(1)
    with pytest.raises(mg.MaskError, match="unexpected"):
        load(model, state)
    assert_same(model, before)


@pytest.mark.parametrize("load", [mg.load, mg.rewind])
def test_a_model_on_the_meta_device_is_refused(load):
    with pytest.raises(mg.MaskError, match="meta device"):
        load(mlp().to("meta"), mlp().state_dict())
