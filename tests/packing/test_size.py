"""A pruned, packed layer is smaller than the dense one, with all that inference has derived."""

import gc

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import maskgrad as mg
from tests.packing.test_modes import Attending

LAYERS = {
    "linear": (lambda: nn.Linear(256, 512), (16, 256)),
    "transposed": (lambda: Conv1D(512, 256), (16, 256)),
    "convolution": (lambda: nn.Conv2d(128, 128, 3), (1, 128, 6, 6)),
    "lstm": (lambda: nn.LSTM(128, 128), (2, 2, 128)),
    "attention": (lambda: Attending(256), (2, 4, 256)),
}


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if t.is_cpu and t.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("density", "dtype", "most"), [(0.1, torch.float32, 0.35), (0.5, torch.bfloat16, 1.1)]
)
@torch.no_grad()
def test_bytes_after_a_forward_pass(kind, density, dtype, most):
    make, shape = LAYERS[kind]

    def used_layer():
        layer = make().to(dtype)
        dense = sum(parameter.nbytes for parameter in layer.parameters())
        mg.pack(mg.prune(layer, keep=mg.select(mg.scores.random(layer), density=density)))
        layer(torch.randn(shape, dtype=dtype))
        return layer, dense

    # The first leaves the scratch memory that all layers share.
    used_layer()
    before, (_layer, dense) = live_bytes(), used_layer()
    assert 0 < live_bytes() - before <= most * dense
