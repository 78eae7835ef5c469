"""A small model, and its training in one process with masks that are applied by hand."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import maskgrad as mg
from maskgrad.core.distributed import whole

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.1),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
}


class Net(nn.Module):
    """Odd sizes shard unevenly, and `scale` leaves one rank with nothing."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.inner = nn.Linear(5, 9)
        self.outer = nn.Linear(9, 5)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.ones(1, 5))

    def forward(self, tokens):
        return self.head(self.outer(self.inner(self.embed(tokens)).tanh()) * self.scale)


def draw_masks(model, seed, share=0.3):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.rand(parameter.shape, generator=generator) < share
        for name, parameter in model.named_parameters()
    }


def shard(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.inner, model.outer, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def loss_of(model, step, *, split):
    """The loss on a step's batch, or on this rank's half of it."""
    tokens, labels = torch.randint(7, (2, 8), generator=torch.Generator().manual_seed(step))
    part = slice(dist.get_rank(), None, 2) if split else slice(None)
    return nn.functional.cross_entropy(model(tokens[part]), labels[part])


def train(model, optimizer, steps, *, split=True):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, split=split).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


class Twin:
    """A plain copy of a model that trains on whole batches."""

    def __init__(self, model, optimizer="adamw"):
        self.model = copy.deepcopy(model)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.held = draw_masks(model, 0, share=0)

    @torch.no_grad()
    def mask(self, frozen, pruned):
        for name, parameter in self.model.named_parameters():
            self.held[name] = frozen[name] | pruned[name]
            parameter[pruned[name]] = 0

    def release(self):
        """Released elements start afresh in the optimizer."""
        for name, parameter in self.model.named_parameters():
            for key in ("exp_avg", "exp_avg_sq"):
                self.optimizer.state[parameter][key][self.held[name]] = 0

    def train(self, steps):
        parameters = dict(self.model.named_parameters())
        for step in steps:
            before = copy.deepcopy(parameters)
            self.optimizer.zero_grad()
            loss_of(self.model, step, split=False).backward()
            for name, parameter in parameters.items():
                parameter.grad[self.held[name]] = 0
            nn.utils.clip_grad_norm_(parameters.values(), 0.5)
            self.optimizer.step()
            for name, parameter in parameters.items():
                parameter.data = torch.where(self.held[name], before[name].data, parameter.data)

    def check(self, model, before=None):
        """All elements are close to the twin's, and the held ones are as they were `before`."""
        found = weights_of(model)
        assert_close(found, weights_of(self.model), atol=1e-5, rtol=1e-4)
        for name, earlier in (before or {}).items():
            assert found[name][self.held[name]].equal(earlier[self.held[name]])


def mask_both(model, twin, seed=1):
    frozen, pruned = draw_masks(twin.model, seed), draw_masks(twin.model, seed + 1)
    mg.prune(mg.freeze(model, frozen), pruned)
    twin.mask(frozen, pruned)
    return weights_of(model)


def weights_of(model):
    return {
        name.removeprefix("module."): whole(parameter.detach()).clone()
        for name, parameter in model.named_parameters()
    }


def assert_same_on_all_ranks(tensors):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, tensors)
    assert_close(gathered[0], gathered[1], rtol=0, atol=0)
