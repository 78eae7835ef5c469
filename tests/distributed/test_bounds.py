"""Bounds on two ranks, against one process that is clamped by hand."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import maskgrad as mg
from tests.distributed.twins import OPTIMIZERS, Net, Twin, shard, train

LEAST = torch.linspace(-0.2, 0.1, 9)[:, None]
WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": shard}


def bounded(model):
    mg.bound(model, {"inner.weight": mg.at[:, :3]}, min=LEAST)
    return mg.bound(model, {"embed.weight": True, "scale": True}, max=0.5)


def matches_one_process(wrapper, bound_first):
    model, wrap = Net(), WRAPPERS[wrapper]
    twin = Twin(model)
    model = wrap(bounded(model)) if bound_first else bounded(wrap(model))
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    for step in range(4):
        twin.model.inner.weight.data[:, :3].clamp_(min=LEAST)
        for parameter in (twin.model.embed.weight, twin.model.scale):
            parameter.data.clamp_(max=0.5)
        twin.check(model)
        train(model, optimizer, [step])
        twin.train([step])


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("bound_first", [False, True])
def test_two_ranks_match_one_process(ranks, wrapper, bound_first):
    ranks.run(matches_one_process, wrapper, bound_first)


def other_bounds_on_each_rank(wrapper):
    with pytest.raises(mg.MaskError, match="ranks"):
        mg.bound(WRAPPERS[wrapper](Net()), min=dist.get_rank())
    with pytest.raises(mg.MaskError, match="ranks"):
        DistributedDataParallel(mg.bound(Net(), min=dist.get_rank()))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_bounds_that_differ_between_ranks_are_refused(ranks, wrapper):
    ranks.run(other_bounds_on_each_rank, wrapper)
