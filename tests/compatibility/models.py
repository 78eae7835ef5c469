"""The models and schedules behind the fixtures. Stored files must go on fitting them."""

import functools

import torch
from torch import nn

import maskgrad as mg
from tests.compatibility.results import numbers

X, IDS = numbers(5, 4), torch.tensor([0, 3, 1, 4, 2])


def every(n, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) % n == 0


def mix(model, name="weight"):
    """Freeze some elements and prune some, with an overlap."""
    shape = model.get_parameter(name).shape
    mg.freeze(model, {name: every(3, *shape)})
    mg.prune(model, {name: every(5, *shape)})
    return model


def mlp(first=None):
    return nn.Sequential(first or nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def sparse_linear():
    return mg.SparseLinear(4, 5, ~every(3, 5, 4))


def connections():
    inputs, outputs = ["a", "b", "c", "é", "a"], ["x", "x", "y", "z", "z"]
    return mg.Connections(inputs=inputs, outputs=outputs, values=[0.5, -1.0, 2.0, 0.25, 1.5])


def masked():
    model = mix(mlp(), "0.weight")
    mg.freeze(model, {"0.bias": True, "2.bias": mg.at[0]})
    return model


def sparse():
    model = mlp(sparse_linear())
    mg.freeze(model, {"0.weight": mg.at[0]})
    return model


def named():
    return mg.SparseLinear.from_connections(connections())


def gated():
    model = nn.Sequential(mix(nn.Linear(4, 3)), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    mg.add_gates(model, functools.partial(mg.gates.HardConcrete, init=0.5), params="0.weight")
    mg.add_gates(model, functools.partial(mg.gates.Bernoulli, init=0.5, per=0), params="1.weight")
    mg.add_gates(model, functools.partial(mg.gates.TopK, density=0.7), params="2.weight")
    mg.add_gates(model, mg.gates.Threshold, params="3.weight")
    # In `eval()` no gate draws random numbers.
    return model.eval()


def packed():
    """A pruned, a frozen and a mixed weight, and a frozen bias."""
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4), mix(nn.Linear(4, 2)))
    mg.prune(model, {"0.weight": every(3, 3, 4)})
    mg.freeze(model, {"1.weight": every(2, 4, 3), "1.bias": mg.at[0]})
    return mg.pack(model)


def packed_gated():
    model = mg.pack(mix(nn.Linear(4, 3)))
    mg.add_gates(model, mg.gates.TopK)
    return model


def packed_sparse():
    return mg.pack(sparse())


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return mix(model, "0.weight")


def sparse_embedding():
    return mg.SparseEmbedding(5, (2, 2), ~every(3, 5, 2, 2))


MODELS = {
    "masked": (masked, X),
    "tied": (tied, IDS),
    "sparse": (sparse, X),
    "named": (named, X),
    "sparse_embedding": (sparse_embedding, IDS),
    "gated": (gated, X),
    "packed": (packed, X),
    "packed_gated": (packed_gated, X),
    "packed_sparse": (packed_sparse, X),
    "packed_tied": (lambda: mg.pack(tied()), IDS),
}

gradual = functools.partial(mg.schedules.Gradual, sparsity=0.6, end=8, every=2)
SCHEDULES = {
    "gradual": gradual,
    "set": functools.partial(mg.schedules.SET, sparsity=0.5, every=3, scope="layer", seed=1),
    "rigl": functools.partial(
        mg.schedules.RigL, sparsity=0.5, end=40, every=3, scope="layer", seed=1
    ),
}


def scheduled():
    """A sparse layer and a dense one, since schedules treat them differently."""
    return mlp(mg.SparseLinear(4, 5, every(2, 5, 4) ^ every(2, 5, 1)))
