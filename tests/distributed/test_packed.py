"""What `pack` saves under DDP, and what it refuses."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import maskgrad as mg
from benchmarks.ddp_traffic import bytes_per_step, masked_model
from tests.distributed.twins import Net, assert_same_on_all_ranks, shard
from tests.pruning import test_packed_schedules as schedules


def traffic_is_proportional(verb):
    assert bytes_per_step(masked_model(32, 0.1, verb), 32) == 4 * 4 * 32 * 32
    for share in (0.5, 0.05):
        model = mg.pack(masked_model(32, share, verb))
        assert bytes_per_step(model, 32) == 4 * mg.summary(model).trainable
    sparse = mg.SparseLinear(32, 32, torch.eye(32), bias=False)
    assert bytes_per_step(sparse, 32) == 4 * 32
    # The meter does see the broadcast of a buffer.
    sparse.register_buffer("table", torch.ones(100))
    assert bytes_per_step(sparse, 32) == 4 * 32 + 400


@pytest.mark.parametrize("verb", [mg.freeze, mg.prune])
def test_traffic_is_four_bytes_for_each_trainable_element(ranks, verb):
    ranks.run(traffic_is_proportional, verb)


def frozen_values_come_from_the_first_rank():
    torch.manual_seed(dist.get_rank())
    layer = mg.freeze(nn.Linear(3, 3), mg.at[0])
    own = layer.weight.detach().clone()
    DDP(mg.pack(layer))
    assert_same_on_all_ranks(layer.weight.detach().clone())
    assert layer.weight.equal(own) == (dist.get_rank() == 0)


def test_wrapping_broadcasts_frozen_values_once(ranks):
    ranks.run(frozen_values_come_from_the_first_rank)


def rewiring_equals_one_process(kind):
    expected = schedules.train(*schedules.start(kind, schedules.make_model(is_packed=False)))
    rows = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    run = schedules.start(kind, DDP(schedules.make_model()))
    torch.testing.assert_close(schedules.train(*run, part=rows), expected)


@schedules.every_kind
def test_rewiring_packed_weights_equals_one_process(ranks, kind):
    ranks.run(rewiring_equals_one_process, kind)


def refusals():
    def masked():
        return mg.freeze(Net(), {"inner.weight": mg.at[0]})

    with pytest.raises(mg.MaskError, match="wrap it afterwards"):
        mg.pack(DDP(masked()))
    with pytest.raises(mg.MaskError, match="wrap it afterwards"):
        mg.unpack(DDP(mg.pack(masked())))
    with pytest.raises(mg.MaskError, match="is sharded"):
        mg.pack(shard(masked()))
    with pytest.raises(mg.MaskError, match="is sharded"):
        mg.mask_grad(shard(Net()), lambda: None)


def test_packing_is_refused_after_wrapping_and_sharding(ranks):
    ranks.run(refusals)
