"""`save`, `load` and `summary` on wrapped and sharded models."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import maskgrad as mg
from tests.distributed.twins import (
    OPTIMIZERS,
    Net,
    Twin,
    draw_masks,
    loss_of,
    mask_both,
    shard,
    train,
    weights_of,
)

FORMS = {"plain": lambda model: model, "ddp": DDP, "sharded": shard}


def assert_same(first, second):
    assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)
    assert_close(list(mg.masks(first).values()), list(mg.masks(second).values()))
    assert mg.summary(first).trainable == mg.summary(second).trainable


def base(seed=0):
    torch.manual_seed(seed)
    return Net()


def file_crosses_forms(source, only, path):
    saved = FORMS[source](base())
    twin = Twin(base())
    before = mask_both(saved, twin)
    train(saved, OPTIMIZERS["adamw"](saved.parameters()), range(2), split=source != "plain")
    with torch.no_grad():
        loss_of(saved, 0, split=True)
    if source == "sharded":
        mg.save(saved, path, only)
    else:
        if dist.get_rank() == 0:
            mg.save(saved, path, only)
        dist.barrier()
    twin.train(range(2))
    for target, wrap in FORMS.items():
        fresh = wrap(base(seed=int(only is None)))
        with mg.load(fresh, path):
            assert_same(fresh, saved)
            twin.check(fresh, before)
            optimizer = OPTIMIZERS["sgd"](fresh.parameters())
            train(fresh, optimizer, range(1), split=target != "plain")
            for name, weight in weights_of(fresh).items():
                assert weight[twin.held[name]].equal(before[name][twin.held[name]])
        assert_same(fresh, base(seed=int(only is None)))


@pytest.mark.parametrize("source", FORMS)
@pytest.mark.parametrize("only", [None, "trainable"])
def test_a_file_loads_into_every_form_and_is_undone(ranks, source, only, tmp_path):
    ranks.run(file_crosses_forms, source, only, tmp_path / "model.safetensors")


def failures_are_shared(folder):
    model = shard(base())
    with pytest.raises(mg.MaskError, match="could not be written"):
        mg.save(model, folder / "absent" / "file")
    mg.save(shard(base(1)), folder / "0")
    for target in (model, DDP(base())):
        with pytest.raises(mg.MaskError, match="no such file"):
            mg.load(target, folder / str(dist.get_rank()))
        assert_same(target, base())


def test_a_failure_on_one_rank_raises_on_all(ranks, tmp_path):
    ranks.run(failures_are_shared, tmp_path)


def masks_beside_a_distributed_checkpoint(folder):
    saved = shard(mg.prune(base(), draw_masks(base(), 1)))
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    mg.save(saved, folder / "masks.safetensors", only="masks")
    with torch.device("meta"):
        fresh = Net()
    shard(fresh).to_empty(device="cpu")
    mg.load(fresh, folder / "masks.safetensors")
    state = fresh.state_dict()
    dcp.load(state, checkpoint_id=folder)
    fresh.load_state_dict(state)
    assert_same(fresh, saved)


def test_masks_go_beside_a_distributed_checkpoint(ranks, tmp_path):
    ranks.run(masks_beside_a_distributed_checkpoint, tmp_path)
