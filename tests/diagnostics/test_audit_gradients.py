"""`no-grad`, `zero-grad` and `non-finite`: each fault is found, and its fix mends it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskgrad as mg
from tests.diagnostics.models import BODY, HEAD, Net, X, Y, audit, found, mse, only


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return None


def through_buffer(h):
    with torch.no_grad():
        return torch.zeros(6, 5).copy_(h)


@pytest.mark.parametrize(
    ("between", "operation", "fix"),
    [
        (lambda h: h.detach(), "detach", "Remove the detach"),
        (lambda h: h.clone().detach_(), "detach_", "Remove the detach"),
        (lambda h: h.tanh().data, "data", "Remove the detach"),
        (lambda h: h.detach().requires_grad_(), "detach", "Remove the detach"),
        (lambda h: (h > 0).float(), "gt", "smooth"),
        (lambda h: F.one_hot(h.argmax(1), 5).float(), "argmax", "smooth"),
        (lambda h: h.long().float(), "long", "smooth"),
        (lambda h: torch.tensor(h.tolist()), "tolist", "Stay with tensors"),
        (lambda h: torch.from_numpy(h.detach().numpy()), "detach", "Remove the detach"),
        (torch.no_grad()(torch.tanh), "tanh", "out of that block"),
        (through_buffer, "copy_", "out of that block"),
        (Forgetful.apply, "tanh", "return its gradient"),
    ],
)
def test_a_cut_between_modules_is_located(between, operation, fix):
    model = Net(between)
    finding = only(audit(model), "no-grad", *BODY)
    assert f"cut after body: `{operation}` in Net (" in finding.message
    assert fix in finding.fix
    model.between = torch.tanh
    assert audit(model).ok


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize(
    ("loss", "operation"),
    [
        (lambda p: mse(p.detach()), "detach"),
        (lambda p: mse(p.data).requires_grad_(), "data"),
        (lambda p: ((p > 0) != (Y > 0)).float().mean(), "gt"),
        (lambda p: torch.tensor([mse(p), mse(-p)]).mean(), "tensor"),
        (lambda p: torch.tensor([mse(p), mse(-p)], requires_grad=True).mean(), "tensor"),
        (lambda p: torch.Tensor([mse(p).item()]).sum(), "item"),
        (lambda p: mse(p).item(), "item"),
    ],
)
def test_a_cut_in_the_loss_is_located(loss, operation):
    model = Net()
    finding = only(mg.audit(model, lambda: loss(model(X))), "no-grad", *BODY, *HEAD)
    assert f"in the loss itself: `{operation}`" in finding.message
    assert "(test_audit_gradients.py:" in finding.message
    assert mg.audit(model, lambda: torch.stack([mse(model(X)), mse(-model(X))]).mean()).ok


def test_harmless_cuts_are_not_blamed():
    def between(h):
        cut = (h - h.max().detach()).data
        h.argmax(1).float().mean().item()  # A metric.
        return cut + torch.zeros_like(h).type_as(h)

    assert "`data`" in only(audit(Net(between)), "no-grad", *BODY).message


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_whole_forward_pass_with_gradients_off(context):
    model = Net()
    report = mg.audit(model, lambda: mse(context()(model)(X)))
    assert "under torch.no_grad()" in only(report, "no-grad", *BODY, *HEAD).message
    assert len({finding.message for finding in report.findings}) == 1


def test_two_cuts_are_both_found():
    model = Net(lambda h: h.detach())
    report = mg.audit(model, lambda: mse(model(X).data))
    assert ["in the loss" in f.message for f in report.findings] == [False, False, True, True]


def test_a_cut_in_the_closure_between_two_modules_is_not_in_the_loss():
    model = Net()
    report = mg.audit(model, lambda: mse(model.head(model.body(X).detach())))
    assert "cut after body" in only(report, "no-grad", *BODY).message


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_of_a_constant_input():
    model = Net()

    def loss(reentrant):
        return mse(model.head(checkpoint(model.body, X, use_reentrant=reentrant)))

    finding = only(mg.audit(model, lambda: loss(True)), "no-grad", *BODY)
    assert "use_reentrant=False" in finding.fix
    assert mg.audit(model, lambda: loss(False)).ok


def test_unused_and_discarded_modules_differ_and_freezing_settles_both():
    model = Net(lambda h: [model.pooler(h).isnan().any(), h][1])
    model.pooler, model.spare = nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False)
    pooler, spare = audit(model).findings
    assert (pooler.name, spare.name) == ("pooler.weight", "spare.weight")
    assert "used by `linear` in pooler" in pooler.message and "never uses" in spare.message
    mg.freeze(model, {"pooler.weight": True, "spare.weight": True})
    assert audit(model).ok


def test_a_model_in_which_nothing_trains():
    model = mg.freeze(Net())
    only(audit(model), "no-grad", "Net")
    assert audit(mg.unfreeze(model)).ok


@pytest.mark.parametrize(
    ("loss", "operation"),
    [
        (lambda p, keep: ((p - Y).square() * keep).sum(), "mul"),
        (lambda p, keep: mg.masked_loss(F.mse_loss, p, Y, keep=keep), "mg.masked_loss"),
    ],
)
def test_an_all_zero_output_mask(loss, operation):
    model, keep = Net(), torch.zeros(6, 1, dtype=torch.bool)
    finding = only(mg.audit(model, lambda: loss(model(X), keep)), "zero-grad", *BODY, *HEAD)
    assert f"`{operation}` outside the model" in finding.message and "mask" in finding.fix
    keep[0] = True
    assert mg.audit(model, lambda: loss(model(X), keep)).ok


def test_dead_units():
    model = Net(F.relu)
    nn.init.constant_(model.body.bias, -100)
    finding = only(audit(model), "zero-grad", *BODY, "head.weight")
    assert "`relu`" in finding.message and "leaky_relu" in finding.fix
    model.between = F.leaky_relu
    assert audit(model).ok


def test_rounding_needs_a_straight_through_gradient():
    model = Net(torch.round)
    assert "(f(x) - x).detach()" in only(audit(model), "zero-grad", *BODY).fix
    model.between = lambda h: h + (h.round() - h).detach()
    assert audit(model).ok


def test_zeros_that_will_move_are_no_fault_but_zeros_that_cannot_are():
    model = Net()
    nn.init.zeros_(model.head.weight)
    assert audit(model).ok
    assert not model.head.weight.any()
    mg.prune(model.head, where=True)
    assert "`linear` in head" in only(audit(model), "zero-grad", *BODY).message
    assert audit(mg.unprune(model)).ok
    nn.init.zeros_(model.body.weight)
    nn.init.zeros_(model.body.bias)
    only(audit(model), "zero-grad", *BODY, "head.weight")


@pytest.mark.parametrize("held", [mg.at[0, 0], mg.at[:, 1:]])
def test_packed_zeros_move_for_the_audit_only(held):
    model = Net()
    nn.init.zeros_(model.head.weight)
    before = mg.pack(mg.freeze(model, {"head.weight": held}))(X)
    assert audit(model).ok
    assert torch.equal(model(X), before) and not model.head.weight.any()


def test_a_batch_that_touches_frozen_rows_only():
    table = mg.train_only(nn.Embedding(5, 2), mg.at[-1])
    report = mg.audit(table, lambda: table(torch.tensor([0, 1])).sum())
    assert "frozen" in only(report, "zero-grad", "weight").message
    assert mg.audit(table, lambda: table(torch.tensor([0, 4])).sum()).ok


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x.clone().mul_(2).double().float()])
def test_a_nan_input_row_that_the_loss_leaves_out(prepare):
    model, x = Net(), X.clone()
    x[2, 1] = torch.nan
    keep = x.isfinite().all(1, keepdim=True)

    def loss(x):
        return mg.masked_loss(F.mse_loss, model(prepare(x)), Y, keep=keep)

    finding = only(mg.audit(model, lambda: loss(x)), "non-finite", "body")
    assert "NaN in row 2 of an input of shape (6, 4)" in finding.message
    assert "x.nan_to_num(0, 0, 0)" in finding.fix
    assert mg.audit(model, lambda: loss(x.nan_to_num(0, 0, 0))).ok


@pytest.mark.parametrize(
    "idiom",
    [
        lambda losses, keep: (losses * keep).mean(),
        lambda losses, keep: losses[keep].mean(),
        lambda losses, keep: losses.nanmean(),
    ],
)
def test_a_nan_target(idiom):
    model, target = Net(), Y.clone()
    target[4, 0] = torch.nan
    keep = target.isfinite()
    report = mg.audit(model, lambda: idiom((model(X) - target).square(), keep))
    finding = only(report, "non-finite", "loss")
    assert "row 4" in finding.message and "mg.masked_loss" in finding.fix
    assert mg.audit(model, lambda: mg.masked_loss(F.mse_loss, model(X), target, keep=keep)).ok


@pytest.mark.parametrize(
    ("faulty", "message", "mended"),
    [
        (
            lambda h: h.log(),
            "`log` in Net (test_audit_gradients.py",
            lambda h: h.clamp(min=1e-3).log(),
        ),
        (
            lambda h: (h * 1e3).exp() * 0,
            "is the first to make inf",
            lambda h: (h * 1e3).clamp(max=1).exp() + h,
        ),
        (
            lambda h: torch.where(h > 0, h.sqrt(), 0),
            "`sqrt` in Net",
            lambda h: torch.where(h > 0, torch.where(h > 0, h, 1.0).sqrt(), 0),
        ),
        (
            lambda h: (h * (h > 0)).sqrt(),
            "The backward pass of `sqrt` in Net",
            lambda h: mg.stop_grad(h * (h > 0), where=lambda x: x == 0).sqrt(),
        ),
        (
            lambda h: h.masked_fill(X[:, :1] > 0, -torch.inf).softmax(1),
            "makes NaN of the -inf from `masked_fill`",
            lambda h: h.masked_fill(X[:, :1] > 0, torch.finfo(h.dtype).min).softmax(1),
        ),
    ],
)
def test_the_first_operation_to_make_a_nan(faulty, message, mended):
    model = Net(faulty)
    assert message in only(audit(model), "non-finite", "Net").message
    model.between = mended
    assert audit(model).ok


BLOCKED = torch.eye(6, 5, dtype=torch.bool)
ADDITIVE = torch.zeros(6, 5).masked_fill(BLOCKED, -torch.inf)


@pytest.mark.parametrize(
    "attend",
    [
        lambda h: h.masked_fill(BLOCKED, -torch.inf).softmax(1),
        lambda h: (h + ADDITIVE).softmax(1),
        lambda h: (h + (~BLOCKED).float().log()).softmax(1),
    ],
)
def test_deliberate_infinities_are_neither_reported_nor_blamed(attend):
    model = Net(attend)
    assert audit(model).ok
    report = mg.audit(model, lambda: (model(X) - 99).log().mean())
    assert "`log` outside the model" in only(report, "non-finite", "loss").message


def test_a_nan_parameter_is_named():
    model = Net()
    with torch.no_grad():
        model.head.bias[0] = torch.nan
    only(audit(model), "non-finite", "head.bias")


def test_a_nan_from_a_gradient_hook():
    model = Net()
    model.head.bias.register_hook(lambda gradient: gradient / 0)
    assert "hook" in only(audit(model), "non-finite", "head.bias").message


def test_a_mean_over_no_labels():
    model, labels = Net(), torch.full((6,), -100)
    report = mg.audit(model, lambda: F.cross_entropy(model(X), labels))
    assert found(report)[0] == ("non-finite", "loss")
    assert "mg.masked_loss" in report.findings[0].fix
