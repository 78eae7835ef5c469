"""Scalars, biases, weights that need no gradient, and checkpoints of the other kind of layer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.tools.kinds import KEEP, OTHER, X, assert_trains_as, build, twin_of


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_pruned_scalar(shape, tmp_path):
    model = nn.Linear(4, 4)
    model.scale = nn.Parameter(torch.full(shape, 2.0))
    mg.pack(mg.prune(model, {"scale": True}))
    model.load_state_dict(copy.deepcopy(model).double().state_dict())
    mg.save(model, tmp_path / "model")
    mg.load(model, tmp_path / "model")
    assert model.scale.equal(torch.zeros(shape))
    assert mg.masks(mg.unpack(model))["scale"].pruned.equal(torch.full(shape, True))


@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.MultiheadAttention(16, 2), [X, X, X]),
        (lambda: nn.LSTM(16, 4), [X]),
        (lambda: nn.GRUCell(16, 4), [X]),
        (lambda: nn.Conv1d(6, 4, 3), [X]),
        (lambda: nn.LayerNorm(16), [X]),
    ],
)
def test_each_parameter_packed_alone(make, inputs, verb):
    for name, _ in make().named_parameters():
        twin = verb(make(), {name: mg.at[0]})
        model = mg.pack(copy.deepcopy(twin))
        outputs = [each(*inputs) for each in (model, twin)]
        assert_close(*outputs)
        for output in outputs:
            output[0].square().sum().backward()
        assert_close(mg.unpack(model).get_parameter(name).grad, twin.get_parameter(name).grad)


@pytest.mark.parametrize("switch_off", [mg.freeze, lambda model: model.requires_grad_(False)])
def test_a_pruned_weight_that_needs_no_gradient(switch_off, tmp_path):
    twin = switch_off(build("pruned"))
    model = mg.pack(copy.deepcopy(twin))
    assert model[0].weight_values.shape == (KEEP.sum(),) and type(model[2]) is nn.Linear
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert_close(model(X), twin(X))
    assert_close(mg.masks(model), mg.masks(twin))
    for source, target in [
        (model, build("pruned", 1)),
        (twin, mg.pack(switch_off(build("pruned", 1)))),
    ]:
        mg.save(source, tmp_path / "model")
        mg.load(target, tmp_path / "model")
        assert_close(target(X), twin(X))
    flags = [
        [p.requires_grad for p in mg.bake(copy.deepcopy(m)).parameters()] for m in (model, twin)
    ]
    assert flags[0] == flags[1]
    assert_trains_as(model.requires_grad_(), twin_of("pruned"))


@pytest.mark.parametrize("keep", [KEEP, OTHER])
@pytest.mark.parametrize("source", ["sparse", "packed-pruned"])
@pytest.mark.parametrize("target", ["sparse", "packed-pruned"])
def test_sparse_layers_and_packed_weights_load_each_others_checkpoints(source, target, keep):
    model = build(target, seed=1, keep=keep)
    model.load_state_dict(build(source).state_dict())
    assert_trains_as(model, twin_of("pruned"))


def test_a_sparse_layer_refuses_frozen_values_that_it_cannot_hold():
    model = build("sparse", seed=1)
    with pytest.raises(mg.MaskError, match="non-zero values where this sparse weight is pruned"):
        model.load_state_dict(build("packed-frozen").state_dict())
    assert_trains_as(model, twin_of("sparse", seed=1))


@pytest.mark.parametrize("variant", ["sparse", "packed-pruned", "gated"])
def test_backward_uses_the_pattern_and_gate_of_its_forward_pass(variant):
    model, x = build(variant), X.clone().requires_grad_()
    inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
    expected, loss = torch.autograd.grad(model(x).sum(), inputs), model(x).sum()
    if variant == "gated":
        model[0].gate_of_weight.density = 0.1
    else:
        model[0].weight_pattern.copy_(build(variant, keep=OTHER)[0].weight_pattern.clone())
    try:
        found = torch.autograd.grad(loss, inputs)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_close(found, expected)
