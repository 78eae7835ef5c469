"""The faults that people meet when they mask a loss by hand, and what is refused."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.losses.cases import focal


def test_a_nan_target_reaches_neither_value_nor_gradient():
    pred = torch.tensor([1.0, 2.0], requires_grad=True)
    loss = mg.masked_loss(F.mse_loss, pred, torch.tensor([1.5, torch.nan]), keep=[True, False])
    loss.backward()
    assert loss.item() == 0.25
    assert pred.grad.tolist() == [-1, 0]


@pytest.mark.parametrize("options", [{"keep": None}, {"keep": [0, 0]}, {"keep": None, "total": 0}])
def test_no_valid_target_gives_zero_with_zero_gradients(options):
    model = nn.Linear(3, 4)
    labels = torch.tensor([-100, -100])
    loss = mg.masked_loss(F.cross_entropy, model(torch.randn(2, 3)), labels, **options)
    loss.backward()
    assert loss.item() == 0
    assert not model.weight.grad.any()


@pytest.mark.parametrize("anomaly_mode", [False, True])
def test_an_ignored_row_of_minus_infinity_has_a_zero_gradient(anomaly_mode):
    logits = torch.tensor([[0.0, 0.0], [-torch.inf, -torch.inf]], requires_grad=True)
    with torch.autograd.set_detect_anomaly(anomaly_mode):
        mg.masked_loss(F.cross_entropy, logits, torch.tensor([0, -100]), keep=None).backward()
    assert logits.grad.tolist() == [[-0.5, 0.5], [0, 0]]


def test_a_nan_in_a_kept_element_shows():
    pred = torch.tensor([[torch.nan, 0.0], [0.0, 0.0]], requires_grad=True)
    loss = mg.masked_loss(F.cross_entropy, pred, torch.tensor([0, 1]), keep=[1, 1])
    loss.backward()
    assert loss.isnan() and pred.grad[0].isnan().all()


def test_other_uses_of_the_logits_keep_their_gradient():
    logits = torch.randn(2, 3, requires_grad=True)
    hidden = logits * 1
    loss = mg.masked_loss(F.cross_entropy, hidden, torch.tensor([0, 1]), keep=[1, 0]) + hidden.sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert logits.grad[1].tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32(dtype):
    pred, keep = torch.full((70_000,), 0.5, dtype=dtype), torch.ones(70_000, dtype=torch.bool)
    loss = partial(mg.masked_loss, F.l1_loss, pred, torch.zeros_like(pred), keep=keep)
    assert loss().item() == 0.5
    assert loss(weight=torch.ones_like(pred)).item() == 0.5
    assert loss(weight=pred * 4, reduction="sum").item() == 70_000
    assert loss(reduction="none").dtype == dtype


def test_autocast_changes_nothing_but_the_precision():
    model, inputs, labels = nn.Linear(4, 3), torch.randn(6, 4), torch.tensor([0, 1, 2, 9, 9, 1])
    with torch.autocast("cpu", torch.bfloat16):
        loss = mg.masked_loss(F.cross_entropy, model(inputs), labels, keep=labels < 3)
        expected = F.cross_entropy(model(inputs), labels, ignore_index=9)
    assert_close(loss, expected)
    assert_close(*[torch.autograd.grad(one, model.weight) for one in (loss, expected)])


@pytest.mark.parametrize("as_total", [int, torch.as_tensor])
def test_micro_batches_of_2_and_20_tokens_add_up_to_the_batch(as_total):
    model, inputs, labels = nn.Linear(4, 7), torch.randn(2, 24, 4), torch.randint(7, (2, 24))
    keep = torch.arange(24) < torch.tensor([[2], [20]])
    for row in range(2):
        logits, total = model(inputs[row]), as_total(keep.sum())
        mg.masked_loss(F.cross_entropy, logits, labels[row], keep=keep[row], total=total).backward()
    whole = F.cross_entropy(model(inputs[keep]), labels[keep])
    assert_close(model.weight.grad, torch.autograd.grad(whole, model.weight)[0])


def test_masks_may_be_arrays_lists_or_zeros_and_ones():
    pred = torch.tensor([1.0, 2.0, 4.0])
    reversed_view = np.array([True, True, False])[::-1]
    series = pd.Series([False, True, True], index=[7, 8, 9])
    for keep in (reversed_view, series, [0, 1, 1], pred.clamp(max=2) - 1, np.uint8([0, 1, 1])):
        assert mg.masked_loss(torch.abs, pred, keep=keep).item() == 3


def test_byte_labels_are_not_mistaken_for_the_ignore_index():
    logits, labels = torch.randn(2, 200), torch.tensor([156, 3], dtype=torch.uint8)  # -100 wraps.
    loss = mg.masked_loss(F.cross_entropy, logits, labels, keep=None)
    assert_close(loss, F.cross_entropy(logits, labels.long()))


def test_a_loss_module_is_left_as_it_was():
    criterion = nn.MSELoss()
    mg.masked_loss(criterion, torch.ones(2), torch.zeros(2), keep=[1, 0], reduction="none")
    assert criterion.reduction == "mean"


@pytest.mark.parametrize(("shape", "axis"), [((4, 3), 1), ((3, 3), 1), ((2, 3, 3, 5), 1)])
def test_labels_may_lack_an_axis_of_an_elementwise_function(shape, axis):
    def brier(pred, labels):
        return (pred - F.one_hot(labels, 3).movedim(-1, axis)).square()

    pred = torch.randn(shape)
    labels = torch.randint(3, pred.select(axis, 0).shape)
    expected = brier(pred, labels)[1:].mean()
    labels[0] = 255
    assert_close(mg.masked_loss(brier, pred, labels, keep=labels.unsqueeze(axis) < 3), expected)


def test_a_nan_in_a_target_with_fewer_axes_spares_the_functions_own_parameter():
    scale, target = torch.ones((), requires_grad=True), torch.tensor([1.0, torch.nan, 3.0])

    def loss(pred, target):
        return scale * (target[:, None] - pred)

    mg.masked_loss(loss, torch.zeros(3, 2), target, keep=target.isfinite()[:, None]).backward()
    assert scale.grad == 2


def test_an_operand_that_kept_and_dropped_losses_share_meets_no_other_row():
    floor = torch.tensor([[-1.0], [4.0]], requires_grad=True)
    target = torch.tensor([[0.0, 0.0], [5.0, torch.nan]])
    mg.masked_loss(lambda a, b: (b - a).sqrt(), floor, target, keep=target.isfinite()).backward()
    assert_close(floor.grad, torch.tensor([[-1 / 3], [-1 / 6]]))


def test_the_number_of_groups_may_be_a_numpy_integer():
    groups = torch.tensor([0, 1, 1])
    count = groups.numpy().max() + 1
    assert mg.group_loss(torch.abs, groups * 2.0, groups=groups, num_groups=count)[1] == 2


def dice(pred, target):
    return 1 - 2 * (pred * target).sum() / (pred + target).sum()


column, flat, cube = torch.zeros(4, 1), torch.zeros(4), torch.zeros(4, 3, 3)
labels, some = torch.zeros(4, 3, dtype=torch.long), torch.tensor([True, False, True, True])
adaptive = nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2])
concatenated = (torch.zeros(5, 4, 3), torch.ones(4).long(), [5] * 4, [1] * 4)
REFUSED = [
    (F.mse_loss, (column, column), {}, r"keep= has shape \(4,\).*mse_loss.*\(4, 1\)"),
    (torch.sub, (column, column), {}, r"keep= has shape \(4,\).*\(4, 1\)"),
    (torch.sub, (column, flat), {}, r"keep= has shape \(4,\).*\(4, 4\)"),
    (F.mse_loss, (flat, flat), {"keep": some[:, None]}, r"\(4, 1\)"),
    (torch.sub, (flat, flat), {"keep": some[:, None]}, r"\(4, 1\)"),
    (F.mse_loss, (flat, flat), {"keep": some[:2]}, r"\(2,\)"),
    (F.mse_loss, (column, column), {"keep": labels == 0}, r"\(4, 3\)"),
    (F.mse_loss, (column, flat), {"keep": some[:, None]}, "equal shapes"),
    (F.mse_loss, (flat, column), {}, "equal shapes"),
    (F.mse_loss, (flat, flat), {"weight": column}, "weight= has shape"),
    (torch.sub, (flat, flat), {"weight": column}, "disagree"),
    (F.mse_loss, (flat, flat), {"keep": [0, 2, 3, 1]}, "other than 0 and 1"),
    (F.mse_loss, (flat, flat), {"keep": flat + torch.nan}, "other than 0 and 1"),
    (F.mse_loss, (flat, flat), {"keep": "all"}, "no array of numbers"),
    (F.mse_loss, (flat, flat), {"keep": some.to_sparse()}, "dense"),
    (F.mse_loss, (flat,), {}, "takes 1 tensor"),
    (F.mse_loss, ([0.0], flat), {}, "is a list"),
    (F.mse_loss, (flat, flat), {"class_dim": 0}, "one loss per element"),
    (F.mse_loss, (flat, flat), {"reduction": "avg"}, "'avg' is unknown"),
    (F.mse_loss, (flat, flat), {"reduction": "sum", "total": 3}, "divisor of a mean"),
    (F.mse_loss, (flat, flat), {"total": -1}, "positive"),
    (F.mse_loss, (flat, flat), {"total": 0}, "positive"),
    (F.mse_loss, (flat, flat), {"total": flat}, "one number"),
    (F.mse_loss, (flat, flat), {"process_group": True}, "WORLD"),
    (nn.MSELoss, (flat, flat), {}, r"nn.MSELoss\(\)"),
    (partial(F.mse_loss, reduce=True), (flat, flat), {}, "deprecated"),
    (F.cross_entropy, (torch.zeros(4, 3, 9), labels), {"keep": None}, "class_dim=-1"),
    (F.cross_entropy, (cube, labels), {"keep": None, "class_dim": 3}, "no axis"),
    (F.cross_entropy, (cube[0], flat[:3]), {"keep": None}, "integer labels"),
    (focal, (cube, labels), {"keep": labels == 0}, "class_dim=1 or class_dim=-1"),
    (torch.abs, (cube,), {"keep": labels == 0, "class_dim": -1}, "one loss per row"),
    (torch.sub, (cube[0], flat[:3]), {"keep": some[:3, None]}, r"as \(3, 1\) and as \(1, 3\)"),
    (torch.t, (labels.t().float(),), {"keep": labels == 0}, "covers neither"),
    (dice, (flat, flat), {}, "dice cannot be masked: it returned one number"),
    (dice, (flat, flat), {"keep": None}, "dice cannot be masked"),
    (adaptive, (torch.zeros(4, 8), labels[:, 0]), {}, "AdaptiveLogSoftmaxWithLoss cannot be"),
    (F.ctc_loss, concatenated, {}, "ctc_loss.*Concatenated labels cannot be masked"),
]


@pytest.mark.parametrize(("criterion", "operands", "options", "message"), REFUSED)
def test_bad_input_is_refused_with_a_reason(criterion, operands, options, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.masked_loss(criterion, *operands, **{"keep": some, **options})
