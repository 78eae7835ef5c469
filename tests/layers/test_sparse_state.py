"""The pattern through copies, casts, checkpoints, rewiring and the compiler, for both layers."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskgrad as mg

FIRST, SECOND = mg.at[[0, 1, 2], [1, 0, 3]], mg.at[[1, 2, 2], [0, 0, 3]]


@pytest.fixture(params=["linear", "embedding"])
def case(request):
    """A function from a selection over (3, 4) to a layer, and an input."""
    if request.param == "linear":
        return lambda keep=FIRST: mg.SparseLinear(4, 3, keep), torch.randn(5, 4)
    return lambda keep=FIRST: mg.SparseEmbedding(3, 4, keep), torch.tensor([2, 0, 1, 2, 1])


def through_torch_save(module, **options):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.save": lambda module: through_torch_save(module, weights_only=False),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_are_equal_and_independent(case, how):
    build, x = case
    layer = build()
    expected = layer(x)
    twin = COPIES[how](layer)
    assert twin(x).equal(expected)
    twin.rewire(SECOND)
    assert layer(x).equal(expected)


def test_casts_leave_the_pattern_alone(case):
    build, x = case
    layer = build()
    expected = layer(x)
    layer.type(torch.float64).share_memory()
    y = layer(x.double() if x.is_floating_point() else x)
    torch.testing.assert_close(y, expected.double(), rtol=1e-6, atol=1e-6)


def test_deferred_initialisation_on_the_meta_device(case):
    build, x = case
    with torch.device("meta"):
        layer = build()
    y = layer(x.to("meta"))
    y.sum().backward()
    assert y.is_meta and layer.values.grad.is_meta
    with pytest.raises(mg.MaskError, match="meta"):
        layer(x)
    layer.to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert layer(x).equal(build()(x))


def test_state_dict_holds_plain_tensors_and_the_pattern_is_a_buffer(case):
    build, x = case
    layer = build()
    expected, state = layer(x), layer.state_dict()
    assert state.keys() - {"bias"} == {"values", "positions", "dense_shape"}
    assert [name for name, _ in layer.named_buffers()] == ["weight_pattern"]
    for restored in (
        through_torch_save(state, weights_only=True),
        safetensors.torch.load(safetensors.torch.save(state)),
    ):
        torch.testing.assert_close(restored, dict(state))
    state["positions"].zero_()
    assert layer(x).equal(expected)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_adopts_another_pattern_of_the_same_size(case, assign):
    build, x = case
    source, model = nn.Sequential(build(SECOND)), nn.Sequential(build())
    model(x)
    state = source.state_dict()
    model.load_state_dict(state, assign=assign)
    state["0.positions"].zero_()
    assert model(x).equal(source(x))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("positions", torch.tensor([0, 1, 12]), "positions runs from 0 to 12"),
        ("positions", torch.tensor([2, 1, 0]), "not sorted"),
        ("positions", torch.tensor([0.0, 1, 2]), "dtype"),
        ("positions", [0, 1, 2], "is a list"),
        ("positions", torch.tensor([0, 1]), "got 2 connections, expected the layer's 3"),
        ("dense_shape", torch.tensor([4, 3]), r"got \(4, 3\), expected the layer's \(3, 4\)"),
        ("values", torch.ones(4), r"values: got shape \(4,\) from the checkpoint"),
        ("values", None, "values: got None"),
    ],
)
def test_a_refused_load_changes_nothing(case, key, value, message):
    build, x = case
    layer = build()
    expected, state = layer(x), build(SECOND).state_dict() | {key: value}
    with pytest.raises(mg.MaskError, match=message):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert layer(x).equal(expected)


def test_a_checkpoint_without_its_pattern_is_reported(case):
    layer = case[0]()
    result = layer.load_state_dict(dict(layer.named_parameters()), strict=False)
    assert result.missing_keys == ["positions", "dense_shape"] and not result.unexpected_keys


def test_masks_stay_on_their_connections_when_the_pattern_changes(case):
    build, _ = case
    layer = mg.freeze(build(), mg.at[1, 0])
    layer.load_state_dict(build(SECOND).state_dict())
    assert mg.trainable(layer.values).tolist() == [False, True, True]
    before = layer.dense_weight()
    with pytest.raises(mg.MaskError, match="leaves out 1 frozen"):
        layer.rewire(mg.at[0, :3])
    assert layer.dense_weight().equal(before)
    mg.prune(layer, mg.at[2, 0]).rewire(FIRST)
    assert mg.trainable(layer.values).tolist() == [True, False, True]
    assert layer.values.tolist() == [0, before[1, 0], before[2, 3]]


def test_rewiring_moves_values_gradients_and_optimizer_state(case):
    build, x = case
    layer = build()
    values, optimizer = layer.values, torch.optim.Adam(layer.parameters())
    layer(x).sum().backward()
    optimizer.step()
    tensors = [values, values.grad, optimizer.state[values]["exp_avg_sq"]]
    expected = [[old[1], 0, old[2]] for old in (tensor.tolist() for tensor in tensors)]
    assert layer.rewire(SECOND, optimizer).tolist() == [1, -1, 2]
    assert layer.values is values and [tensor.tolist() for tensor in tensors] == expected
    fresh = build(SECOND)
    fresh.load_state_dict(dict(layer.named_parameters()), strict=False)
    assert layer(x).equal(fresh(x))


def test_inference_mode_before_training_and_checkpointing(case):
    build, x = case
    layer = build()
    with torch.inference_mode():
        expected = layer(x)
        layer.load_state_dict(layer.state_dict())
        assert copy.deepcopy(layer)(x).equal(expected)
    grads = [
        torch.autograd.grad(y.square().sum(), layer.values)
        for y in (layer(x), checkpoint(layer, x, use_reentrant=False))
    ]
    torch.testing.assert_close(*grads)


def test_computed_values_are_read_by_attribute(case):
    build, x = case
    layer = build()
    expected = layer(x)
    strided = torch.stack([layer.values, layer.values], 1)[:, 0]
    assert torch.func.functional_call(layer, {"values": strided}, x).equal(expected)


def test_one_full_graph_serves_every_batch_size_and_pattern(case):
    build, x = case
    layer = build()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch in (("default", x.clone()), ("fail_on_recompile", x[:2].clone())):
        with torch.compiler.set_stance(stance):
            outputs = compiled(batch), layer(batch)
        grads = [torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in outputs]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*grads)
        layer.rewire(SECOND)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # From older torch.export.
def test_export_with_a_dynamic_batch_survives_a_file(case, strict):
    build, x = case
    layer, file = build(), io.BytesIO()
    dynamic = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(layer, (x,), dynamic_shapes=dynamic, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    assert torch.export.load(file).module()(x[:3]).equal(layer(x[:3]))
