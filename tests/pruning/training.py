"""A small training problem, in dense and in sparse form, for the tests of schedules."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskgrad as mg

END, EVERY = 12, 3


def make_model(is_sparse=False, draw=0):
    """Float64, and half pruned at random if it is to be sparse."""
    torch.manual_seed(draw)
    model = nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 6)).double()
    return as_sparse(half_pruned(model)) if is_sparse else model


class Checkpointed(nn.Sequential):
    """Recomputes all but its first layer in the backward pass."""

    def __init__(self, model, use_reentrant):
        super().__init__(*model)
        self.use_reentrant = use_reentrant

    def forward(self, x):
        first, *others = self
        return checkpoint(nn.Sequential(*others), first(x), use_reentrant=self.use_reentrant)


def half_pruned(model):
    return mg.prune(model, keep=mg.select(mg.scores.random(model), 0.5, scope="layer"))


def as_sparse(model):
    convert = mg.SparseLinear.from_dense
    return nn.Sequential(*(convert(m) if isinstance(m, nn.Linear) else m for m in model))


def make_schedule(kind, model, optimizer, **options):
    is_sparse = any(isinstance(module, mg.SparseLinear) for module in model.modules())
    sparsity = None if is_sparse and kind != "Gradual" else 0.6
    options = {"sparsity": sparsity, "end": END, "every": EVERY, **options}
    return getattr(mg.schedules, kind)(model, optimizer, **options)


def start(kind, is_sparse=False, draw=0, wrap=lambda model: model, **options):
    model = wrap(make_model(is_sparse, draw))
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    return model, optimizer, make_schedule(kind, model, optimizer, **options)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(8, 18, generator=generator, dtype=torch.float64)


def loss_of(model, rows):
    return (model(rows[:, :12]) - rows[:, 12:]).square().mean()


def train(model, optimizer, schedule, until=END + 1, pieces=1, part=slice(None)):
    for step in range(schedule.steps, until):
        optimizer.zero_grad()
        for rows in batch(step)[part].chunk(pieces):
            (loss_of(model, rows) / pieces).backward()
        optimizer.step()
        schedule.step()
    return weights_of(model)


def weights_of(model):
    """Each weight in its dense shape."""
    return [
        (m.weight if isinstance(m, nn.Linear) else m.dense_weight()).detach().clone()
        for m in model.modules()
        if isinstance(m, nn.Linear | mg.SparseLinear)
    ]
