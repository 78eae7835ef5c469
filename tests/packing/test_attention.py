"""Packed attention and encoders against dense ones in float64."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg
from tests.packing.twins import MASKINGS, Operations, assert_alike, twins

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@given(st.data(), st.sampled_from([*MASKINGS, "some pruned"]))
def test_any_attention_equals_the_dense_one(data, masking):
    torch.manual_seed(0)
    flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    options = {flag: data.draw(st.booleans()) for flag in flags}
    kind = data.draw(st.sampled_from(["self", "cross", "three", "other widths"]))
    widths = {"kdim": 3, "vdim": 5} if kind == "other widths" else {}
    layer = nn.MultiheadAttention(8, 2, **options, **widths).train(data.draw(st.booleans()))
    if options["bias"]:
        nn.init.normal_(layer.in_proj_bias), nn.init.normal_(layer.out_proj.bias)
    batch, keys = data.draw(st.sampled_from([(), (3,)])), 4 if kind == "self" else 6

    def sequence(length, width):
        shape = (*batch, length) if layer.batch_first else (length, *batch)
        return torch.randn(*shape, width, requires_grad=True)

    query = sequence(4, 8)
    key = query if kind == "self" else sequence(keys, layer.kdim)
    value = key if kind in ("self", "cross") else sequence(keys, layer.vdim)
    is_bool = data.draw(st.booleans())

    def mask(*shape):
        hidden = (torch.rand(shape) < 0.4).index_fill(-1, torch.tensor(0), False)
        return hidden if is_bool else torch.randn(shape).masked_fill(hidden, -torch.inf)

    call = {flag: data.draw(st.booleans()) for flag in ("need_weights", "average_attn_weights")}
    if data.draw(st.booleans()):
        call["key_padding_mask"] = mask(*batch, keys)
    form = data.draw(st.sampled_from([None, "shared", "for each head", "causal"]))
    if form == "causal":
        later = torch.ones(4, keys, dtype=torch.bool).triu(1)
        additive = torch.zeros(4, keys).masked_fill(later, -torch.inf)
        call.update(is_causal=True, attn_mask=later if is_bool else additive)
    elif form:
        call["attn_mask"] = mask(*[6 if batch else 2] * (form != "shared"), 4, keys)
    order = data.draw(st.integers(1, 2)) if call["need_weights"] else 1
    inputs = (query, key, value, call)
    assert_alike(twins(layer, masking), inputs, lambda m, q, k, v, call: m(q, k, v, **call), order)


def encoder(dropout=0.0):
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def test_dropout_draws_as_in_the_dense_model():
    x = torch.randn(2, 5, 32, dtype=torch.float64)
    assert_alike(twins(encoder(0.3).double()), (x,))


@pytest.mark.parametrize("part", ["", "in_proj", "out_proj", "linear"])
@pytest.mark.parametrize("how", ["training", "inference", "padded"])
def test_an_encoder_forms_no_dense_weight(part, how):
    model = encoder().train(how == "training")
    names = [name for name, p in model.named_parameters() if part in name and p.ndim == 2]
    packed, dense, _ = twins(model, names=names)
    x = torch.randn(2, 3, 32)
    padding = torch.tensor([[False, False, True], [False] * 3]) if how == "padded" else None
    with torch.set_grad_enabled(how == "training"):
        expected = dense.float()(x, src_key_padding_mask=padding)
        torch.testing.assert_close(packed(x, src_key_padding_mask=padding), expected)
        with Operations() as operations:
            packed(x, src_key_padding_mask=padding)
    # Only torch's fused attention takes the nested batch, if its own weights are not packed.
    if (part, how) != ("out_proj", "padded"):
        assert operations.names.count("maskgrad::linear") == len(names)
        assert operations.largest < 32 * 32


def test_a_decoder_forms_no_dense_weight():
    models = twins(nn.TransformerDecoderLayer(32, 2, 32, 0.0))
    inputs = torch.randn(3, 2, 32), torch.randn(4, 2, 32)
    assert_alike(models, inputs)
    with Operations() as operations:
        models[0](*inputs).sum().backward()
    assert operations.largest < 32 * 32


def test_compiled_inference_keeps_the_kernels():
    packed, dense, _ = twins(encoder().eval())
    x, targets = torch.randn(2, 3, 32), []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(packed, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(x), dense.float()(x))
    assert targets.count("maskgrad.linear.default") == 8


@pytest.mark.parametrize("name", ["in_proj_weight", "out_proj.weight"])
def test_a_gate_on_one_projection(name):
    packed, dense, _ = twins(nn.MultiheadAttention(8, 2).double())
    for each in (packed, dense):
        mg.add_gates(each, lambda weight: mg.gates.HardConcrete(weight, init=0.0), name)
    x = torch.randn(3, 2, 8, dtype=torch.float64)
    torch.testing.assert_close(packed.eval()(x, x, x), dense.eval()(x, x, x))


def test_baking_leaves_no_hook_behind():
    assert b"maskgrad" not in pickle.dumps(mg.bake(twins(encoder())[0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"attn_mask": torch.zeros(1, 3)}, "shape of the 2D attn_mask"),
        ({"key_padding_mask": torch.zeros(1, 3)}, "key_padded_mask"),
        ({"attn_mask": torch.zeros(3, 3, dtype=torch.int64)}, "only bool and floating"),
        ({"is_causal": True}, "Need attn_mask"),
    ],
)
def test_wrong_masks_get_the_errors_of_torch(call, message):
    x = torch.randn(3, 2, 8)
    with pytest.raises((RuntimeError, AssertionError), match=message):
        twins(nn.MultiheadAttention(8, 2))[0](x, x, x, **call)
