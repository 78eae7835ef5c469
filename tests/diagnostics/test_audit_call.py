"""What the call leaves behind, accepts and prints."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.diagnostics.models import Net, X, Y, audit, mse


def noisy_run(interruption):
    """Four steps of everything that has state, interrupted between forward and backward."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = Net(nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.2)))
    model.calls, model.history = 0, []
    nn.init.zeros_(model.head.weight)
    model.body.weight.register_hook(lambda gradient: gradient * torch.eye(5, 4))
    optimizer = torch.optim.AdamW(model.parameters())

    def closure():
        model.calls += 1
        model.history.append(random.random() + np.random.rand())
        return mse(model(X)) * sum(model.history) / model.calls

    for _ in range(4):
        loss = closure()
        interruption(model, closure, optimizer)
        loss.backward()  # Gradients are never cleared, so they must survive too.
        optimizer.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return model.state_dict(), optimizer.state_dict()["state"], gradients


def completed(model, closure, optimizer):
    assert {finding.code for finding in mg.audit(model, closure, optimizer).findings} == {"drift"}


def failed(model, closure, optimizer):
    with pytest.raises(ZeroDivisionError):
        mg.audit(model, lambda: closure().backward() or 1 / 0, optimizer)


def refused(model, closure, optimizer):
    def whole_step():
        optimizer.zero_grad(set_to_none=False)
        closure().backward()
        optimizer.step()

    with pytest.raises(mg.MaskError, match="stepped an optimizer"):
        mg.audit(model, whole_step, optimizer)


@pytest.mark.parametrize("interruption", [completed, failed, refused])
def test_training_goes_on_bit_for_bit_as_without_the_audit(interruption):
    assert_close(noisy_run(interruption), noisy_run(lambda *_: None), rtol=0, atol=0)


def test_nothing_stays_attached_to_the_model():
    model = Net(lambda h: h.detach())
    audit(model, torch.optim.AdamW(model.parameters()))
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.utils.swap_tensors(model.head.weight, nn.Parameter(torch.zeros(3, 5)))
    copy.deepcopy(model)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="newer torch has no TorchScript")
def test_a_scripted_model_keeps_its_buffers():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    before = copy.deepcopy(model.state_dict())
    assert audit(model).ok
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_healthy_closure_runs_once_even_where_gradients_are_off():
    model, calls = Net(nn.Dropout(0.1)), []
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert mg.audit(model, lambda: calls.append(0) or mse(model(X))).ok
    assert len(calls) == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="autograd.backward cannot be intercepted")
def test_a_closure_may_accumulate_over_several_backward_passes():
    model = Net()

    def closure():
        model.body(X).sum().backward()
        torch.autograd.backward(model.head(torch.ones(5)), torch.ones(3))

    assert mg.audit(model, closure).ok


KEEP = torch.tensor([1, 1, 0, 1, 0, 1])


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        (lambda pred: mg.masked_loss(F.mse_loss, pred, Y, keep=KEEP[:, None]), "mask holds"),
        (lambda pred: mse(pred, Y * KEEP[:, None]), "does not hold"),
        (lambda pred: mse(pred.softmax(0)[KEEP == 1], 0), "does not hold"),
        (lambda pred: mse(pred) * 0, "No gradient"),
    ],
)
def test_the_gradient_on_each_side_of_an_output_mask(loss, verdict):
    model = Net()

    def closure():
        pred = model(X)
        return loss(pred), pred, KEEP

    report = mg.audit(model, closure)
    (gradient,) = torch.autograd.grad(*closure()[:2])
    assert (report.output.kept, report.output.masked) == (12, 6)
    assert report.output.kept_norm == pytest.approx(gradient[KEEP == 1].norm().item())
    assert report.output.masked_norm == pytest.approx(gradient[KEEP == 0].norm().item())
    assert verdict in str(report)


def test_an_output_mask_may_lack_the_class_axis_of_an_image():
    model, labels = nn.Conv2d(1, 3, 1), torch.tensor([[[0, 1], [-100, 2]]])

    def closure(keep):
        logits = model(torch.ones(1, 1, 2, 2))
        return F.cross_entropy(logits, labels), logits, keep

    output = mg.audit(model, lambda: closure(labels >= 0)).output
    assert (output.masked, output.masked_norm) == (3, 0)
    with pytest.raises(mg.MaskError, match="fits the output's"):
        mg.audit(model, lambda: closure(torch.ones(7)))


def test_the_table_has_one_row_per_cause_and_names_stay_text():
    model = Net()
    model.add_module("a\nb\x1b[2J", nn.Sequential(*[nn.Linear(1, 1) for _ in range(5)]))
    report = audit(model)
    table = str(report)
    assert len(report.findings) == 10 and table.count("no-grad") == 1
    assert r"a\nb\x1b[2J.0.weight" in table and "and 6 more" in table
    assert max(map(len, table.splitlines())) <= 100
    assert str(audit(Net())) == "No findings."


@pytest.mark.parametrize(
    ("model", "closure", "optimizer", "message"),
    [
        (X, lambda: X.sum(), None, "model: got a Tensor"),
        (Net(), X.sum(), None, "closure: got a Tensor"),
        (Net(), lambda: None, None, "returned None"),
        (Net(), lambda: X, None, r"returned shape \(6, 4\)"),
        (Net(), lambda: (X.sum(), [], X), None, "list after the loss"),
        (Net(), lambda: X.sum(), "adam", "optimizer: got a str"),
        (nn.LazyLinear(2), lambda: X.sum(), None, "weight: has no values"),
        (nn.Linear(2, 2, device="meta"), lambda: X.sum(), None, "weight: has no values"),
    ],
)
def test_bad_arguments_are_refused(model, closure, optimizer, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.audit(model, closure, optimizer)
