"""Value and gradients equal those of the criterion on the kept elements alone."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import maskgrad as mg
from maskgrad.losses import criteria
from tests.losses.cases import CASES, CLASSES, gradients, label, leaves, real, spoil, unit

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# For each axis of the losses: its size, and whether the mask has that size or size 1.
# The sizes differ, or a user's function would have to be told its `class_dim`.
axis = st.tuples(st.integers(1, 4), st.booleans())
axes = st.lists(axis, min_size=1, max_size=3, unique_by=lambda axis: axis[0])
seeds = st.integers(0, 2**16)


def draw(case, axes, seed, density):
    torch.manual_seed(seed)
    shape = tuple(size for size, _ in axes)
    mask = torch.rand([size if full else 1 for size, full in axes]) < density
    keep = mask.expand(shape)
    return case.leaves([spoil(operand, keep) for operand in case.operands(shape)]), mask, keep


def assert_same(loss, expected, operands, criterion=None):
    assert_close(loss, expected)
    assert_close(gradients(loss, operands, criterion), gradients(expected, operands, criterion))


def assert_nothing(loss, operands, criterion):
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in gradients(loss, operands, criterion))


@every_case
@settings(max_examples=15)
@given(axes=axes, seed=seeds, density=st.sampled_from([0.5, 0.8, 0.0, 1.0]))
def test_masked_loss_is_the_criterion_on_the_kept_elements(case, axes, seed, density):
    operands, mask, keep = draw(case, axes, seed, density)
    loss = mg.masked_loss(case.criterion, *operands, keep=mask, class_dim=case.class_dim)
    if keep.any():
        assert_same(loss, case.alone(operands, keep), operands, case.criterion)
    else:
        assert_nothing(loss, operands, case.criterion)


@every_case
@settings(max_examples=6)
@given(axes=axes, seed=seeds)
def test_each_group_is_the_criterion_on_its_elements(case, axes, seed):
    operands, mask, keep = draw(case, axes, seed, 0.8)
    groups = torch.randint(-1, 3, keep.shape).masked_fill(~keep, 255)
    losses, counts = mg.group_loss(
        case.criterion,
        *operands,
        groups=groups,
        num_groups=3,
        keep=mask,
        class_dim=case.class_dim,
        return_counts=True,
    )
    for group, (loss, count) in enumerate(zip(losses, counts, strict=True)):
        assert count == (groups == group).sum()
        if count:
            assert_same(loss, case.alone(operands, groups == group), operands, case.criterion)
        else:
            assert_nothing(loss, operands, case.criterion)


@every_case
def test_unreduced_summed_and_weighted(case):
    operands, _, keep = draw(case, [(3, True), (4, True)], 1, 0.6)
    weight = spoil(unit(keep.shape), keep).requires_grad_()
    shares = torch.ones(keep.shape, dtype=torch.float64)[keep]
    if case in (CASES["NLL"], CASES["CE"], CASES.get("LinearCE")):
        shares = case.criterion.weight[operands[1][keep]]
    each = case.unreduced(operands, keep) * shares
    loss = partial(mg.masked_loss, case.criterion, *operands, keep=keep, class_dim=case.class_dim)

    assert_close(loss(reduction="none"), each.new_zeros(keep.shape).masked_scatter(keep, each))
    assert_same(loss(reduction="sum"), each.sum(), operands)
    weighted = (each * weight[keep]).sum() / (shares * weight[keep]).sum()
    assert_same(loss(weight=weight, reduction="mean"), weighted, [*operands, weight])


@pytest.mark.parametrize(
    "name", ["ce", "ce-soft", "CE", "NLL", "Cosine", "MultiLabelSoft", "Triplet", "own-rows"]
)
@pytest.mark.parametrize("class_dim", [0, 1, -2, 3])
def test_classes_may_lie_on_any_axis(name, class_dim):
    case = CASES[name]
    operands, _, keep = draw(case, [(2, True), (CLASSES, True), (3, True)], 2, 0.6)
    moved = [o.movedim(-1, class_dim).contiguous() if o.ndim == 4 else o for o in operands]
    loss = mg.masked_loss(case.criterion, *moved, keep=keep, class_dim=class_dim)
    assert_same(loss, case.alone(operands, keep), operands)


@pytest.mark.parametrize("name", ["ce", "CE", "ce-soft", "own-rows"])
def test_images_have_their_classes_on_axis_1_by_default(name):
    case = CASES[name]
    operands, _, keep = draw(case, [(2, True), (3, True), (4, True)], 3, 0.6)
    moved = [o.movedim(-1, 1).contiguous() if o.ndim == 4 else o for o in operands]
    loss = mg.masked_loss(case.criterion, *moved, keep=keep)
    assert_same(loss, case.alone(operands, keep), operands)


@pytest.mark.parametrize("name", ["mse", "CE", "Cosine", "multi_margin", "own-per-sample"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_one_unbatched_sample_and_empty_batches(name, shape):
    case = CASES[name]
    operands, keep = leaves(case.operands(shape)), torch.ones(shape, dtype=torch.bool)
    loss = mg.masked_loss(case.criterion, *operands, keep=keep, class_dim=case.class_dim)
    if shape:
        assert_nothing(loss, operands, None)
    else:
        assert_same(loss, case.alone(operands, keep), operands)


def test_the_table_covers_every_loss_of_torch():
    functions = {
        function
        for name, function in vars(F).items()
        if name[0] != "_"
        and inspect.isfunction(function)
        and "reduction" in inspect.signature(function).parameters
    }
    assert functions == set(criteria._LAYOUTS)
    for name in nn.modules.loss.__all__:
        assert getattr(nn, name).forward in criteria._MODULES


@pytest.mark.parametrize("ignored", [-100, 0, 255])
@pytest.mark.parametrize("keep", [None, torch.tensor([1, 1, 1, 1, 0, 1])])
def test_ignore_index_leaves_rows_out_of_the_divisor(ignored, keep):
    criterion = nn.CrossEntropyLoss(unit((CLASSES,)), ignore_index=ignored)
    labels = torch.tensor([1, ignored, 2, ignored, 3, 4])
    (logits,) = leaves([spoil(real((6, CLASSES)), labels != ignored)])
    rows = [0, 2, 4, 5] if keep is None else [0, 2, 5]
    loss = mg.masked_loss(criterion, logits, labels, keep=keep)
    assert_same(loss, criterion(logits[rows], labels[rows]), [logits])


@pytest.mark.parametrize("function", [F.l1_loss, F.mse_loss, F.huber_loss])
def test_a_functions_own_weight_keeps_its_own_divisor(function):
    keep = torch.rand(3, 4) < 0.6
    pred, target, weight = leaves([spoil(unit(keep.shape), keep) for _ in range(3)])
    loss = mg.masked_loss(partial(function, weight=weight.detach()), pred, target, keep=keep)
    assert_same(loss, function(pred[keep], target[keep], weight=weight[keep].detach()), [pred])


@pytest.mark.parametrize("shape", [(6,), (3, 4)])
def test_batchmean_divides_by_the_kept_distributions(shape):
    criterion, keep = nn.KLDivLoss(reduction="batchmean"), torch.rand(shape) < 0.6
    pred, target = leaves([spoil(unit((*shape, CLASSES)), keep) for _ in range(2)])
    class_dim = -1 if len(shape) > 1 else None
    loss = mg.masked_loss(criterion, pred, target, keep=keep[..., None], class_dim=class_dim)
    assert_same(loss, criterion(pred[keep], target[keep]), [pred, target])


@pytest.mark.parametrize("variance_shape", [(4,), (4, 1), None])
def test_a_gaussian_variance_may_be_shared(variance_shape):
    keep = torch.tensor([True, False, True, True])
    pred, target = leaves([spoil(real((4, 3)), keep) for _ in range(2)])
    variance = 0.7 if variance_shape is None else spoil(unit(variance_shape), keep)
    loss = mg.masked_loss(F.gaussian_nll_loss, pred, target, variance, keep=keep[:, None])
    kept_variance = 0.7 if variance_shape is None else variance[keep]
    assert_same(loss, F.gaussian_nll_loss(pred[keep], target[keep], kept_variance), [pred, target])


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer torch")
@pytest.mark.parametrize("extra", [(), (3,)])
def test_linear_cross_entropy_keeps_its_shared_weight_clean(extra):
    keep = torch.tensor([True, False, True, True])
    features, weight = leaves([spoil(real((4, 2)), keep), real((CLASSES, *extra, 2))])
    labels = spoil(label((4, *extra)), keep)
    mask = keep.view(4, *[1] * len(extra))
    loss = mg.masked_loss(F.linear_cross_entropy, features, weight, labels, keep=mask)
    expected = F.linear_cross_entropy(features[keep], weight, labels[keep])
    assert_same(loss, expected, [features, weight])


@pytest.mark.parametrize("criterion", [F.ctc_loss, nn.CTCLoss(reduction="sum", zero_infinity=True)])
def test_ctc_drops_whole_sequences(criterion):
    keep = torch.tensor([True, False, True, False])
    scores = spoil(real((4, 9, CLASSES)).log_softmax(-1), keep).transpose(0, 1).requires_grad_()
    others = [
        torch.randint(1, CLASSES, (4, 3)),
        torch.tensor([9, 8, 7, 9]),
        torch.arange(4) % 3 + 1,
    ]
    others = [spoil(operand, keep) for operand in others]
    loss = mg.masked_loss(criterion, scores, *others, keep=keep)
    assert_same(loss, criterion(scores[:, keep], *[other[keep] for other in others]), [scores])


def test_a_users_function_may_broadcast_and_take_settings():
    def pinball(pred, target, quantiles, power):
        return (
            torch.maximum(quantiles * (target - pred), (quantiles - 1) * (target - pred)) ** power
        )

    keep = torch.tensor([[0, 0, 0], [1, 0, 1], [1, 1, 1], [0, 1, 0]]).bool()
    pred, target = leaves([spoil(real((4, 3)), keep), spoil(real((4, 1)), keep.any(1))])
    quantiles = torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64)
    loss = mg.masked_loss(pinball, pred, target, quantiles, 2, keep=keep)
    kept = [tensor.expand(4, 3)[keep] for tensor in (pred, target, quantiles)]
    assert_same(loss, pinball(*kept, 2).mean(), [pred, target])


@pytest.mark.parametrize("name", ["mse", "CE", "own-rows"])
def test_second_derivatives_and_function_transforms(name):
    case = CASES[name]
    (pred, target), _, keep = draw(case, [(6, True)], 4, 0.6)
    target = target.detach()

    def expected(pred):
        return case.alone([pred, target], keep)

    def masked(pred):
        return mg.masked_loss(case.criterion, pred, target, keep=keep, class_dim=case.class_dim)

    def grouped(pred):
        groups = torch.where(keep, 1, -1)
        return mg.group_loss(case.criterion, pred, target, groups=groups, num_groups=2)[1]

    for loss in (masked, grouped):
        assert_close(hessian(loss, pred), hessian(expected, pred))
        assert_close(jacobian(loss, pred, vectorize=True), jacobian(expected, pred))
        twice = torch.stack([pred, pred]).detach()
        assert_close(torch.vmap(torch.func.grad(loss))(twice)[1], torch.func.grad(expected)(pred))
