"""Inference skips the look at pruned elements, as long as nothing can have written to them."""

import pytest
import torch
from torch import nn

import maskgrad as mg
from maskgrad.core.masks.tensors import bits
from tests.oracle import random_masks
from tests.tables import build

X = torch.ones(4)


@pytest.mark.parametrize("kind", ["linear", "conv2d", "embedding", "lstm_cell", "encoder", "tied"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_later_calls_do_not_read_the_weights(kind, mode, monkeypatch):
    model, x = build(kind)
    mg.prune(model.eval(), random_masks(model))
    with mode():
        expected = model(x)
        monkeypatch.setattr(bits, "any_dropped", None)
        assert model(x).equal(expected)


WRITES = {
    "data": lambda layer: layer.weight.data[0, 0].fill_(1),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(1),
    "assigned": lambda layer: setattr(layer.weight, "data", torch.ones(4, 4)),
    "out": lambda layer: torch.ones(4, 4, out=layer.weight.data),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_is_still_caught(write):
    layer = mg.prune(nn.Linear(4, 4), mg.at[0, 0])
    with torch.no_grad():
        for _ in range(5):
            layer(X), layer(X)
            WRITES[write](layer)
            with pytest.warns(mg.MaskWarning, match="discarded"):
                layer(X)
            assert layer.weight[0, 0] == 0


def test_a_write_through_an_earlier_numpy_view_is_caught():
    layer = mg.prune(nn.Linear(4, 4), mg.at[0, 0])
    view = layer.weight.detach().numpy()
    with torch.no_grad():
        layer(X)
        view[0, 0] = 1
        with pytest.warns(mg.MaskWarning, match="discarded"):
            layer(X)


def test_parameters_in_one_buffer_each_notice_a_write():
    model, flat = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4, 4)
    model[0].weight.data, model[1].weight.data = flat
    mg.prune(model, {"*.weight": mg.at[0, 0]})
    with torch.no_grad():
        model(X)
        model[1].weight.data[0, 0] = 1
        with pytest.warns(mg.MaskWarning, match=r"1\.weight"):
            model(X)


def test_pretrained_weights_leave_their_file_so_that_they_can_be_watched(tmp_path, monkeypatch):
    from transformers import ResNetConfig, ResNetModel

    ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])).save_pretrained(
        tmp_path
    )
    model, x = ResNetModel.from_pretrained(tmp_path), torch.randn(1, 3, 8, 8)
    mg.prune(model, {"*convolution.weight": mg.at[:, 0]})
    with torch.no_grad():
        expected = model(x).pooler_output
        monkeypatch.setattr(bits, "any_dropped", None)
        assert model(x).pooler_output.equal(expected)
