"""Gated and packed weights inside models and calls that do unusual things with them."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForMaskedLM

import maskgrad as mg
from tests.oracle import train
from tests.tables import Tied

IDS = torch.arange(7)


def half_open(weight):
    return mg.gates.HardConcrete(weight, init=0.0)


def gate(model):
    mg.add_gates(model, half_open)
    return model


def pack(model):
    return mg.pack(mg.freeze(model, {"*weight": mg.at[0]}))


@pytest.mark.parametrize("alias", ["embed", "head"])
@pytest.mark.parametrize(
    ("do", "undo"), [(gate, mg.bake), (gate, mg.remove_gates), (pack, mg.unpack), (pack, mg.bake)]
)
def test_undoing_on_one_alias_reaches_all(alias, do, undo):
    model = copy.deepcopy(do(Tied().eval()))
    expected = undo(copy.deepcopy(model))
    undo(getattr(model, alias))
    assert model.head.weight is model.embed.weight
    assert list(model.state_dict()) == list(expected.state_dict())
    assert torch.equal(model(IDS), expected(IDS))


@pytest.mark.parametrize("do", [gate, pack])
def test_a_later_encoder_layer_with_a_padding_mask(do):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 4)
    do(model.layers[1])
    padding = torch.tensor([[False, False, True], [False, False, False]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        got = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(got[~padding], expected[~padding])


def test_transformers_ties_gated_weights_again():
    config = BertConfig(
        vocab_size=7, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = gate(BertForMaskedLM(config).eval())
    expected = model(IDS[None]).logits
    model.tie_weights()
    assert torch.equal(model(IDS[None]).logits, expected)


@pytest.mark.parametrize("do", [gate, pack])
def test_inference_mode(do):
    model, x = nn.Linear(3, 3).eval(), torch.ones(3)
    with torch.inference_mode():
        twin = copy.deepcopy(do(model))
    with torch.no_grad():
        torch.testing.assert_close(twin(x), model(x))
    train(model, x)
    expected = model(x)
    with torch.inference_mode():
        mg.bake(model)
    torch.testing.assert_close(model(x), expected)
    train(model, x)


class Custom(nn.Linear):
    def forward(self, x):
        if x is None:
            with mg.masked(self, torch.zeros(())):
                return self.weight.sum()
        first = x @ self.weight
        torch._dynamo.graph_break()
        return first - x @ self.weight


def test_a_block_inside_the_gated_modules_own_forward():
    assert gate(Custom(3, 3))(None) == 0


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_one_draw_across_a_graph_break():
    torch.compiler.reset()
    assert not torch.compile(gate(Custom(3, 3)), backend="eager")(torch.ones(3)).any()


@pytest.mark.parametrize(
    "call",
    [
        lambda layer: setattr(layer, "gate_of_weight", nn.Identity()),
        lambda layer: delattr(layer, "gate_of_weight"),
        lambda layer: delattr(layer, "weight"),
    ],
)
def test_replacing_a_gate_by_hand_is_refused(call):
    with pytest.raises(mg.MaskError, match="remove_gates"):
        call(gate(nn.Linear(2, 2)))


def test_a_graph_modules_own_weight_is_refused():
    with pytest.raises(mg.MaskError, match="before tracing"):
        mg.add_gates(torch.fx.symbolic_trace(nn.Linear(2, 2)), half_open, "weight")


def test_mask_grad_refuses_reentrant_checkpoints():
    first, second = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(mg.MaskError, match="use_reentrant=False"):
        mg.mask_grad(
            nn.Sequential(first, second),
            lambda: second(checkpoint(first, x, use_reentrant=True)).sum(),
        )


def test_a_write_through_a_packed_state_dict_cannot_fill_pruned_elements():
    layer = pack(mg.prune(nn.Linear(2, 2, bias=False), mg.at[0, 0]))
    layer.state_dict()["weight"].fill_(7)
    with pytest.warns(mg.MaskWarning, match="discarded"):
        assert layer(torch.ones(2))[0] == 7
