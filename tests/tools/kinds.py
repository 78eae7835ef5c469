"""One small model for each kind of layer, and a plain twin that is masked by hand."""

import torch
from torch import nn

import maskgrad as mg

SHAPE = (8, 16)
X = torch.randn(6, 16, generator=torch.Generator().manual_seed(1))


def keep_of(seed):
    order = torch.randperm(8 * 16, generator=torch.Generator().manual_seed(seed))
    return (order < 48).view(SHAPE)


KEEP, OTHER = keep_of(0), keep_of(1)


def _gated(layer, keep):
    gate = mg.add_gates(layer, lambda weight: mg.gates.TopK(weight, 48 / 128))["weight"]
    gate.scores.data.copy_(keep * 100.0).add_(1)
    gate.scores.requires_grad_(False)
    return layer


VARIANTS = {
    "frozen": lambda layer, keep: mg.freeze(layer, ~keep),
    "pruned": lambda layer, keep: mg.prune(layer, ~keep),
    "gated": _gated,
    "packed-frozen": lambda layer, keep: mg.pack(mg.freeze(layer, ~keep)),
    "packed-pruned": lambda layer, keep: mg.pack(mg.prune(layer, ~keep)),
    "sparse": mg.SparseLinear.from_dense,
}
KINDS = {
    "held": ["frozen", "pruned"],
    "gated": ["gated"],
    "packed": ["packed-frozen", "packed-pruned"],
    "sparse": ["sparse"],
}


class ByHand(nn.Module):
    """A linear layer that trains where `keep` is set, with no help from the library."""

    def __init__(self, layer, keep, is_frozen):
        super().__init__()
        self.keep, self.rest = keep, layer.weight.detach() * is_frozen
        self.live = nn.Parameter(layer.weight.detach()[keep])
        self.bias = layer.bias

    def forward(self, x):
        weight = self.rest.flatten().scatter(0, self.keep.flatten().nonzero()[:, 0], self.live)
        return nn.functional.linear(x, weight.view(SHAPE), self.bias)


def _model(convert, seed):
    torch.manual_seed(seed)
    first, last = nn.Linear(16, 8), nn.Linear(8, 2)
    return nn.Sequential(convert(first), nn.Tanh(), last)


def build(variant, seed=0, keep=KEEP):
    return _model(lambda layer: VARIANTS[variant](layer, keep), seed)


def twin_of(variant, seed=0, keep=KEEP):
    return _model(lambda layer: ByHand(layer, keep, variant.endswith("frozen")), seed)


def loss_of(model, x=X):
    return (model(x) - 1).square().sum() / len(X)


def train(model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return model


def assert_same_function(model, twin, **tolerances):
    torch.testing.assert_close(model(X), twin(X), **tolerances)


def assert_trains_as(model, twin):
    assert_same_function(model, twin)
    assert_same_function(train(model), train(twin))
