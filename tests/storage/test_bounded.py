"""Bounds and frozen statistics in files."""

import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import maskgrad as mg


def plain():
    return nn.Sequential(mg.SparseLinear(3, 3, torch.ones(3, 3).tril()), nn.BatchNorm1d(3))


def constrained():
    model = mg.freeze(plain(), {"1.weight": mg.at[:2]}, statistics=True)
    mg.bound(model, {"0.weight": mg.at[:, 0]}, min=0)
    mg.bound(model, {"0.weight": mg.at[2, 1]}, max=-0.25)
    return mg.bound(model, {"1.bias": True}, min=-1, max=1)


def assert_constrained(model):
    found, inf = mg.bounds(model), math.inf
    assert {name: [side.tolist() for side in pair] for name, pair in found.items()} == {
        "0.values": [[0, 0, -inf, 0, -inf, -inf], [inf, inf, inf, inf, -0.25, inf]],
        "1.bias": [[-1] * 3, [1] * 3],
    }
    model(torch.randn(4, 3))
    assert (model[1].running_mean != 0).tolist() == [False, False, True]


def test_a_stored_file_with_bounds_still_loads():
    mg.load(model := plain(), Path(__file__).with_name("format-2-bounds.safetensors"))
    assert_constrained(model)


@pytest.mark.parametrize("only", [None, "trainable", "masks"])
def test_they_make_format_2_and_a_load_is_undone_to_the_bit(only, tmp_path):
    for model, number in ((plain(), "1"), (constrained(), "2")):
        mg.save(model, tmp_path / "file", only)
        with safe_open(tmp_path / "file", "pt") as file:
            assert file.metadata()["maskgrad.format"] == number
    model = mg.bound(plain(), {"0.bias": True}, max=0)
    before = [p.detach().clone() for p in model.parameters()], mg.bounds(model)
    with mg.load(model, tmp_path / "file"):
        assert_constrained(model)
    torch.testing.assert_close(([*model.parameters()], mg.bounds(model)), before, rtol=0, atol=0)
    model(torch.randn(4, 3))
    assert model[1].running_mean.all()
