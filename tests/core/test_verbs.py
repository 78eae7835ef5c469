"""What each call means, alone and after others."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg
from tests.oracle import same_bits, train

VERBS = ["freeze", "unfreeze", "train_only", "prune", "keep", "unprune"]
MASKS = st.lists(st.booleans(), min_size=3, max_size=3).map(torch.tensor)


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


@given(st.lists(st.tuples(st.sampled_from(VERBS), MASKS), max_size=8))
def test_sequences_of_calls(calls):
    weight = torch.ones(3, requires_grad=True)
    frozen = pruned = ever_pruned = torch.zeros(3, dtype=torch.bool)
    for verb, mask in calls:
        returned = (
            mg.prune(weight, keep=mask) if verb == "keep" else getattr(mg, verb)(weight, mask)
        )
        assert returned is weight
        frozen = {"freeze": frozen | mask, "unfreeze": frozen & ~mask, "train_only": ~mask}.get(
            verb, frozen
        )
        pruned = {"prune": pruned | mask, "keep": pruned | ~mask, "unprune": pruned & ~mask}.get(
            verb, pruned
        )
        ever_pruned = ever_pruned | pruned
        assert torch.equal(mg.trainable(weight), ~(frozen | pruned))
        assert torch.equal(weight == 0, ever_pruned)
        assert weight.requires_grad == (not frozen.all())
        if weight.requires_grad:
            assert torch.equal(torch.autograd.grad(weight.sum(), weight)[0] == 0, frozen | pruned)


def test_train_only_replaces_and_others_accumulate():
    model = mg.freeze(mlp(), {"0.bias": mg.at[0]})
    mg.freeze(model, {"1.bias": mg.at[0]})
    assert list(mg.masks(model)) == ["0.bias", "1.bias"]
    mg.train_only(model, {"0.bias": mg.at[:2]})
    assert [p.requires_grad for p in model.parameters()] == [False, True, False, False]
    assert mg.trainable(model[0].bias).tolist() == [True, True, False]
    assert mg.masks(mg.unfreeze(model)) == {}


def test_unfreezing_part_of_a_switched_off_parameter():
    layer = mg.unfreeze(nn.Linear(2, 2).requires_grad_(False), mg.at[0, 0])
    assert mg.trainable(layer.weight).tolist() == [[True, False], [False, False]]
    assert not layer.bias.requires_grad


def test_integer_parameters_are_passed_over():
    layer = nn.Linear(2, 2)
    layer.count = nn.Parameter(torch.tensor(1), requires_grad=False)
    assert list(mg.masks(mg.freeze(layer, {"*": True}))) == ["weight", "bias"]
    assert mg.masks(mg.unfreeze(layer)) == {}


@pytest.mark.parametrize(
    ("where", "value", "expected"),
    [
        (mg.at[0, 1], 0.1, [[0, 0.1], [0, 0]]),
        (mg.at[:, 0], [1, 2], [[1, 0], [2, 0]]),
        (mg.at[[1, 0], [1, 0]], [1, 2], [[2, 0], [0, 1]]),
        (mg.at[1], [[1, 2], [3, 4]], [[0, 0], [3, 4]]),
        (mg.at[[1, 0]], [[1, 2], [3, 4]], [[3, 4], [1, 2]]),
        (mg.at[1], [[1], [2]], [[0, 0], [2, 2]]),
        ([[1, 1], [0, 1]], [1, 2, 3], [[1, 2], [0, 3]]),
        ([[1, 1], [0, 1]], torch.tensor([[1], [2]]), [[1, 1], [0, 2]]),
        (True, {"weight": 3}, [[3, 3], [3, 3]]),
    ],
)
def test_value(where, value, expected):
    layer = nn.Linear(2, 2).double()
    nn.init.zeros_(layer.weight)
    assert mg.freeze(layer, where, value=value).weight.tolist() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: mg.prune(m, {"0.weight": True, "1.bias": [1, 0]}), "1.bias: got a mask"),
        (lambda m: mg.prune(m), "neither"),
        (lambda m: mg.prune(m, {}, keep={}), "both"),
        (lambda m: mg.train_only(m, {"0.bias": True, "2.bias": True}), "matches no"),
        (lambda m: mg.train_only(m, None), "expected the elements"),
        (lambda m: mg.freeze(m, {"*.bias": True}, value=1), "1.bias.*pruned element"),
        (lambda m: mg.freeze(m, {"0.*": True}, value=torch.ones(3, 3)), "0.bias: got a value"),
        (lambda m: mg.freeze(m, {"0.bias": True}, value=1j), "complex"),
        (lambda m: mg.freeze(m, {"0.bias": True}, value="a"), "expected numbers"),
        (lambda m: mg.freeze(m, {"0.bias": True}, value={"1.bias": 0}), "no selection"),
        (lambda m: mg.freeze(m[0], torch.eye(3).flip(0), value=[1, 2, 3]), "could be one per"),
        (lambda m: mg.unprune(m, optimizer="adam"), "optimizer"),
        (lambda m: mg.set_masks(m, {"0.bias": torch.ones(3)}), "mg.Masks"),
        (lambda m: mg.set_masks(m, {"0.bias": mg.Masks(True, [1, 0])}), "0.bias"),
        (lambda m: mg.rewind(m, {**mlp().state_dict(), "1.bias": torch.ones(2)}), "size mismatch"),
        (lambda m: mg.rewind(m, {"0.bias": torch.ones(3)}), "Missing"),
        (lambda m: mg.trainable(m), "mg.masks"),
        (lambda m: mg.masks(m[0].weight), "expected a torch.nn.Module"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    model = mg.prune(mlp(), {"1.bias": mg.at[0]})
    before = copy.deepcopy(model)
    with pytest.raises(mg.MaskError, match=message):
        call(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(mg.masks(model), mg.masks(before))


def test_masks_are_copies_and_pruned_wins():
    layer = mg.prune(mg.freeze(nn.Linear(3, 1), mg.at[0, :2]), mg.at[0, 1:])
    frozen, pruned = mg.masks(layer)["weight"]
    assert (frozen.tolist(), pruned.tolist()) == ([[True, False, False]], [[False, True, True]])
    pruned.fill_(False)
    assert not mg.trainable(layer.weight).any()


def test_set_masks_gives_an_average_the_current_mask():
    model = mg.prune(mlp(), {"0.bias": mg.at[0]})
    average = torch.optim.swa_utils.AveragedModel(model)
    mg.prune(mg.unprune(model), {"1.weight": torch.eye(3)})
    mg.freeze(model, {"1.bias": True})
    mg.set_masks(average, mg.masks(model))
    torch.testing.assert_close(mg.masks(average.module), mg.masks(model))
    assert not average.module[1].weight.diagonal().any()


def test_a_checkpoint_with_zeros_keeps_them():
    model = mlp()
    model[0].weight.data.tril_()
    train(mg.prune(model, where={"*.weight": lambda w: w == 0}), torch.randn(4, 3))
    assert int(model[0].weight.count_nonzero()) == 6


def test_rewind_is_quiet_and_takes_wrapped_names():
    model = mlp()
    start = copy.deepcopy(nn.DataParallel(model).state_dict())
    train(mg.prune(model, {"0.weight": torch.eye(3)}), torch.randn(4, 3))
    assert mg.rewind(model, start) is model
    assert same_bits(model[0].weight, start["module.0.weight"].masked_fill(torch.eye(3) > 0, 0))
    assert start["module.0.weight"].all()


def test_unpruned_elements_restart_from_zero():
    layer = mg.prune(nn.Linear(1, 1), True)
    layer.weight.data.fill_(1)
    assert mg.unprune(layer).weight.item() == 0


def test_bake_switches_on_only_what_the_library_switched_off():
    model = mlp()
    model[1].bias.requires_grad_(False)
    model = mg.bake(copy.deepcopy(mg.freeze(model)))
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False]
