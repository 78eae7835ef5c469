"""What the simulated device is asked to do, which would decide the speed on a real one."""

import functools
import gc
from importlib.resources import files

import pytest
import torch
import yaml

from tests.accelerator.models import COMPACT, MODELS, stepper
from tests.accelerator.simulated_device import DEVICE, on_device, recording

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "convolution", "convolution_backward"}


def steady_step(name, dtype=torch.float32):
    model, x = MODELS[name]()
    x = x.to(DEVICE, dtype).requires_grad_() if x.is_floating_point() else x.to(DEVICE)
    step = stepper(model.to(DEVICE, dtype), x)
    step()
    step()
    with recording() as log:
        step()
    return log


def device_bytes(is_counted=lambda tensor: True):
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor) and on_device(t)]
    storages = [tensor.untyped_storage() for tensor in tensors if is_counted(tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture(scope="module", autouse=True)
def only_new_objects():
    """The collector need not walk all of torch for each count."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@functools.cache
def lacking_on_mps():
    """The operations that torch lists with a kernel for the CPU and none that serves MPS."""
    listing = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    everywhere, on_mps = set(), set()
    for entry in yaml.load(listing.read_text(), loader):
        name, keys = entry["func"].split("(")[0], " ".join(entry.get("dispatch", ["Composite"]))
        if "structured_delegate" not in entry:
            name = name.split(".")[0]
            everywhere.add(name)
            if "Composite" in keys or "MPS" in keys.replace(",", " ").split():
                on_mps.add(name)
    return everywhere - on_mps


@pytest.mark.parametrize("name", MODELS)
def test_a_steady_step_never_waits_and_needs_only_what_mps_has(name):
    log = steady_step(name)
    assert log.syncs == []
    assert {op.name for op in log.ops} & lacking_on_mps() == set()
    assert not any(torch.float64 in op.dtypes for op in log.ops)


def test_the_list_of_what_mps_lacks_is_read_rightly():
    assert "mkldnn_rnn_layer" in lacking_on_mps() and "mm" not in lacking_on_mps()


@pytest.mark.parametrize("name", [n for n in COMPACT if "linear" in n and "0.004" not in n])
def test_a_bf16_layer_runs_three_bf16_products(name):
    products = [op for op in steady_step(name, torch.bfloat16).ops if op.name in PRODUCTS]
    assert [set(op.dtypes) for op in products] == [{torch.bfloat16}] * 3


@pytest.mark.parametrize("name", [name for name in COMPACT if "convolution" in name])
def test_a_bf16_convolution_runs_no_float32_product(name):
    products = [op for op in steady_step(name, torch.bfloat16).ops if op.name in PRODUCTS]
    assert {dtype for op in products for dtype in op.dtypes} == {torch.bfloat16}


def test_autocast_lowers_the_products():
    model, x = COMPACT["sparse linear at 0.5"]()
    with recording() as log, torch.autocast(DEVICE.type, torch.bfloat16):
        y = model.to(DEVICE)(x.to(DEVICE))
    assert y.dtype == torch.bfloat16
    assert [set(op.dtypes) for op in log.ops if op.name in PRODUCTS] == [{torch.bfloat16}]


@pytest.mark.parametrize("name", MODELS)
def test_nothing_stays_on_the_device(name):
    gc.collect()
    before, (model, x) = device_bytes(), MODELS[name]()
    stepper(model.to(DEVICE), x.to(DEVICE))()
    gc.collect()
    assert device_bytes() > before
    model.cpu()
    gc.collect()
    assert device_bytes() == before


@pytest.mark.parametrize("name", COMPACT)
def test_indices_take_eight_bytes_a_connection_and_no_dense_gradient_is_kept(name):
    def count():
        gc.collect()
        floats = device_bytes(torch.Tensor.is_floating_point)
        return floats, device_bytes() - floats

    (floats_before, indices_before), (model, x) = count(), COMPACT[name]()
    x = x.to(DEVICE).requires_grad_(x.is_floating_point())
    model.to(DEVICE)(x).sum().backward()
    del x
    grads = [parameter.grad for parameter in model.parameters()]
    floats, indices = count()
    weights = [p for name, p in model.named_parameters() if "values" in name]
    # Where each row and each column starts takes four bytes more.
    assert indices - indices_before <= sum(8 * len(values) + 4 * 162 for values in weights)
    fixed = sum(buffer.nbytes for buffer in model.buffers() if buffer.is_floating_point())
    assert floats - floats_before == fixed + sum(t.nbytes for t in [*model.parameters(), *grads])
