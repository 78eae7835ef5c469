"""The tensors that `compress` holds at one time do not grow with the model's depth."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskgrad as mg
from maskgrad.compression import offloading

ROWS, WIDTH = 2048, 8
STATE_BYTES = 4 * ROWS * WIDTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + 0.1 * self.down(self.up(x).tanh())


class PeakOfActivations(TorchDispatchMode):
    """Counts the live storages that are at least as large as a block's output."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for x in tree_leaves(result):
            is_plain = isinstance(x, torch.Tensor) and x.layout is torch.strided
            if is_plain and (storage := x.untyped_storage()).nbytes() >= STATE_BYTES:
                self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def peak_bytes(depth, how):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(depth)))
    inputs = [torch.randn(ROWS, WIDTH) for _ in range(3)]
    with PeakOfActivations() as mode:
        mg.compress(model, inputs, keep_macs=0.7, how=how, steps=1)
    return mode.peak


@pytest.mark.parametrize("how", ["shrink", "sparse"])
def test_a_deeper_model_holds_no_more_activations(monkeypatch, how):
    monkeypatch.setattr(offloading, "_MEMORY_BYTES", 4 * STATE_BYTES)
    assert 4 * STATE_BYTES < peak_bytes(10, how) <= peak_bytes(4, how) + STATE_BYTES
