"""Frozen, pruned and bounded elements on the device, beside what people use there."""

import copy
import gc

import pytest
import torch
from torch import nn

import maskgrad as mg
from maskgrad.core.masks import masks_on
from tests.accelerator.models import MODELS, stepper
from tests.oracle import same_bits

FROZEN, PRUNED = torch.eye(8).bool(), torch.eye(8).bool().flip(0)
HELD = FROZEN | PRUNED


def held_layer(device):
    layer = mg.prune(mg.freeze(nn.Linear(8, 8), FROZEN), PRUNED)
    return mg.bound(layer, mg.at[:, :4], max=0.125).to(device)


def assert_held(layer, start):
    weight = layer.weight.detach().cpu()
    assert same_bits(weight[HELD], start[HELD]) and not weight.equal(start)
    assert weight[:, :4][~HELD[:, :4]].max() <= 0.125


def test_bounds_and_frozen_statistics_train_as_on_the_cpu(device):
    twin, x = nn.Sequential(held_layer("cpu"), nn.BatchNorm1d(8)), torch.randn(5, 8)
    mg.freeze(twin, {"1.weight": mg.at[:3]}, statistics=True)
    model = copy.deepcopy(twin).to(device)
    for step in (stepper(model, x.to(device)), stepper(twin, x)):
        step()
        step()
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("scaled", [False, True])
def test_fused_optimizers_and_a_gradient_scaler(device, kind, scaled):
    if device.type not in ("cuda", "mps"):
        pytest.skip("the simulated device has no fused kernels")
    layer, x = held_layer(device), torch.randn(5, 8, device=device)
    start = layer.weight.detach().cpu()
    optimizer = kind(layer.parameters(), lr=0.1, weight_decay=0.1, fused=True)
    # The first steps overflow, and are skipped.
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20, enabled=scaled)
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = layer(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_held(layer, start)


def captured(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph


@pytest.mark.parametrize("name", [n for n in MODELS if "linear" in n and "0.004" not in n])
def test_a_cuda_graph_replays_the_step(device, name):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    model, x = MODELS[name]()
    model, x = model.to(device), x.to(device)
    twin = copy.deepcopy(model)
    graph, step = captured(stepper(model, x)), stepper(twin, x)
    for run in [graph.replay] * 2 + [step] * 5:
        run()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_cuda_graph_sees_later_masks(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    layer = held_layer(device)
    graph = captured(stepper(layer, torch.randn(5, 8, device=device)))
    mg.prune(layer, mg.at[:, 5])
    graph.replay()
    assert not layer.weight[:, 5].any()


def test_masks_change_in_place_but_not_in_a_copy(device):
    def address(layer):
        return masks_on(layer.weight).keep_bits["pruned"].data_ptr()

    layer = held_layer(device)
    stepper(layer, torch.ones(8, device=device))()
    before, replaced = address(layer), layer.weight
    assert address(mg.prune(layer, mg.at[0])) == before
    layer.weight = nn.Parameter(layer.weight.detach().clone())
    mg.prune(layer, mg.at[1])
    assert mg.trainable(replaced)[1].any() and not mg.trainable(layer.weight)[1].any()


def test_masks_leave_the_device_with_their_parameter(device):
    layer = held_layer(device)
    start = layer.weight.detach().cpu()
    stepper(layer, torch.ones(8, device=device))()
    masks = masks_on(layer.weight)
    layer.cpu()
    gc.collect()
    assert all(keep.is_cpu for keep in masks.keep_bits.values()) and not masks.clamp._limits
    stepper(layer, torch.ones(8))()
    assert_held(layer, start)
