"""Tools that replicate, trace or reclass a module, on the layers that the table leaves out."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import maskgrad as mg
from tests.tools.kinds import KEEP, VARIANTS, X, assert_trains_as, build, twin_of
from tests.tools.recipes import replicas_of


def gated(module):
    mg.add_gates(module, mg.gates.TopK)
    return module


def packed(module):
    masks = {n: torch.rand(p.shape) < 0.5 for n, p in module.named_parameters() if p.ndim > 1}
    return mg.pack(mg.prune(module, masks))


def output_and_gradients(module, parameters, *inputs):
    y = module(*inputs)
    y = y[0] if isinstance(y, tuple) else y
    return y, torch.autograd.grad(y.square().sum(), parameters)


@pytest.mark.parametrize("compute", [gated, packed])
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.LSTM(16, 4), [X]),
        (lambda: nn.Conv1d(6, 4, 3), [X]),
        (lambda: nn.MultiheadAttention(16, 2), [X, X, X]),
    ],
)
def test_replicas_of_other_layers(make, inputs, compute):
    model = compute(make())
    parameters = list(model.parameters())
    assert_close(
        *(output_and_gradients(m, parameters, *inputs) for m in (replicas_of(model)[1], model))
    )


def test_a_replica_uses_its_own_gate():
    replica = replicas_of(build("gated"))[1]
    replica[0].gate_of_weight.kept.zero_()
    assert replica[0](X).equal(replica[0].bias.expand(6, 8))


def test_a_replica_has_no_values_at_pruned_elements():
    model = build("pruned")
    model[0].weight.data[~KEEP] = 1
    with pytest.warns(mg.MaskWarning, match="discarded"):
        assert_close(replicas_of(model)[1](X), twin_of("pruned")(X))


class OwnLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize("variant", ["gated", "packed-frozen", "packed-pruned"])
def test_fx_records_a_layer_of_ones_own_as_one_call(variant):
    model = mg.bake(build("frozen"))
    model[0].__class__ = OwnLinear
    VARIANTS[variant](model[0], KEEP)
    with pytest.raises(mg.MaskError, match="only calls this one"):
        torch.fx.symbolic_trace(model[0])
    assert_trains_as(torch.fx.symbolic_trace(model), twin_of(variant))


@pytest.mark.parametrize("compute", [gated, packed])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_parametrization_and_a_computed_weight_come_and_go_in_any_order(compute, is_first):
    for is_baked_first in (False, True):
        layer = nn.Linear(16, 8)
        steps = [compute, lambda m: parametrize.register_parametrization(m, "bias", nn.Tanh())]
        for step in steps[:: -1 if is_first else 1]:
            step(layer)
        expected = layer(X)
        assert_close(copy.deepcopy(layer)(X), expected)
        assert_close(torch.compile(layer, backend="eager", fullgraph=True)(X), expected)
        steps = [lambda m: parametrize.remove_parametrizations(m, "bias"), mg.bake]
        for step in steps[:: -1 if is_baked_first else 1]:
            assert_close(step(layer)(X), expected)
        assert type(layer) is nn.Linear


@pytest.mark.parametrize("variant", ["gated", "packed-frozen", "packed-pruned"])
def test_a_computed_weight_starts_a_parameter_of_its_own(variant):
    layer = build(variant)[0]
    before, parameter = layer(X), nn.Parameter(layer.weight.detach())
    assert type(parameter) is nn.Parameter and parameter.requires_grad
    assert_close(X @ parameter.T + layer.bias, before)
    nn.init.zeros_(parameter)
    assert layer(X).equal(before)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("path", ["linear1", "linear2", "self_attn.out_proj"])
def test_sparse_layers_serve_in_torchs_encoder(path, index):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), 2).eval()
    sparse, linear = copy.deepcopy(dense), dense.layers[index].get_submodule(path)
    mg.prune(linear, torch.rand(linear.weight.shape) < 0.5)
    sparse.layers[index].set_submodule(path, mg.SparseLinear.from_dense(linear))
    assert sparse.layers[index].get_submodule(path).weight.equal(linear.weight)
    x, padding = X.view(2, 3, 16), torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        assert_close(sparse(x), dense(x))
        if path != "self_attn.out_proj" or index == 0:
            found, expected = (model(x, src_key_padding_mask=padding) for model in (sparse, dense))
            assert_close(found[~padding], expected[~padding])


BLOCKS = [lambda model: mg.masked(model[0], torch.tensor(2.0)), mg.fixed_draw]


@pytest.mark.parametrize("first", BLOCKS)
@pytest.mark.parametrize("second", BLOCKS)
def test_a_block_holds_for_all_threads_and_keeps_their_blocks_out(first, second):
    model = nn.Sequential(nn.Linear(16, 8))
    mg.add_gates(model, mg.gates.Bernoulli)

    def enter(target):
        with second(target):
            return True

    with ThreadPoolExecutor(1) as pool:
        with first(model), mg.fixed_draw(model):
            expected = model(X)
            with pytest.raises(mg.MaskError, match="another thread"):
                pool.submit(enter, model).result()
            assert pool.submit(enter, copy.deepcopy(model)).result()
            assert pool.submit(model, X).result().equal(expected)
        assert pool.submit(enter, model).result()
