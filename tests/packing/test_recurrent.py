"""Packed recurrent layers against dense ones in float64."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import maskgrad as mg
from maskgrad.layers.packing import recurrent
from tests.packing.twins import MASKINGS, Operations, assert_alike, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
KINDS = {
    "tanh": (nn.RNN, nn.RNNCell, {}),
    "relu": (nn.RNN, nn.RNNCell, {"nonlinearity": "relu"}),
    "gru": (nn.GRU, nn.GRUCell, {}),
    "lstm": (nn.LSTM, nn.LSTMCell, {}),
}


def stepping(is_forced=True):
    """Layers as small as these would go to torch's fused function."""
    return patch.object(recurrent, "_STEP_COST", -math.inf if is_forced else math.inf)


def first_state(kind, *shapes):
    state = tuple(torch.randn(shape, requires_grad=True) for shape in shapes)
    return state if kind == "lstm" else state[0]


@given(st.data(), st.sampled_from([*KINDS, "lstm", "lstm"]), st.sampled_from(MASKINGS))
def test_any_layer_equals_the_dense_one(data, kind, masking):
    torch.manual_seed(0)
    bias, batch_first, both_ways, has_state, projects = (data.draw(st.booleans()) for _ in range(5))
    layers, lengths = data.draw(st.integers(1, 3)), data.draw(st.permutations([4, 2, 2, 1]))
    form = data.draw(st.sampled_from(["padded", "packed", "unbatched"]))
    make, _, options = KINDS[kind]
    options = {**options, "proj_size": 3} if kind == "lstm" and projects else options
    layer = make(
        5, 6, layers, bias=bias, batch_first=batch_first, bidirectional=both_ways, **options
    )
    batch = () if form == "unbatched" else (4,)
    x = torch.randn(*((*batch, 7) if batch_first else (7, *batch)), 5, requires_grad=True)
    leading = (layers * (1 + both_ways), *batch)
    state = first_state(kind, (*leading, layer.proj_size or 6), (*leading, 6))

    def run(model, x, state):
        if form == "packed":
            x = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        return model(x, state if has_state else None)

    order = data.draw(st.integers(1, 2)) if has_state and form != "packed" else 1
    with stepping(data.draw(st.integers(0, 4)) < 4):
        assert_alike(twins(layer, masking), (x, state), run, order)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("masking", ["pruned", "mixed"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_any_cell_equals_the_dense_one(kind, masking, batch):
    _, make, options = KINDS[kind]
    inputs = torch.randn(*batch, 5, requires_grad=True), first_state(kind, *[(*batch, 6)] * 2)
    for order in (1, 2):
        assert_alike(twins(make(5, 6, bias=order == 1, **options), masking), inputs, order=order)


def test_dropout_comes_between_layers_and_in_training_only():
    models = twins(nn.GRU(5, 6, 3, dropout=0.5, bidirectional=True).double())
    x = torch.randn(4, 3, 5, dtype=torch.float64)
    with stepping():
        trained = assert_alike(models, (x,))[0][0]
        evaluated = assert_alike((models[0].eval(), models[1].eval(), models[2]), (x,))[0][0]
    assert trained.all()
    assert not trained.allclose(evaluated)


def test_a_gated_weight_beside_packed_ones():
    twin, x = nn.LSTM(5, 6), torch.randn(4, 3, 5)
    packed, twin, _ = twins(twin.double())
    for each in (packed, twin):
        mg.add_gates(each, mg.gates.HardConcrete, "weight_hh_l0")
    with stepping():
        torch.testing.assert_close(packed.eval()(x.double()), twin.eval()(x.double()))


def test_a_large_sparse_layer_takes_the_kernels_and_a_small_one_the_fused_function():
    for width, is_fused in ((8, True), (512, False)):
        packed = twins(nn.LSTM(width, width), density=0.02)[0]
        with Operations() as operations:
            packed(torch.randn(6, 8, width))
        products = operations.names.count("maskgrad::linear")
        assert products == (0 if is_fused else 1 + 6)
        assert is_fused or operations.largest < 4 * width * width


def test_nan_reaches_connected_units_only():
    packed, _, trainable = twins(nn.RNN(3, 20))
    x = torch.tensor([torch.nan, 1, 1]).expand(1, 1, 3)
    with stepping(False):
        assert packed(x)[0].isnan().flatten().equal(trainable["weight_ih_l0"][:, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: twins(nn.LSTM(5, 6))[0](torch.randn(2, 3, 4)),
        lambda: twins(nn.GRU(5, 6))[0](torch.randn(2, 3, 5), torch.randn(1, 1, 6)),
        lambda: twins(nn.GRUCell(5, 6))[0](torch.randn(3, 5), torch.randn(1, 6)),
        lambda: twins(nn.LSTMCell(5, 6))[0](
            torch.randn(3, 5), (torch.ones(3, 6), torch.ones(3, 1))
        ),
    ],
)
def test_wrong_sizes_get_the_errors_of_torch(call):
    with stepping(), pytest.raises(RuntimeError, match=r"input_size|hidden"):
        call()
