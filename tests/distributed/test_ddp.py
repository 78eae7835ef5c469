"""Masks, gates and sparse layers under DDP on two ranks, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import maskgrad as mg
from tests.distributed.twins import (
    OPTIMIZERS,
    Net,
    Twin,
    assert_same_on_all_ranks,
    draw_masks,
    loss_of,
    mask_both,
    train,
    weights_of,
)


def matches_one_process(target, options):
    model = Net()
    twin = Twin(model)
    if target == "before wrapping":
        before = mask_both(model, twin)
    wrapped = DDP(model, **options)
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    if target != "before wrapping":
        train(wrapped, optimizer, range(2))
        twin.train(range(2))
        before = mask_both(wrapped if target == "wrapper" else model, twin)
    train(wrapped, optimizer, range(4))
    twin.train(range(4))
    twin.check(model, before)
    assert_same_on_all_ranks(weights_of(model))
    for name, parameter in model.named_parameters():
        assert not parameter.grad[twin.held[name]].any()


@pytest.mark.parametrize("target", ["before wrapping", "wrapper", "inner module"])
@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
)
def test_two_ranks_match_one_process(ranks, target, option):
    ranks.run(matches_one_process, target, {option: True} if option else {})


def sparse(model, seed=0):
    keep = draw_masks(model, seed)["inner.weight"]
    model.inner = mg.SparseLinear.from_dense(model.inner, keep=keep)
    model.head = nn.Linear(5, 7)
    model.embed = mg.SparseEmbedding(7, 5, keep=torch.arange(5) < 3)
    return mg.freeze(model, {"inner.weight": mg.at[:3]})


def gated(model):
    mg.add_gates(model, mg.gates.TopK)
    return mg.freeze(model, {"inner.weight": True})


def randomly_gated(model):
    mg.add_gates(model, mg.gates.HardConcrete, params=["inner.weight", "outer.weight"])
    return model


def packed(model):
    mg.freeze(model, {"embed.weight": mg.at[:3], "inner.weight": mg.at[::2]})
    return mg.pack(mg.prune(model, {"outer.weight": mg.at[:, ::2], "scale": mg.at[0, 0]}))


def other_kinds_match_one_process(prepare):
    model = prepare(Net())
    alone = copy.deepcopy(model)
    for trained, split in ((DDP(model), True), (alone, False)):
        torch.manual_seed(1)
        train(trained, OPTIMIZERS["sgd"](trained.parameters()), range(4), split=split)
    assert_close(weights_of(model), weights_of(alone))
    assert_same_on_all_ranks(weights_of(model))


@pytest.mark.parametrize("prepare", [sparse, gated, randomly_gated, packed])
def test_other_kinds_of_layer_match_one_process(ranks, prepare):
    ranks.run(other_kinds_match_one_process, prepare)


def different_masks_on_the_wrapper():
    wrapped = DDP(Net())
    before = weights_of(wrapped)
    with pytest.raises(mg.MaskError, match="ranks passed different masks"):
        mg.prune(wrapped, draw_masks(wrapped, dist.get_rank()))
    with pytest.raises(mg.MaskError, match="different masks or values"):
        mg.freeze(wrapped, {"scale": mg.at[0, 0]}, value=dist.get_rank())
    assert mg.masks(wrapped) == {}
    assert_close(weights_of(wrapped), before, rtol=0, atol=0)


def test_random_masks_drawn_after_wrapping_are_refused(ranks):
    ranks.run(different_masks_on_the_wrapper)


def different_masks_before_wrapping(kind):
    model = Net()
    if kind == "connections":
        model.inner = mg.SparseLinear(5, 9, mg.at[dist.get_rank()])
    else:
        mg.freeze(model.inner, mg.at[dist.get_rank()])
    with pytest.raises(mg.MaskError, match="different masks"):
        DDP(mg.pack(model) if kind == "packed" else model)


@pytest.mark.parametrize("kind", ["masks", "packed", "connections"])
def test_masks_that_differ_before_wrapping_are_refused(ranks, kind):
    ranks.run(different_masks_before_wrapping, kind)


def different_masks_on_the_inner_module():
    model = Net()
    wrapped = DDP(model)
    train(wrapped, OPTIMIZERS["sgd"](model.parameters()), [0])
    mg.freeze(model, draw_masks(model, dist.get_rank()))
    with pytest.raises(mg.MaskError, match="different masks or connections on different ranks"):
        loss_of(wrapped, 0, split=True)


def test_masks_that_the_wrapper_never_saw_are_compared_in_the_next_pass(ranks):
    ranks.run(different_masks_on_the_inner_module)


def one_rank_acts_alone():
    model = Net()
    twin = Twin(model)
    before = mask_both(model, twin)
    wrapped, optimizer = DDP(model), OPTIMIZERS["adamw"](model.parameters())
    for step in range(3):
        train(wrapped, optimizer, [step])
        if dist.get_rank() == 0:
            masks = mg.masks(model)
            loss_of(mg.set_masks(model, {}), 0, split=False)
            mg.set_masks(model, masks)
    twin.train(range(3))
    twin.check(model, before)


def test_one_rank_may_swap_masks_out_and_back(ranks):
    ranks.run(one_rank_acts_alone)


def flags_after_wrapping():
    model = Net()
    model.scale.requires_grad_(False)
    wrapped = DDP(model)
    with pytest.raises(mg.MaskError, match="scale: did not require grad"):
        mg.unfreeze(wrapped, {"scale": mg.at[0, 0]})
    with pytest.raises(mg.MaskError, match="Add gates first"):
        mg.add_gates(wrapped, mg.gates.TopK)
    assert not model.scale.requires_grad
    # Turning a flag off would leave DDP waiting for that gradient.
    before = weights_of(mg.freeze(wrapped, {"inner.*": True}))
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    train(wrapped, optimizer, range(3))
    assert model.inner.weight.equal(before["inner.weight"])
    train(mg.unfreeze(wrapped, {"inner.*": True}), optimizer, range(3))
    assert model.inner.weight.ne(before["inner.weight"]).all()
    assert_same_on_all_ranks(weights_of(model))


def test_requires_grad_after_wrapping(ranks):
    ranks.run(flags_after_wrapping)


def one_rank_has_no_label():
    model = Net()
    mask_both(model, Twin(model))
    alone, wrapped = copy.deepcopy(model), DDP(model)
    tokens = torch.arange(6)
    labels = tokens if dist.get_rank() else torch.full((6,), -1)
    mg.masked_loss(
        nn.CrossEntropyLoss(),
        wrapped(tokens),
        labels,
        keep=labels >= 0,
        process_group=dist.group.WORLD,
    ).backward()
    nn.functional.cross_entropy(alone(tokens), tokens).backward()
    for trained in (model, alone):
        OPTIMIZERS["sgd"](trained.parameters()).step()
    assert_close(weights_of(model), weights_of(alone))


def test_the_step_finishes_when_one_rank_has_no_label(ranks):
    ranks.run(one_rank_has_no_label)


def sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net()
    twin = Twin(model)
    before = mask_both(model, twin)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, lr=0.02, weight_decay=0.1
    )
    train(DDP(model), optimizer, range(3))
    twin.train(range(3))
    twin.check(model, before)


def test_zero_redundancy_optimizer(ranks):
    ranks.run(sharded_optimizer)
