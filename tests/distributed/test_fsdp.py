"""Freezing and pruning under FSDP2 on two ranks, against one process that is masked by hand."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import maskgrad as mg
from maskgrad.core.distributed import whole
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

ORDERS = ["mask first", "shard first"]


def masked_and_sharded(order, optimizer="adamw", **options):
    model = Net()
    twin = Twin(model, optimizer)
    if order == "shard first":
        shard(model, **options)
    before = mask_both(model, twin)
    if order == "mask first":
        shard(model, **options)
    return model, twin, before, OPTIMIZERS[optimizer](model.parameters())


def matches_one_process(order, optimizer, reshard):
    model, twin, before, optimizer = masked_and_sharded(
        order, optimizer, reshard_after_forward=reshard
    )
    for step in range(4):
        train(model, optimizer, [step])
        twin.train([step])
        twin.check(model, before)
        for name, parameter in model.named_parameters():
            assert not whole(parameter.grad)[twin.held[name]].any()
            assert mg.trainable(parameter).equal(~twin.held[name])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("optimizer", "reshard"), [("adamw", True), ("sgd", False)])
def test_two_ranks_match_one_process(ranks, order, optimizer, reshard):
    ranks.run(matches_one_process, order, optimizer, reshard)


def masks_change_while_training(after_evaluation):
    model = Net()
    twin = Twin(model)
    optimizer = OPTIMIZERS["adamw"](shard(model).parameters())
    for seed in (1, 3, 5):
        train(model, optimizer, range(2))
        twin.train(range(2))
        twin.check(model)
        if after_evaluation:
            # This leaves gathered copies in the root module.
            with torch.no_grad():
                loss_of(model, 0, split=True)
        twin.release()
        before = mask_both(mg.set_masks(model, {}), twin, seed)
        train(model, optimizer, range(2))
        twin.train(range(2))
        twin.check(model, before)


@pytest.mark.parametrize("after_evaluation", [False, True])
def test_masks_change_while_training(ranks, after_evaluation):
    ranks.run(masks_change_while_training, after_evaluation)


def values_and_flags_reach_the_shards():
    model = shard(Net())
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    with torch.no_grad():
        loss_of(model, 0, split=True)
    mg.freeze(model.embed, mg.at[-1, 0], value=5.0)
    mg.freeze(model, {"scale": True})
    train(model, optimizer, range(2))
    assert weights_of(model)["embed.weight"][-1, 0] == 5
    assert weights_of(model)["scale"].eq(1).all()
    mg.unfreeze(model, {"scale": mg.at[0, 1]}, optimizer=optimizer)
    train(model, optimizer, range(2))
    assert weights_of(model)["scale"].ne(1).tolist() == [[False, True, False, False, False]]


def test_values_and_flags_reach_the_shards(ranks):
    ranks.run(values_and_flags_reach_the_shards)


def raw_write_is_swept(order, steps):
    model, twin, _, optimizer = masked_and_sharded(order)
    train(model, optimizer, range(steps))
    twin.train(range(steps))
    with torch.no_grad():
        model.outer.weight.fill_(0.1)
        twin.model.outer.weight.fill_(0.1)[draw_masks(twin.model, 2)["outer.weight"]] = 0
    with pytest.warns(mg.MaskWarning, match="outer.weight"):
        loss = loss_of(model, 0, split=True)
    loss.backward()
    # No second warning, and the backward pass gathers zeros as the forward pass did.
    train(model, optimizer, range(2))
    twin.train(range(2))
    twin.check(model)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_raw_write_is_swept_from_the_shard(ranks, order, steps):
    ranks.run(raw_write_is_swept, order, steps)


def accumulates_in_mixed_precision(order):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, twin, before, optimizer = masked_and_sharded(order, mp_policy=policy)
    for _ in range(2):
        for micro_batch in range(2):
            model.set_requires_gradient_sync(micro_batch == 1)
            loss_of(model, micro_batch, split=True).backward()
        optimizer.step()
    for name, weight in weights_of(model).items():
        assert weight.eq(before[name]).equal(twin.held[name]), name


@pytest.mark.parametrize("order", ORDERS)
def test_accumulation_in_mixed_precision(ranks, order):
    ranks.run(accumulates_in_mixed_precision, order)


def deferred_initialisation(order):
    twin = Twin(Net())
    with torch.device("meta"):
        model = Net()
    frozen, pruned = draw_masks(twin.model, 1), draw_masks(twin.model, 2)
    if order == "shard first":
        shard(model)
    mg.prune(mg.freeze(model, frozen), pruned)
    if order == "mask first":
        shard(model)
    model.to_empty(device="cpu")
    twin.mask(frozen, pruned)
    model.load_state_dict(shard(Twin(twin.model).model).state_dict())
    before = weights_of(model)
    train(model, OPTIMIZERS["adamw"](model.parameters()), range(3))
    twin.train(range(3))
    twin.check(model, before)


@pytest.mark.parametrize("order", ORDERS)
def test_deferred_initialisation(ranks, order):
    ranks.run(deferred_initialisation, order)


def hybrid_mesh(shape):
    model = Net()
    twin = Twin(model)
    fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard")))
    before = mask_both(model, twin)
    train(model, OPTIMIZERS["adamw"](model.parameters()), range(3))
    twin.train(range(3))
    twin.check(model, before)


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_hybrid_mesh(ranks, shape):
    ranks.run(hybrid_mesh, shape)


def different_masks_are_refused():
    model = shard(Net())
    before = weights_of(model)
    with pytest.raises(mg.MaskError, match="ranks passed different masks"):
        mg.prune(model, draw_masks(model, dist.get_rank()))
    assert mg.masks(model) == {}
    assert_close(weights_of(model), before, rtol=0, atol=0)


def test_different_masks_are_refused(ranks):
    ranks.run(different_masks_are_refused)


def selects_by_value_and_bakes():
    model = Net()
    small = model.inner.weight.abs() < 0.2
    mg.prune(shard(model), {"inner.weight": lambda weight: weight.abs() < 0.2})
    assert mg.masks(model)["inner.weight"].pruned.equal(small)
    train(mg.bake(model), OPTIMIZERS["sgd"](model.parameters()), range(1))
    assert weights_of(model)["inner.weight"][small].all()


def test_a_function_selects_on_shards_and_bake_releases(ranks):
    ranks.run(selects_by_value_and_bakes)


def resumes_from_distributed_checkpoint(order, folder):
    model, twin, before, optimizer = masked_and_sharded(order)
    train(model, optimizer, range(2))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    train(model, optimizer, range(2, 4))

    resumed, _, _, optimizer = masked_and_sharded(order)
    state = dict(zip("mo", get_state_dict(resumed, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(resumed, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(resumed, optimizer, range(2, 4))
    assert_close(weights_of(resumed), weights_of(model), rtol=0, atol=0)
    twin.train(range(4))
    twin.check(resumed, before)


@pytest.mark.parametrize("order", ORDERS)
def test_resuming_from_a_distributed_checkpoint(ranks, order, tmp_path):
    ranks.run(resumes_from_distributed_checkpoint, order, tmp_path)


def uncalled_child():
    model, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    mg.prune(model, {"out_proj.weight": mg.at[:, 0]})
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    for _ in range(2):
        model(x, x, x)[0].square().sum().backward()
        assert whole(model.out_proj.weight.grad).any(0).tolist() == [False, True, True, True]
        optimizer.step()
    assert not weights_of(model)["out_proj.weight"][:, 0].any()


def test_a_child_that_is_never_called(ranks):
    ranks.run(uncalled_child)
