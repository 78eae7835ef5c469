"""Checkpoints and casts of packed models, and what they refuse."""

import copy
import pickle

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.oracle import train
from tests.tables import Tied

X = torch.randn(5, 3)
EYE = torch.eye(3).bool()


def masked_model(second=EYE):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    mg.freeze(model, {"0.weight": EYE, "2.weight": mg.at[0]})
    return mg.prune(model, {"1.weight": second, "2.weight": mg.at[:, 0]})


def test_the_state_dict_is_current_and_plain():
    model = mg.pack(masked_model())
    train(model, X)
    state = model.state_dict()
    assert [key for key in state if key < "2"] == [
        *("0.weight_values", "0.bias", "0.weight_positions", "0.weight"),
        *("1.weight_values", "1.bias", "1.weight_positions"),
    ]
    assert torch.equal(state["0.weight"], model[0].weight)
    assert b"maskgrad" not in pickle.dumps(state)
    assert [name for name, _ in model[0].named_buffers()] == ["weight_base", "weight_pattern"]


@pytest.mark.parametrize("packed_source", [True, False])
@pytest.mark.parametrize("how", ["copy", "assign", "meta", "rewind"])
def test_loading(packed_source, how):
    source, model = masked_model(), mg.pack(masked_model())
    train(mg.pack(source) if packed_source else source, X)
    expected = source(X)
    if how == "rewind":
        mg.rewind(model, source.state_dict())
    else:
        model.to("meta" if how == "meta" else "cpu")
        model.load_state_dict(source.state_dict(), assign=how != "copy")
    torch.testing.assert_close(model(X), expected)


def test_dense_values_over_pruned_elements_are_refused_unless_rewinding():
    model, dense = mg.pack(masked_model()), mg.bake(masked_model()).apply(reset).state_dict()
    before = model(X)
    with pytest.raises(mg.MaskError, match=r"1.weight: .* 3 non-zero values .*mg.rewind"):
        model.load_state_dict(dense)
    assert model(X).equal(before)
    torch.testing.assert_close(mg.rewind(model, dense)(X), mg.rewind(masked_model(), dense)(X))


def test_a_load_brings_what_is_pruned_and_a_rewind_does_not():
    saved, model = mg.pack(masked_model(EYE.flip(0))), mg.pack(masked_model())
    mg.rewind(model, saved.state_dict())
    assert model[1].weight.equal(saved[1].weight * ~EYE)
    model.load_state_dict(saved.state_dict())
    assert model(X).equal(saved(X))
    torch.testing.assert_close(mg.masks(model), mg.masks(saved))


def reset(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()


def test_missing_keys_are_reported():
    model = mg.pack(masked_model())
    missing = model.load_state_dict({}, strict=False).missing_keys
    assert sorted(missing) == sorted(model.state_dict())


def test_casts_reach_the_frozen_elements():
    twin = masked_model()
    model = mg.pack(copy.deepcopy(twin)).double()
    torch.testing.assert_close(model(X.double()), twin.double()(X.double()))
    assert {t.dtype for t in model.state_dict().values()} == {torch.float64, torch.int64}


def test_tying_again_after_an_assigning_load():
    model = mg.pack(mg.freeze(Tied(), {"head.weight": mg.at[0]}))
    model.load_state_dict(model.state_dict(), assign=True)
    model.head.weight = model.embed.weight
    assert model.head.weight_values is model.embed.weight_values


def test_unpacking_restores_hidden_frozen_elements_and_gradients():
    model = masked_model()
    model(X).sum().backward()
    gradient = model[2].weight.grad
    mg.unprune(mg.unpack(mg.pack(model)))
    assert mg.trainable(model[2].weight).tolist() == [[False] * 3, [True] * 3, [True] * 3]
    assert torch.equal(model[2].weight.grad, gradient)
    assert b"maskgrad" not in pickle.dumps(mg.bake(mg.pack(model)))


def test_trainable_reads_through_a_packed_weight():
    assert torch.equal(mg.trainable(mg.pack(masked_model())[0].weight), ~EYE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.load_state_dict(mg.pack(masked_model(~EYE)).state_dict()), "pattern"),
        (lambda m: m.load_state_dict({**m.state_dict(), "2.weight": torch.ones(2)}), "shape"),
        (lambda m: mg.prune(m, {"0.bias": True, "1.weight": mg.at[0]}), "1.weight: is packed"),
        (lambda m: mg.freeze(m), "mg.unpack"),
        (lambda m: mg.unfreeze(m), "mg.unpack"),
        (lambda m: mg.unprune(m[1], True), "mg.unpack"),
        (lambda m: mg.set_masks(m, {}), "mg.unpack"),
        (lambda m: mg.freeze(m[0].weight), "computed"),
        (lambda m: m[0].reset_parameters(), "would be lost"),
        (lambda m: m[1].weight.data.add_(1), "would be lost"),
        (lambda m: setattr(m[0], "weight", nn.Parameter(torch.ones(3, 3))), "would be lost"),
        (lambda m: mg.pack(m, torch.int8), "floating-point"),
    ],
)
def test_refusals_change_nothing(call, message):
    model = mg.pack(masked_model())
    before = copy.deepcopy(model)
    with pytest.raises(mg.MaskError, match=message):
        call(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(mg.masks(model), mg.masks(before))


def test_setting_the_same_masks_is_no_change():
    model = mg.pack(masked_model())
    torch.testing.assert_close(mg.masks(mg.set_masks(model, mg.masks(model))), mg.masks(model))


@pytest.mark.parametrize("verb", [mg.pack, mg.unpack, mg.bake])
def test_a_stale_optimizer_refuses_to_step(verb):
    model = masked_model() if verb is mg.pack else mg.pack(masked_model())
    optimizer = train(model, X)
    bias = verb(model)[0].bias.detach().clone()
    with pytest.raises(mg.MaskError, match=r"0.weight: was (un)?packed after this optimizer"):
        train(model, X, optimizer)
    assert torch.equal(model[0].bias, bias)
