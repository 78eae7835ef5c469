"""`add_gates(units=)`: one gate for each unit."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import maskgrad as mg

X = torch.randn(5, 4)


class Net(nn.Module):
    """`joint` reads two groups of units, and the first group has two readers."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 2)
        self.joint, self.side = nn.Linear(5, 2), nn.Linear(3, 2)

    def forward(self, x, factors=(1, 1)):
        left, right = self.left(x).relu() * factors[0], self.right(x).relu() * factors[1]
        return self.joint(torch.cat([left, right], -1)) + self.side(left)


def gated():
    model = Net().eval()
    twin = copy.deepcopy(model)
    gates = mg.add_gates(model, mg.gates.HardConcrete, units=mg.Units(model, X))
    for gate in gates.values():
        nn.init.uniform_(gate.logits, -1, 1)
    factors = [gates[f"{name}.weight"](None) for name in ("left", "right")]
    return model, twin, gates, factors


def test_a_gate_scales_its_units_for_all_their_readers():
    model, twin, gates, factors = gated()
    outputs = model(X), twin(X, factors)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sum(), list(gates.parameters())) for y in outputs))
    assert_close(mg.penalty(model), sum(gate.penalty() for gate in gates.values()))
    assert len([key for key in model.state_dict() if "gate" in key]) == 2


@pytest.mark.parametrize(
    "convert",
    [mg.bake, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
)
def test_baking_and_copying(convert):
    model, twin, _, factors = gated()
    assert_close(convert(model)(X), twin(X, factors))
    assert mg.remove_gates(model).state_dict().keys() == twin.state_dict().keys()


def test_a_file_brings_the_gates_values(tmp_path):
    (model, *_), (fresh, *_) = gated(), gated()
    mg.save(model, tmp_path / "model")
    mg.load(fresh, tmp_path / "model")
    assert fresh(X).equal(model(X)) and mg.summary(fresh).density == mg.summary(model).density


def test_params_and_exclude_name_groups():
    model = Net()
    units = mg.Units(model, X)
    for options, message in [
        ({"units": "heads"}, "expected an mg.Units"),
        ({"units": units, "params": "side.*"}, "left.weight"),
        ({"units": units, "exclude": "*"}, "no group is left"),
    ]:
        with pytest.raises(mg.MaskError, match=message):
            mg.add_gates(model, mg.gates.TopK, **options)
    with pytest.raises(mg.MaskError, match="lacks it"):
        mg.add_gates(nn.Linear(2, 2), mg.gates.TopK, units=units)
    assert list(mg.add_gates(model, mg.gates.TopK, units=units, exclude="left.*")) == [
        "right.weight"
    ]
