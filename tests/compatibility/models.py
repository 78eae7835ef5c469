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


def bounded():
    model = mg.bound(masked(), {"0.weight": mg.at[:, :2]}, min=0)
    return mg.bound(model, {"2.weight": True}, max=numbers(5).abs() / 4)


def bounded_sparse():
    return mg.bound(packed_sparse(), {"0.weight": mg.at[1:3]}, min=-0.1, max=0.1)


def statistics():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model(X)
    return mg.freeze(model, {"1.*": mg.at[:2]}, statistics=True)


def shrunk():
    model = mg.freeze(mlp(), {"0.weight": mg.at[:, 0]})
    return mg.shrink(mg.prune(model, {"2.weight": mg.at[:, 1:3]}), X)


def packed_bitmap():
    model = nn.Sequential(nn.Linear(4, 70), nn.Tanh(), nn.Linear(70, 6))
    return mg.pack(mg.prune(model, {"2.weight": every(3, 6, 70)}))


def packed_image():
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), mix(nn.Conv2d(4, 2, 1)))
    return mg.pack(mg.prune(model, {"0.weight": every(3, 4, 2, 2, 2)}))


def packed_attention():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0)
    return mg.pack(mix(mix(layer, "self_attn.in_proj_weight"), "self_attn.out_proj.weight"))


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
    "bounded": (bounded, X),
    "bounded_sparse": (bounded_sparse, X),
    "statistics": (statistics, X),
    "shrunk": (shrunk, X),
    "packed_bitmap": (packed_bitmap, X),
    "packed_image": (packed_image, numbers(3, 2, 3, 3)),
    "packed_attention": (packed_attention, X),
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


def half_packed():
    return mg.pack(mg.prune(mlp(), {"0.weight": every(2, 5, 4), "2.weight": every(2, 2, 5)}))


def gradual_units(model, optimizer):
    return gradual(model, optimizer, units=mg.Units(model, X), scope="layer")


# Since 0.2, with the model that each runs on.
LATER_SCHEDULES = {
    "packed_set": (half_packed, functools.partial(mg.schedules.SET, every=3, seed=1)),
    "packed_rigl": (half_packed, functools.partial(mg.schedules.RigL, end=40, every=3, seed=1)),
    "gradual_units": (mlp, gradual_units),
}
RUNS = {**{name: (scheduled, make) for name, make in SCHEDULES.items()}, **LATER_SCHEDULES}
