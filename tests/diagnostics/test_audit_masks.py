"""Masks that do more, or less, than their user believes."""

import pytest
import torch
from torch import nn

import maskgrad as mg
from maskgrad.diagnostics.auditing.recording import forward, self_test
from tests.diagnostics.models import BODY, Net, audit, found, only

UNITS = torch.tensor([True, False, True, False])
# A layer with 4 units, its axis of outputs, and the shape of its input.
LAYERS = {
    "linear": (lambda bias: nn.Linear(3, 4, bias=bias), 0, (6, 3)),
    "convolution": (lambda bias: nn.Conv1d(2, 4, 3, bias=bias), 0, (6, 2, 7)),
    "grouped": (lambda bias: nn.Conv1d(4, 4, 3, groups=2, bias=bias), 0, (6, 4, 7)),
    "transposed": (lambda bias: nn.ConvTranspose1d(2, 4, 3, bias=bias), 1, (6, 2, 5)),
}
NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "after a relu": lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm1d(4)),
}


def audit_on(model, x):
    return mg.audit(model, lambda: (model(x) - 1).square().mean())


def with_pruned_units(layer, *after, bias=True):
    make, axis, shape = LAYERS[layer]
    model = nn.Sequential(make(bias), *after, nn.Tanh())
    mg.prune(model, where={"0.weight": mg.at[:, UNITS] if axis else mg.at[UNITS]})
    return model, torch.randn(shape)


def assert_the_fix_silences_the_units(finding, model, x):
    exec(finding.fix.partition(": ")[2], {"mg": mg, "model": model})
    for training in (True, False):
        assert "constant-unit" not in dict(found(audit_on(model.train(training), x)))
        assert not model(x)[:, UNITS].any() and model(x)[:, ~UNITS].any()


@pytest.mark.parametrize("layer", LAYERS)
def test_a_pruned_unit_that_emits_its_own_bias(layer):
    model, x = with_pruned_units(layer)
    finding = only(audit_on(model, x), "constant-unit", "0.bias")
    assert "2 of the 2 wholly pruned units of 0.weight" in finding.message
    assert_the_fix_silences_the_units(finding, model, x)
    assert audit_on(*with_pruned_units(layer, bias=False)).ok


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_a_pruned_unit_that_emits_the_bias_of_a_normalisation(norm, bias):
    model, x = with_pruned_units("convolution", NORMS[norm](), bias=bias)
    model(x)
    name = "1.1.bias" if norm == "after a relu" else "1.bias"
    assert_the_fix_silences_the_units(only(audit_on(model, x), "constant-unit", name), model, x)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_the_scale_of_a_normalisation_that_does_not_centre_the_unit(norm):
    model, x = with_pruned_units("linear", norm(4))
    mg.prune(model.eval(), where={"1.bias": UNITS})
    assert model(x)[:, UNITS].all()
    finding = only(audit_on(model, x), "constant-unit", "1.weight")
    assert_the_fix_silences_the_units(finding, model, x)


def test_units_that_are_packed_or_sparse_already_or_have_a_frozen_bias():
    model, x = nn.Linear(64, 4), torch.randn(6, 64)
    mg.prune(model, where={"weight": torch.rand(4, 64) < 0.5})
    assert audit_on(model, x).ok
    mg.prune(model, where={"weight": mg.at[UNITS]})
    only(audit_on(mg.freeze(model, {"bias": UNITS}), x), "constant-unit", "bias")
    only(audit_on(mg.pack(model), x), "constant-unit", "bias")


def test_the_first_unit_of_an_autoregressive_layer_is_meant_to_be_constant():
    layer = mg.prune(nn.Linear(32, 32), keep={"weight": torch.ones(32, 32).tril(-1).bool()})
    assert audit_on(layer, torch.randn(6, 32)).ok


def test_a_constant_that_nothing_reads_is_no_finding():
    model = mg.prune(Net(), where={"body.weight": mg.at[0], "head.weight": mg.at[:, 0]})
    assert audit(model).ok


@pytest.mark.parametrize("finish", [lambda model: model, mg.pack])
def test_a_layer_that_pruning_has_emptied(finish):
    report = audit(finish(mg.prune(Net(), where={"head.weight": True})))
    finding = only(report, "zero-grad", *BODY)
    assert "head.weight is wholly pruned" in finding.message and 'scope="layer"' in finding.fix
    only(audit(finish(mg.prune(Net(), where={"body.weight": True}))), "empty-layer", "body.weight")


def test_an_emptied_sparse_layer():
    layer = mg.prune(mg.SparseLinear(3, 3, torch.eye(3).bool()), where={"values": True})
    only(audit_on(layer, torch.ones(3)), "empty-layer", "values")


@pytest.mark.parametrize("where", [True, mg.at[:2]])
@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_a_frozen_normalisation_whose_statistics_move(norm, where):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 3), NORMS[norm]()), torch.randn(6, 2, 7)
    assert audit_on(mg.freeze(model, {"1.bias": where}), x).ok
    mg.freeze(model, {"1.weight": where})
    assert "statistics=True" in only(audit_on(model, x), "running-statistics", "1.weight").fix
    assert not model[1].running_mean.any()
    model[1].eval()
    assert audit_on(model, x).ok


@pytest.mark.parametrize("options", [{"momentum": 0.0}, {"track_running_stats": False}])
def test_a_frozen_normalisation_whose_statistics_stay(options):
    model = nn.Sequential(nn.Linear(3, 4), mg.freeze(nn.BatchNorm1d(4, **options)))
    assert audit_on(model, torch.randn(6, 3)).ok


def test_trained_statistics_move_only_if_the_user_lets_them():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(6, 3)
    for _ in range(2):
        model(x)
    where = {"0.weight": mg.at[:, :2], "*.bias": True, "1.weight": True}
    assert audit_on(mg.freeze(model, where), x + 3).ok
    mg.freeze(model, where, statistics=False)
    only(audit_on(model, x + 3), "running-statistics", "1.weight")


def test_gates_excuse_only_the_statistics_behind_them():
    model = mg.freeze(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 4), nn.BatchNorm1d(4)))
    mg.add_gates(model, mg.gates.TopK)
    only(audit_on(model, torch.randn(6, 3)), "running-statistics", "0.weight")


def sharing(first, second):
    model = nn.ParameterList([nn.Parameter(first), nn.Parameter(second)])
    mg.freeze(model, {"0": True})
    return model, lambda: model[0].sum() * model[1].square().sum()


@pytest.mark.parametrize("view", [torch.t, torch.flatten, lambda w: w[1:, 2], lambda w: w.detach()])
def test_a_frozen_weight_that_shares_memory_with_a_trainable_one(view):
    model, loss = sharing(memory := torch.rand(3, 4), view(memory))
    assert "with 1," in only(mg.audit(model, loss), "shared-memory", "0").message


def test_one_storage_is_not_shared_memory():
    memory = torch.rand(3, 4)
    assert mg.audit(*sharing(memory[:, ::2], memory[:, 1::2])).ok
    model, loss = sharing(memory[:2], memory[1:])
    assert mg.audit(mg.freeze(model, {"1": mg.at[0]}), loss).ok


def test_the_probe_of_torch_passes_and_would_notice_a_change(monkeypatch):
    assert self_test.check_tracing.__wrapped__()
    monkeypatch.setattr(forward, "in_custom_function", lambda: False)
    assert not self_test.check_tracing.__wrapped__()
