"""A criterion that reads dropped elements is refused, and any other gives its plain result."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import maskgrad as mg

KEEP = (torch.arange(8) < 5).view(1, 1, 8)
MIXING = {
    "average": lambda x: F.avg_pool1d(x, 3, 1, 1),
    "maximum": lambda x: F.max_pool1d(x, 3, 1, 1),
    "convolution": lambda x: F.conv1d(x, x.new_ones(2, 2, 3), padding=1),
    "difference": lambda x: x.diff(append=x[..., -1:]),
    "roll": lambda x: x.roll(1, -1),
    "sum to the end": lambda x: x.flip(-1).cumsum(-1).flip(-1),
    "softmax": lambda x: x.softmax(-1),
    "centred": lambda x: x - x.mean(),
    "spectrum": lambda x: torch.fft.fft(x).abs(),
}
APART = {
    "elementwise": torch.tanh,
    "causal, over padding at the end": lambda x: x.cumsum(-1),
    "softmax over another axis": lambda x: x.softmax(1),
    "a shift that cancels": lambda x: (x - x.max()).exp() / (x - x.max()).exp().sum(1, True),
}


def compared(transform):
    return lambda pred, target: (transform(pred) - transform(target)).square()


def masked(criterion, pred, target, keep=KEEP):
    return mg.masked_loss(criterion, pred, target, keep=keep)


def grouped(criterion, pred, target):
    return mg.group_loss(criterion, pred, target, groups=KEEP.long() - 1, num_groups=1)[0]


def operands():
    pred, target = torch.randn(2, 3, 2, 8)
    pred[..., 0] = 4  # The stand-ins copy the first kept element, and so tie for the maximum.
    return pred.requires_grad_(), target.masked_fill(~KEEP, torch.nan)


@pytest.mark.parametrize("loss", [masked, grouped])
@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_criterion_that_mixes_elements_is_refused_each_time(name, loss, mode):
    (pred, target), criterion = operands(), compared(MIXING[name])
    for _ in range(2):
        with pytest.raises(mg.MaskError, match="<lambda> mixes elements"), mode():
            loss(criterion, pred, target)
    assert pred.grad is None


def test_a_window_over_the_target_alone_is_refused():
    with pytest.raises(mg.MaskError, match="mixes elements"):
        masked(lambda pred, target: (pred - MIXING["average"](target)).square(), *operands())


@pytest.mark.parametrize("trains", ["nothing", "prediction", "criterion"])
def test_the_check_leaves_the_graph_as_a_plain_call_does(trains):
    pred, target = operands()
    pred.requires_grad_(trains == "prediction")
    scale = torch.tensor(2.0, requires_grad=trains == "criterion")
    result = masked(lambda pred, target: scale * (pred - target).abs(), pred, target)
    assert result.requires_grad == (trains != "nothing") and not target.requires_grad


@pytest.mark.parametrize(
    "read",
    [lambda t: torch.from_numpy(t.numpy()), lambda t: t.mul_(1), lambda t: t.heaviside(t) * 0 + t],
    ids=["numpy", "in place", "no derivative"],
)
def test_a_criterion_that_needs_a_constant_target(read):
    pred, target = operands()
    result = masked(lambda pred, target: (pred - read(target)).square(), pred, target)
    expected = masked(F.mse_loss, pred, target)
    assert_close(torch.autograd.grad(result, pred), torch.autograd.grad(expected, pred))
    with pytest.raises(mg.MaskError, match="mixes elements"):
        masked(lambda pred, target: pred.roll(1, -1) - read(target), pred, target)


def test_a_loss_module_whose_forward_was_replaced_is_called():
    criterion = torch.nn.MSELoss()
    criterion.forward = lambda pred, target: (pred - target).abs()
    pred, target = operands()
    assert_close(masked(criterion, pred, target), masked(F.l1_loss, pred, target))


@pytest.mark.parametrize("loss", [masked, grouped])
@pytest.mark.parametrize("name", APART)
def test_one_that_does_not_is_right_and_silent(name, loss):
    pred, target = operands()
    criterion, state = compared(APART[name]), torch.get_rng_state()
    result, expected = (
        loss(criterion, pred, target),
        criterion(pred[..., :5], target[..., :5]).mean(),
    )
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result, pred), torch.autograd.grad(expected, pred))
    assert torch.equal(state, torch.get_rng_state())


def test_a_window_is_judged_along_the_axes_that_are_masked():
    def local(pred, target):
        return MIXING["average"](pred - target)

    pred, target = torch.randn(2, 3, 2, 8, requires_grad=True)
    masked(local, pred, target, torch.tensor([1, 0, 1]).view(3, 1, 1))
    masked(local, pred, target, KEEP | True)
    with pytest.raises(mg.MaskError, match="local mixes"):
        masked(local, pred, target)


def test_rows_that_are_contrasted_with_each_other():
    def contrastive(pred, target):
        return -(pred @ target.T).log_softmax(1).diagonal()

    pred, target = torch.randn(2, 4, 3, requires_grad=True)
    with pytest.raises(mg.MaskError, match="contrastive mixes"):
        mg.masked_loss(contrastive, pred, target, keep=[1, 1, 0, 1], class_dim=-1)


@pytest.mark.parametrize(("new_each_time", "checks"), [(False, 1), (True, 16)])
def test_steady_calls_are_not_checked(new_each_time, checks):
    passes, (pred, target) = [], operands()

    def make():
        def counted(pred, target):
            (error := pred - target).register_hook(passes.append)
            return error.square()

        counted.__name__ += str(new_each_time)
        return counted

    criterion = make()
    for _ in range(30):
        masked(make() if new_each_time else criterion, pred, target)
    assert len(passes) == checks


def test_a_fused_loss_goes_backward_only_once():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, error):
            ctx.slope = 2 * error
            return error.square()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.slope.mul_(gradient)

    pred, target = operands()
    result = masked(lambda pred, target: Fused.apply(pred - target), pred, target)
    expected = masked(F.mse_loss, pred, target)
    assert_close(torch.autograd.grad(result, pred), torch.autograd.grad(expected, pred))


def test_a_checkpoint_is_not_run_again():
    runs, (pred, target) = [], operands()

    def block(pred):
        runs.append(None)
        return masked(lambda pred, target: (pred - target).square(), pred, target)

    checkpoint(block, pred, use_reentrant=False).backward()
    assert len(runs) == 2
