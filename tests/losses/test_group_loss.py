import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import maskgrad as mg


def test_the_criterion_runs_once_for_a_thousand_groups():
    calls = []

    def criterion(pred):
        calls.append(pred.shape)
        return pred.square()

    pred = torch.randn(1000)
    losses = mg.group_loss(criterion, pred, groups=torch.arange(1000), num_groups=1000)
    assert calls == [(1000,)]
    assert_close(losses, pred.square())


@pytest.mark.parametrize("criterion", [F.mse_loss, lambda pred, target: (pred - target) ** 2])
def test_one_group_back_propagates_alone_though_another_is_nan(criterion):
    pred = torch.tensor([1.0, 2.0, torch.inf], requires_grad=True)
    target = torch.tensor([1.5, torch.nan, 0.0])
    losses = mg.group_loss(criterion, pred, target, groups=[0, 1, 2], num_groups=3)
    assert losses[0] == 0.25 and losses[1].isnan() and losses[2].isinf()
    assert torch.autograd.grad(losses[0], pred, retain_graph=True)[0].tolist() == [-1, 0, 0]
    assert torch.autograd.grad(losses[1], pred)[0].isnan().tolist() == [False, True, False]


def test_groups_broadcast_like_a_mask_and_weights_apply():
    pred, weight = torch.randn(5, 3), torch.rand(5, 1)
    per_task, counts = mg.group_loss(
        torch.abs, pred, groups=[[0, 1, 2]], num_groups=3, weight=weight, return_counts=True
    )
    assert_close(per_task, (pred.abs() * weight).sum(0) / weight.sum())
    assert counts.tolist() == [5, 5, 5]


def test_ignored_labels_are_in_no_class():
    logits, labels = torch.randn(4, 2), torch.tensor([0, 255, 0, 1], dtype=torch.uint8)
    losses, counts = mg.group_loss(
        nn.CrossEntropyLoss(ignore_index=255),
        logits,
        labels,
        groups=labels,
        num_groups=2,
        return_counts=True,
    )
    assert counts.tolist() == [2, 1]
    assert_close(losses[0], F.cross_entropy(logits[[0, 2]], labels[[0, 2]]))


def test_batchmean_counts_each_groups_samples():
    pred, target = torch.randn(3, 4), torch.rand(3, 4)
    criterion = nn.KLDivLoss(reduction="batchmean")
    losses = mg.group_loss(criterion, pred, target, groups=[[0], [1], [1]], num_groups=2)
    assert_close(losses[1], criterion(pred[1:], target[1:]))
    with pytest.raises(mg.MaskError, match="whole samples"):
        mg.group_loss(criterion, pred, target, groups=[[0, 0, 1, 1]], num_groups=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_large_group_loses_no_precision(dtype):
    pred = torch.full((1_000_000,), 0.1, dtype=dtype)
    losses = mg.group_loss(torch.abs, pred, groups=[0], num_groups=1)
    assert_close(losses, pred[:1].float())


@pytest.mark.parametrize(
    ("groups", "num_groups", "message"),
    [
        ([0, 2], 2, "num_groups or more"),
        ([0.0, 1.0], 2, "expected integers"),
        ([[0, 1]], 2, "groups= has shape"),
        ([0, 0], 0, "at least 1"),
        ([0, 0], torch.tensor(1), "Python int"),
    ],
)
def test_bad_groups_are_refused(groups, num_groups, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.group_loss(F.l1_loss, torch.ones(2), torch.ones(2), groups=groups, num_groups=num_groups)
