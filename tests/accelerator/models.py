"""A small model for each feature, built on the CPU, with a batch for it."""

from functools import partial

import torch
from torch import nn

import maskgrad as mg


def chosen(model, density):
    weights = {name: p for name, p in model.named_parameters() if p.dim() > 1}
    return {name: torch.rand(weight.shape) < density for name, weight in weights.items()}


def pruned(model, density):
    return mg.prune(model, keep=chosen(model, density))


def frozen(model, density):
    return mg.freeze(model, {name: ~mask for name, mask in chosen(model, density).items()})


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(12, 16, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


LAYERS = {
    "linear": lambda: (nn.Linear(100, 60), torch.randn(2, 5, 100)),
    "convolution": lambda: (nn.Conv2d(12, 16, 3, padding=1), torch.randn(2, 12, 6, 6)),
    "embedding": lambda: (nn.Embedding(50, 40), torch.randint(50, (3, 7))),
    "recurrent": lambda: (Recurrent(), torch.randn(2, 3, 12)),
}


def masked(layer, mask, density, *, pack):
    model, x = LAYERS[layer]()
    model = mask(model, density)
    return mg.pack(model) if pack else model, x


def sparse(layer, density):
    model, x = LAYERS[layer]()
    kind = mg.SparseLinear if layer == "linear" else mg.SparseEmbedding
    return kind.from_dense(model, keep=chosen(model, density)["weight"]), x


def with_dead_units():
    model, x = LAYERS["linear"]()
    return mg.pack(mg.prune(mg.prune(model, {"weight": mg.at[::2]}), {"weight": mg.at[:, ::3]})), x


def gated():
    model, x = LAYERS["linear"]()
    mg.add_gates(model, mg.gates.TopK)
    return model, x


COMPACT = {
    **{
        f"packed {layer}, {mask.__name__} to {density}": partial(
            masked, layer, mask, density, pack=True
        )
        for layer in LAYERS
        for mask in (pruned, frozen)
        for density in (0.004, 0.02, 0.5)
    },
    **{
        f"sparse {layer} at {density}": partial(sparse, layer, density)
        for layer in ("linear", "embedding")
        for density in (0.004, 0.02, 0.5)
    },
    "packed linear with dead units": with_dead_units,
}
MODELS = {
    **COMPACT,
    **{
        f"{mask.__name__} {layer}": partial(masked, layer, mask, 0.3, pack=False)
        for layer in LAYERS
        for mask in (pruned, frozen)
    },
    "gated linear": gated,
}


def stepper(model, x):
    """A function that takes one training step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)

    def step():
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()

    step.optimizer = optimizer
    return step
