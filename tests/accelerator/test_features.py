"""Each feature gives on the device what it gives on the CPU."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg
from maskgrad import kernels
from tests.accelerator.models import COMPACT, LAYERS, MODELS, stepper
from tests.kernels.oracle import (
    Problem,
    assert_close,
    dense_results,
    make_problem,
    results,
    sparse_results,
)

sizes = st.integers(0, 5) | st.integers(0, 60)
densities = st.sampled_from([0.0, 0.005, 0.02, 0.3, 1.0])
shares_the_device = settings(
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture(autouse=True)
def plain_cpu():
    """The twins on the CPU are too small to repay compiling kernels."""
    with kernels.use_backend("torch"):
        yield


def on_cpu(tensors):
    return [tensor.cpu() for tensor in tensors]


def assert_same_state(model, twin):
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), check_device=False, rtol=1e-3, atol=1e-4
    )


@shares_the_device
@given(sizes, sizes, sizes, densities, st.booleans(), st.booleans())
def test_products_match_dense_float64(device, rows, columns, batch, density, moves, in_blocks):
    mask, pattern, *tensors = problem = make_problem(rows, columns, batch, density)
    moved = Problem(
        mask, pattern.to(device) if moves else pattern, *(t.to(device) for t in tensors)
    )
    with pytest.MonkeyPatch.context() as patch:
        if in_blocks:
            patch.setattr("maskgrad.kernels.backends.dense._DEVICE_BLOCK_ELEMENTS", 500)
        assert_close(on_cpu(sparse_results(moved)), dense_results(problem), 1e-4)


@shares_the_device
@given(st.integers(1, 20), sizes, sizes, densities)
def test_look_ups_match_a_dense_table(device, rows, columns, batch, density):
    density = density * (torch.arange(rows) % 3 != 1)[:, None]
    mask, pattern, grad, values, *_ = make_problem(rows, columns, batch, density)
    values[:1], ids = torch.nan, torch.randint(rows, (batch,))
    expected = results(
        lambda v: v.new_zeros(mask.shape).masked_scatter(mask, v)[ids], [values], grad, [True]
    )
    actual = results(
        lambda v: kernels.lookup(ids.to(device), v, pattern.to(device)),
        [values.to(device)],
        grad.to(device),
        [True],
    )
    torch.testing.assert_close(on_cpu(actual), expected, equal_nan=True)


@pytest.mark.parametrize("name", MODELS)
def test_training(name, device):
    twin, x = MODELS[name]()
    model = copy.deepcopy(twin).to(device)
    for step in (stepper(model, x.to(device)), stepper(twin, x)):
        step()
        step()
    assert_same_state(model, twin)
    torch.testing.assert_close(model.cpu()(x), twin(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in COMPACT if "0.004" not in name])
def test_copies_and_files(name, device, tmp_path):
    twin, x = COMPACT[name]()
    model = copy.deepcopy(twin).to(device)
    model.load_state_dict(twin.state_dict())
    mg.save(model, tmp_path / "model.safetensors")
    mg.load(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(copy.deepcopy(model)(x.to(device)).cpu(), twin(x))
    torch.testing.assert_close(mg.masks(model), mg.masks(twin), check_device=False)
    if name.startswith("packed"):
        assert_same_state(mg.unpack(model), mg.unpack(twin))


@pytest.mark.parametrize("layer", LAYERS)
def test_scoring_pruning_and_packing_on_the_device(layer, device):
    twin, x = LAYERS[layer]()
    model = copy.deepcopy(twin).to(device)
    for each, batch in [(model, x.to(device)), (twin, x)]:
        params = [name for name, parameter in each.named_parameters() if parameter.dim() > 1]
        keep = mg.select(mg.scores.magnitude(each, params=params), sparsity=0.8)
        stepper(mg.pack(mg.prune(each, keep=keep)), batch)()
    assert_same_state(model, twin)


def test_rewiring(device):
    twin, x = (
        nn.Sequential(mg.SparseLinear(100, 60, torch.rand(60, 100) < 0.1)),
        torch.randn(9, 100),
    )
    model, start = copy.deepcopy(twin).to(device), twin[0].pattern
    for each, batch in [(model, x.to(device)), (twin, x)]:
        step = stepper(each, batch)
        schedule = mg.schedules.RigL(each, step.optimizer, end=10, every=2)
        for _ in range(5):
            step()
            schedule.step()
        schedule.load_state_dict(schedule.state_dict())
    assert not twin[0].pattern.equals(start)
    assert_same_state(model, twin)
