"""A packed model computes and trains like the unpacked one, without the dead work."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import maskgrad as mg
from maskgrad import kernels
from tests.oracle import COPIERS, loss_of, random_masks, same_bits, train
from tests.tables import Tied, build, every_module

KINDS = ["frozen", "pruned", "mixed"]
every_kind = pytest.mark.parametrize("masking", KINDS)
LAYERS = {
    "linear": lambda inputs, outputs: nn.Linear(inputs, outputs),
    "unbiased": lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False),
    "conv1d": lambda inputs, outputs: Conv1D(outputs, inputs),
    "embedding": lambda inputs, outputs: nn.Embedding(inputs, outputs, padding_idx=0),
}
every_layer = pytest.mark.parametrize("layer", LAYERS)


def mask(model, masking, fraction=0.4):
    if masking != "pruned":
        mg.freeze(model, random_masks(model, fraction))
    if masking != "frozen":
        mg.prune(model, random_masks(model, fraction))
    return model


def pair(layer, masking, shape=(6, 5), batch=(2, 3), dtype=torch.float32, fraction=0.4):
    """A packed layer, its unpacked twin, and an input."""
    twin = mask(LAYERS[layer](*shape).to(dtype), masking, fraction)
    x = torch.randn(*batch, shape[0], dtype=dtype, requires_grad=True)
    x = torch.randint(shape[0], batch) if layer == "embedding" else x
    return mg.pack(copy.deepcopy(twin)), twin, x


def gradients(model, twin, x, loss):
    """Those of the input and of the weight's trainable elements."""
    weight = getattr(model, "weight_values", None)
    weight = model.weight if weight is None else weight
    *rest, last = torch.autograd.grad(loss, [x] * x.requires_grad + [weight])
    return *rest, last if last.ndim == 1 else last[mg.trainable(twin.weight)]


@every_module
@every_kind
@pytest.mark.parametrize("copier", ["deepcopy", "pickle"])
def test_every_module_trains_like_the_unpacked_one(kind, masking, copier):
    twin, x = build(kind)
    model = mg.pack(copy.deepcopy(mask(twin, masking, 0.3)))
    torch.testing.assert_close(mg.masks(model), mg.masks(twin))
    torch.testing.assert_close(model(x), twin(x))
    model = COPIERS[copier](model)
    optimizer = train(model, x)
    train(twin, x)
    for own, dense in zip(model.parameters(), twin.parameters(), strict=True):
        if live := int(mg.trainable(dense).sum()):
            assert optimizer.state[own]["exp_avg"].numel() == live
    mg.unpack(model)
    assert type(model) is type(twin)
    assert list(model.state_dict()) == list(twin.state_dict())
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in twin.parameters()]
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(mg.masks(model), mg.masks(twin))
    torch.testing.assert_close(model(x), twin(x))


@given(
    layer=st.sampled_from(list(LAYERS)),
    masking=st.sampled_from(KINDS),
    shape=st.tuples(st.integers(2, 70), st.integers(2, 70)),
    batch=st.lists(st.integers(1, 9), max_size=3),
    fraction=st.sampled_from([0.1, 0.45, 0.95]),
    backend=st.sampled_from([None, "torch"]),
)
def test_kernels_train_like_the_unpacked_layer(layer, masking, shape, batch, fraction, backend):
    torch.manual_seed(0)
    model, twin, x = pair(layer, masking, shape, tuple(batch), fraction=fraction)
    if not mg.trainable(twin.weight).any():
        return
    with kernels.use_backend(backend) if backend else torch.enable_grad():
        for each in (model, twin):
            train(each, x, torch.optim.SGD(each.parameters(), 0.01, 0.9, weight_decay=0.1))
        got, expected = (gradients(m, twin, x, loss_of(m, x)) for m in (model, twin))
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model.weight, twin.weight, atol=1e-5, rtol=1e-4)
    held = ~mg.trainable(twin.weight)
    assert same_bits(model.weight[held], twin.weight[held])


@every_layer
@every_kind
def test_second_order_and_two_forwards_with_other_values(layer, masking):
    model, _, x = pair(layer, masking, dtype=torch.float64)
    if layer == "embedding":
        model.padding_idx = None

    def twice(values, x):
        first = torch.func.functional_call(model, {"weight_values": values}, x)
        return first * torch.func.functional_call(model, {"weight_values": values.cos()}, x)

    values = model.weight_values.detach().clone().requires_grad_()
    assert torch.autograd.gradcheck(twice, (values, x), fast_mode=True)
    assert torch.autograd.gradgradcheck(twice, (values, x), fast_mode=True)


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.size = max(self.size, result.numel())
        return result


