"""Files of shrunk models, which are format 2."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import maskgrad as mg
from maskgrad.storage import Inventory, capture, write_file
from tests.storage.models import snapshot

IMAGES = torch.linspace(-1, 1, 64).view(2, 2, 4, 4)


def full_size():
    layers = nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, 6, 1, groups=6), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 2)).eval()


def shrunk():
    model = full_size()
    mg.prune(model, keep=mg.Units(model, IMAGES).select(mg.scores.magnitude(model), 0.5))
    return mg.prune(mg.shrink(model, IMAGES), {"5.weight": mg.at[0, 0]})


def format_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["maskgrad.format"], "shrunk" in file.metadata()["maskgrad.manifest"]


def test_only_a_shrunk_model_needs_format_2(path):
    mg.save(mg.shrink(full_size(), IMAGES), path)
    assert format_of(path) == ("1", False)
    mg.save(copy.deepcopy(shrunk()), path)
    assert format_of(path) == ("2", True)
    mg.load(model := full_size(), path)
    mg.save(model, path)
    assert format_of(path) == ("2", True)


def test_a_stored_file_of_format_2_still_loads():
    mg.load(model := full_size(), Path(__file__).with_name("format-2.safetensors"))
    assert (model[0].out_channels, model[2].groups, mg.summary(model).pruned) == (3, 3, 1)
    expected = torch.tensor([[-0.0484, 0.11133], [-0.08754, 0.0259]])
    torch.testing.assert_close(model(IMAGES), expected, rtol=0, atol=1e-4)


def test_the_load_is_exact_and_can_be_undone(path):
    small, model = shrunk(), mg.freeze(full_size(), {"0.weight": mg.at[0], "0.bias": True})
    mg.save(small, path)
    before, text, optimizer = snapshot(model), repr(model), torch.optim.SGD(model.parameters())
    with mg.load(model, path):
        assert snapshot(model) == snapshot(small) and repr(model) == repr(small)
        with pytest.raises(mg.MaskError, match=r"replaced by mg\.load"):
            optimizer.step()
    assert snapshot(model) == before and repr(model) == text
    optimizer.step()
    mg.save(model, path)
    assert format_of(path) == ("1", False)


def test_an_undo_follows_a_cast(path):
    mg.save(shrunk(), path)
    model = full_size()
    expected = snapshot(copy.deepcopy(model).double())
    with mg.load(model, path):
        model.double()
    assert snapshot(model) == expected


def test_a_model_that_is_already_small_keeps_its_parameters(path):
    mg.save(shrunk(), path, only="masks")
    model = shrunk()
    weight = model[0].weight
    mg.load(model, path)
    assert model[0].weight is weight


@pytest.mark.parametrize("only", ["masks", "trainable"])
def test_a_file_without_all_values_does_not_cut(path, only):
    mg.save(mg.freeze(shrunk(), {"0.weight": mg.at[0]}), path, only=only)
    with pytest.raises(mg.MaskError, match="does not hold all its values"):
        mg.load(full_size(), path)


@pytest.mark.parametrize(
    "claim",
    [
        {"0.weight": [7, 2, 3, 3]},
        {"0.weight": [2, 2, 3, 3]},
        {"0.weight": [3]},
        {"0.out_channels": 0},
        {"0.training": 1},
        {"9.weight": [1]},
        {"0.weight": "small"},
    ],
)
def test_sizes_that_do_not_fit_change_nothing(path, claim):
    contents = capture(Inventory(shrunk()), "all")
    contents.manifest.shrunk.update(claim)
    write_file(contents, path)
    model = mg.prune(full_size(), {"0.weight": mg.at[0]})
    before, text = snapshot(model), repr(model)
    with pytest.raises(mg.MaskError):
        mg.load(model, path)
    assert snapshot(model) == before and repr(model) == text
    torch.optim.SGD(model.parameters()).step()


def test_redo_cuts_the_model_again(path):
    mg.save(shrunk(), path)
    model = full_size()
    before, handle = (snapshot(model), repr(model)), mg.load(model, path)
    loaded = snapshot(model), repr(model)
    for _ in range(2):
        handle.undo()
        assert (snapshot(model), repr(model)) == before
        handle.redo()
        assert (snapshot(model), repr(model)) == loaded
