"""One model with every kind of parameter, and what it means for two models to be the same."""

import torch
from torch import nn

import maskgrad as mg
from maskgrad.core.masks import mask_state
from maskgrad.core.selection import param_refs

TOKENS = torch.arange(6)
EDGES = {"inputs": list("abcdab"), "outputs": list("wxyzzy")}


class Everything(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(6, 4)
        self.norm = nn.BatchNorm1d(4)
        self.dense = nn.Linear(4, 4)
        self.sparse = mg.SparseLinear.from_connections(mg.Connections(**EDGES))
        self.gated = nn.Linear(4, 4)
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand(()))
        mg.add_gates(self.gated, mg.gates.TopK)

    def forward(self, tokens=TOKENS):
        hidden = self.sparse(self.dense(self.norm(self.embed(tokens))))
        return self.head(self.gated(hidden)) * self.scale


def mask(model):
    """Frozen and pruned elements overlap in `dense.weight`."""
    frozen = {"embed.weight": mg.at[:4], "dense.weight": mg.at[:2], "dense.bias": True}
    mg.freeze(model, {**frozen, "sparse.weight": mg.at[0]})
    return mg.prune(model, {"dense.weight": mg.at[:, 1], "gated.weight": mg.at[0, 0]})


def train(model, steps=2):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(), TOKENS).backward()
        optimizer.step()
    return model


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().contiguous().view(torch.uint8).tolist()


def snapshot(model):
    """Every bit of the state_dict, and the masks with their overlap."""
    found = {key: bits(tensor.clone()) for key, tensor in model.state_dict().items()}
    for ref in param_refs(model):
        state = mask_state(ref)
        found[ref.name, "masks"] = state.frozen.tolist(), state.pruned.tolist()
        found[ref.name, "flag"] = state.requires_grad
    return found