@every_layer
@every_kind
def test_nothing_of_the_weights_size_is_made(layer, masking):
    model, _, x = pair(
        layer, masking, (200, 300), (4,), fraction=0.97 if masking != "mixed" else 0.8
    )
    with LargestNewTensor() as largest:
        model(x).sum().backward()
    assert 0 < largest.size < 3000
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        model(x).sum().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 200 * 300


@every_layer
@every_kind
@pytest.mark.parametrize("how", ["compile", "export", "autocast", "func"])
def test_other_ways_to_run(layer, masking, how):
    model, twin, x = pair(layer, masking)
    torch.compiler.reset()
    run, tolerance = model, {}
    if how == "compile":
        run = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif how == "export":
        run = torch.export.export(model, (x,)).module()
    elif how == "func":
        run = torch.func.vmap(model)
    else:
        tolerance = {"atol": 0.05, "rtol": 0.05}
    with torch.autocast("cpu", enabled=how == "autocast"):
        got, expected = run(x), twin(x)
    torch.testing.assert_close(got, expected, **tolerance)
    got = gradients(run if how == "export" else model, twin, x, got.square().mean())
    torch.testing.assert_close(got, gradients(twin, twin, x, expected.square().mean()), **tolerance)


def test_a_tied_model_trains_under_inductor():
    twin, ids = mg.train_only(Tied(), {"embed.weight": mg.at[-2:]}), torch.arange(7)
    model = mg.pack(copy.deepcopy(twin))
    assert model.embed.weight_values is model.head.weight_values
    train(torch.compile(model, fullgraph=True), ids)
    train(twin, ids)
    torch.testing.assert_close(model.head.weight, twin.head.weight)
    assert mg.unpack(model).head.weight is model.embed.weight


@every_layer
@every_kind
def test_float32_values_train_a_bfloat16_model(layer, masking):
    _, twin, x = pair(layer, masking, (20, 20), (50,), torch.bfloat16)
    twin.weight.data.copy_(twin.weight.sign())
    model, start = mg.pack(copy.deepcopy(twin), dtype=torch.float32), twin.weight.detach().clone()
    for each in (model, twin):
        train(each, x, torch.optim.AdamW(each.parameters(), lr=2e-5), steps=3)
    assert torch.equal(twin.weight, start)
    assert (model.weight_values != start[mg.trainable(twin.weight)]).float().mean() > 0.8
    assert model(x).dtype == model.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Embedding(6, 4, sparse=True),
        lambda: nn.Embedding(6, 4, scale_grad_by_freq=True),
        lambda: nn.EmbeddingBag(6, 4, sparse=True),
    ],
)
def test_embedding_options(make):
    twin, ids = mask(make(), "mixed"), torch.tensor([[0, 1, 1, 5]])
    model = mg.pack(copy.deepcopy(twin))
    for each in (model, twin):
        train(each, ids, torch.optim.SGD(each.parameters(), 0.1))
    torch.testing.assert_close(model.weight, twin.weight)


@every_kind
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_complex_weights(masking):
    model, twin, x = pair("linear", masking, dtype=torch.complex128)
    got, expected = (gradients(m, twin, x, m(x).abs().sum()) for m in (model, twin))
    torch.testing.assert_close(got, expected)


def test_a_weight_with_nothing_to_train_keeps_no_optimizer_state():
    twin, x = mg.prune(mg.freeze(nn.Linear(4, 4), mg.at[:2]), mg.at[2:]), torch.randn(3, 4)
    model = mg.pack(copy.deepcopy(twin))
    assert model.weight_values.shape == (0,)
    for each in (model, twin):
        train(each, x)
    torch.testing.assert_close(mg.unpack(model).state_dict(), twin.state_dict())
    torch.testing.assert_close(mg.masks(model), mg.masks(twin))


@pytest.mark.parametrize("gate_first", [False, True])
def test_packing_and_gates_combine(gate_first):
    twin, x = mask(nn.Linear(4, 4), "mixed"), torch.randn(3, 4)
    model = copy.deepcopy(twin)
    mg.add_gates(twin, mg.gates.HardConcrete)
    steps = [mg.pack, lambda m: mg.add_gates(m, mg.gates.HardConcrete)]
    for step in reversed(steps) if gate_first else steps:
        step(model)
    for each in (model, twin):
        torch.manual_seed(1)
        train(each, x)
    torch.testing.assert_close(mg.bake(model).state_dict(), mg.bake(twin).state_dict())
    assert (type(model), mg.masks(model)) == (nn.Linear, {})


def test_a_partly_frozen_sparse_layer():
    twin = mg.freeze(mg.SparseLinear(4, 4, torch.ones(4, 4).tril()), mg.at[2:])
    model, x = mg.pack(copy.deepcopy(twin)), torch.randn(3, 4)
    for each in (model, twin):
        train(each, x)
    assert model.values_values.shape == (3,)
    torch.testing.assert_close(mg.unpack(model).state_dict(), twin.state_dict())
