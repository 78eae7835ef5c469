"""`mg.ops` against torch's own operation on the kept elements, taken out one slice at a time."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import maskgrad as mg

SOFTMAXES = ["softmax", "log_softmax"]
REDUCTIONS = ["logsumexp", "sum", "mean", "var", "amax", "amin"]
QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)
KEEP = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]).bool()

pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")


def spoiled(x, keep):
    junk = torch.tensor([math.nan, math.inf, -math.inf, 1e30])[torch.randint(4, x.shape)]
    return torch.where(keep, x.detach(), junk.to(x.dtype)).requires_grad_()


@st.composite
def operands(draw, ranks=(1, 3)):
    """Values with ties, and a mask whose axes may broadcast."""
    shape = draw(st.lists(st.integers(1, 4), min_size=ranks[0], max_size=ranks[1]))
    torch.manual_seed(draw(st.integers(0, 999)))
    mask_shape = [draw(st.sampled_from([size, size, 1])) for size in shape]
    keep = torch.rand(mask_shape) < draw(st.sampled_from([0.6, 0.6, 0.3, 0, 1]))
    return spoiled(torch.randn(shape).double().round(decimals=1), keep), keep


def by_slices(name, x, keep, axes, **options):
    """The reduced axes stay in, as with `keepdim`."""
    keep, nothing = keep.expand(x.shape), -math.inf if "log" in name else 0
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    result = x.new_full(x.shape if name in SOFTMAXES else shape, nothing) + x.flatten()[:0].sum()
    for place in itertools.product(*map(range, shape)):
        index = tuple(slice(None) if axis in axes else i for axis, i in enumerate(place))
        if keep[index].any():
            value = getattr(torch, name)(x[index][keep[index]], 0, **options)
            result[index][keep[index] if name in SOFTMAXES else ...] = value
    return result


def assert_same(actual, expected, inputs, twins=None, defined=True):
    """Values, and gradients under a cotangent that is NaN wherever the result is not `defined`."""
    assert_close(actual, expected, equal_nan=True)
    cotangent = torch.where(torch.as_tensor(defined), torch.randn_like(expected), math.nan)
    assert_close(
        torch.autograd.grad(actual, inputs, cotangent),
        torch.autograd.grad(expected, twins or inputs, cotangent),
        equal_nan=True,
    )


@pytest.mark.parametrize("name", SOFTMAXES)
@QUICK
@given(operands(), st.integers(0, 2))
def test_softmaxes(name, case, axis):
    x, keep = case
    axis %= x.ndim
    actual = getattr(mg.ops, name)(x, axis - x.ndim, keep=keep)
    assert_same(actual, by_slices(name, x, keep, [axis]), [x], defined=keep)


@pytest.mark.parametrize("name", REDUCTIONS)
@QUICK
@given(operands(), st.sets(st.integers(0, 2)), st.booleans(), st.sampled_from([0, 1]))
def test_reductions(name, case, axes, keepdim, correction):
    x, keep = case
    dim = tuple({axis % x.ndim for axis in axes}) or None
    axes = dim or tuple(range(x.ndim))
    options = {"correction": correction} if name == "var" else {}
    actual = getattr(mg.ops, name)(x, dim, keep=keep, keepdim=keepdim, **options)
    expected = by_slices(name, x, keep, axes, **options)
    defined = keep.expand(x.shape).any(axes, keepdim)
    assert_same(actual, expected if keepdim else expected.squeeze(axes), [x], defined=defined)


@pytest.mark.parametrize("name", SOFTMAXES + REDUCTIONS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_what_is_kept_counts_even_if_it_is_not_finite(name, value):
    x = spoiled(torch.tensor([[value, 0, 1, 2], [0, 0, 0, 0], [0, value, value, 0]]), KEEP)
    expected = by_slices(name, x, KEEP, [1]).squeeze(1)
    actual = getattr(mg.ops, name)(x, 1, keep=KEEP)
    if name == "var":  # The gradient of this NaN is inf in torch, and NaN here.
        assert_close(actual, expected, equal_nan=True)
        assert torch.autograd.grad(actual.sum(), x)[0].isnan().equal(KEEP)
    else:
        assert_same(actual, expected, [x])


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:.*jit.script:DeprecationWarning")
@pytest.mark.parametrize("name", SOFTMAXES + REDUCTIONS)
def test_other_ways_to_differentiate(name):
    def function(x, keep=KEEP):
        return getattr(mg.ops, name)(x, -1, keep=keep).exp()

    torch.manual_seed(0)
    x = spoiled(torch.randn(KEEP.shape).double(), KEEP)
    with torch.autograd.detect_anomaly():
        function(x).sum().backward()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    per_row = torch.vmap(torch.func.grad(lambda *row: function(*row).sum()))(x.detach(), KEEP)
    assert_close(per_row, x.grad)


@pytest.mark.filterwarnings("ignore:.*jit.script:DeprecationWarning")
@pytest.mark.parametrize("name", [*SOFTMAXES, "logsumexp"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_large_tensors_take_a_faster_way_to_the_same_bits(name, dtype, monkeypatch):
    def results():
        y = getattr(mg.ops, name)(x.T, 0, keep=KEEP.T)
        (first,) = torch.autograd.grad(y.exp().square().sum(), x, create_graph=True)
        (batched,) = torch.autograd.grad(y, x, y[None], retain_graph=True, is_grads_batched=True)
        transformed = torch.func.jacfwd(lambda x: getattr(mg.ops, name)(x, 1, keep=KEEP[:1]))(x)
        return y, first, torch.autograd.grad(first.square().sum(), x), batched, transformed

    x = spoiled(torch.randn(KEEP.shape).to(dtype), KEEP)
    expected = results()
    monkeypatch.setattr("maskgrad.losses.ops.filling._LEAST_ELEMENTS", 0)
    assert_close(results(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", SOFTMAXES + REDUCTIONS)
def test_no_elements_one_element_and_no_mask(name):
    function, nothing = getattr(mg.ops, name), -math.inf if "log" in name else 0.0
    for mask_shape in [(2, 0), (1, 1)]:
        result = function(torch.ones(2, 0), 1, keep=torch.ones(mask_shape))
        assert result.tolist() == ([[], []] if name in SOFTMAXES else [nothing] * 2)
    assert function(torch.tensor(3.0), 0, keep=False).item() == nothing
    x = torch.randn(3, 4)
    assert_close(function(x, 1, keep=None), getattr(torch, name)(x, 1))


@pytest.mark.parametrize("name", ["sum", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_integers(name, dtype):
    x = torch.tensor([[200, 255, 100, 0], [1, 2, 3, 4], [0, 7, 9, 50]]).to(dtype)
    first, last = (getattr(torch, name)(x[row][KEEP[row]], 0) for row in (0, 2))
    expected = torch.stack([first, torch.zeros_like(first), last])
    assert_close(getattr(mg.ops, name)(x, 1, keep=KEEP), expected)


@pytest.mark.parametrize("name", SOFTMAXES + REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(name, dtype):
    """More is kept than float16 can count, and than bfloat16 can add up."""
    torch.manual_seed(0)
    keep = torch.rand(90_000) < 0.9
    x = spoiled((torch.rand(90_000) / 10 + (0.1 if name == "sum" else 2)).to(dtype), keep)
    expected = by_slices(name, x.double(), keep, [0]).squeeze(0).to(dtype)
    assert_close(getattr(mg.ops, name)(x, 0, keep=keep), expected)


def random_norm(kind=nn.BatchNorm1d, channels=3, **options):
    norm = kind(channels, **options).double()
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return norm


def on_kept_rows(norm, x, keep):
    """Through the module itself, with the kept positions as a batch."""
    rows = x.movedim(1, -1)[keep]
    result = torch.zeros_like(x).movedim(1, -1)
    result[keep] = norm(rows.view(*rows.shape, *[1] * (x.ndim - 2))).flatten(1)
    return result.movedim(-1, 1)


@QUICK
@given(
    operands(ranks=(2, 5)),
    st.sampled_from([{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]),
    st.booleans(),
)
def test_batch_norm(case, options, training):
    x, keep = case
    keep = keep.all(1)
    full = keep.expand(x[:, 0].shape)
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.ndim, nn.BatchNorm1d)
    norm = random_norm(kind, x.shape[1], **options).train(training)
    twin = copy.deepcopy(norm)
    for _ in range(2 * (full.sum() != 1)):  # Torch refuses a batch of one.
        actual, expected = mg.ops.batch_norm(norm, x, keep=keep), on_kept_rows(twin, x, full)
        inputs, twins = [x, *norm.parameters()], [x, *twin.parameters()]
        assert_same(actual, expected, inputs, twins, defined=keep.unsqueeze(1))
        assert_close(norm.state_dict(), twin.state_dict())
        assert norm.momentum == twin.momentum


def test_batch_norm_with_a_mask_for_each_channel():
    """The channels keep three positions, none and one."""
    keep = torch.tensor([[1, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 0]]).bool()
    norm, x = nn.BatchNorm1d(3), spoiled(torch.randn(4, 3), keep)
    nn.init.constant_(norm.bias, 7)
    result, twin = mg.ops.batch_norm(norm, x, keep=keep), nn.BatchNorm1d(1)
    assert_close(result[keep[:, 0], :1], twin(x[keep[:, 0], :1]) + 7)
    assert result[:, 1:].tolist() == [[0, 0], [0, 7], [0, 0], [0, 0]]
    assert_close(norm.running_mean, F.pad(twin.running_mean, (0, 2)))
    assert_close(norm.running_var, F.pad(twin.running_var, (0, 2), value=1))


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).sigmoid()


def gated(norm):
    mg.add_gates(norm, partial(mg.gates.TopK, density=0.5), "weight")
    return norm


def hooked(norm):
    norm.register_forward_pre_hook(lambda _, args: args[0] + 1)
    return norm


@pytest.mark.parametrize(
    "build",
    [
        lambda: random_norm(NormAndActivation),
        lambda: random_norm(nn.SyncBatchNorm),
        lambda: mg.prune(random_norm(), {"weight": mg.at[0]}),
        lambda: mg.freeze(random_norm(), mg.at[0], statistics=True),
        lambda: mg.freeze(random_norm(momentum=None), mg.at[0], statistics=True),
        lambda: gated(random_norm()),
        lambda: hooked(random_norm()),
    ],
)
def test_batch_norm_runs_the_module_itself(build):
    norm, x = build(), spoiled(torch.randn(3, 3, 4).double(), KEEP[:, None])
    twin = copy.deepcopy(norm)
    actual, expected = mg.ops.batch_norm(norm, x, keep=KEEP), on_kept_rows(twin, x, KEEP)
    assert_same(actual, expected, [x, *norm.parameters()], [x, *twin.parameters()])
    assert_close(norm.state_dict(), twin.state_dict())


def test_batch_norm_and_dice_in_half_precision():
    torch.manual_seed(0)
    keep, labels = torch.rand(2, 50_000) < 0.9, torch.randint(2, (2, 50_000))
    x = spoiled((torch.rand(2, 2, 50_000) / 2 + 0.5).half(), keep[:, None])
    norm, twin = nn.BatchNorm1d(2), nn.BatchNorm1d(2).double()
    expected = on_kept_rows(twin, x.double(), keep)
    assert_close(mg.ops.batch_norm(norm, x, keep=keep), expected.half())
    assert_close(norm.running_var, twin.running_var.float())
    assert_close(mg.ops.dice(x, labels, keep=keep), mg.ops.dice(x.float(), labels, keep=keep))


@QUICK
@given(operands(ranks=(2, 4)), st.integers(0, 3), st.booleans(), st.sampled_from([0, 1.0]))
def test_dice(case, axis, soft, smooth):
    x, keep = case
    axis %= x.ndim
    p, classes = spoiled(x.abs() + 0.1, keep), x.shape[axis]
    if soft or classes == 1:
        target = full = spoiled(torch.rand_like(p), keep)
    else:
        target = torch.randint(classes, p.select(axis, 0).shape)
        full = F.one_hot(target, classes).movedim(-1, axis)
        target = target.masked_fill(~keep.any(axis), 255)
    scores = []
    for index in range(classes):
        kept = keep.expand(p.shape).select(axis, index)
        a, b = p.select(axis, index)[kept], full.select(axis, index)[kept]
        overlap = 2 * (a * b).sum()
        scores.append((overlap + smooth) / (a.sum() + b.sum() + smooth) if len(a) else overlap)
    keep = keep.squeeze(axis)
    actual = mg.ops.dice(p, target, keep=keep, class_dim=axis, smooth=smooth)
    assert_same(actual, torch.stack(scores), [p, target] if target.requires_grad else [p])


def test_dice_of_an_absent_class():
    p, labels = torch.tensor([[1.0, 0.0]], requires_grad=True), torch.tensor([[0]])
    assert mg.ops.dice(p, labels, keep=None, smooth=1).tolist() == [1, 1]
    score = mg.ops.dice(p, labels, keep=None)
    assert score.tolist() == [1, 0] and torch.autograd.grad(score[1], p)[0].tolist() == [[0, 0]]


def all_operations(x, labels, keep, norms):
    results = [getattr(mg.ops, n)(x, -1, keep=keep[:, None]) for n in SOFTMAXES + REDUCTIONS]
    results += [mg.ops.batch_norm(norm, x, keep=keep) for norm in norms]
    return [*results, mg.ops.dice(x, labels, keep=keep)]


def three_norms():
    return nn.ModuleList([random_norm(), random_norm(momentum=None), random_norm().eval()])


def test_all_are_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(all_operations, fullgraph=True, backend="aot_eager")
    x, norms = spoiled(torch.rand(3, 3, 4).double(), KEEP[:, None]), three_norms()
    labels, twins = torch.randint(3, KEEP.shape).masked_fill(~KEEP, 255), copy.deepcopy(norms)
    for _ in range(2):
        actual = torch.cat([y.flatten() for y in compiled(x, labels, KEEP.long(), norms)])
        expected = torch.cat([y.flatten() for y in all_operations(x, labels, KEEP, twins)])
        assert_same(actual, expected, [x, *norms.parameters()], [x, *twins.parameters()])
        assert_close(norms.state_dict(), twins.state_dict())
    assert norms[1].momentum is None


def test_nothing_is_copied_to_the_host():
    """Meta tensors have no values, so any attempt to read one raises."""
    x = torch.empty(3, 3, 4, device="meta", dtype=torch.float64, requires_grad=True)
    labels = keep = KEEP.long().to("meta")
    for result in all_operations(x, labels, keep, three_norms().to("meta")):
        assert torch.autograd.grad(result.sum(), x)[0].is_meta


class OwnNorm(nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0)


X, LABELS = torch.ones(3, 4), torch.tensor([0, 1, 4])


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("sum", ([1.0],), {}, "got a list; expected a tensor"),
        ("mean", (X.long(),), {}, "floating-point"),
        ("sum", (X.to_sparse(),), {}, "expected a dense one"),
        ("softmax", (X, 2), {}, "dim=2 is no axis"),
        ("softmax", (X, None), {}, "dim=None is no axis"),
        ("amax", (X, (1, -1)), {}, "an axis twice"),
        ("mean", (X, 1), {"keep": KEEP[0]}, r"shape \(4,\).*Add missing axes"),
        ("mean", (X[:, :1], 1), {"keep": KEEP}, r"keep= has shape \(3, 4\)"),
        ("mean", (X, 1), {"keep": X * 2}, "other than 0 and 1"),
        ("var", (X,), {"correction": "1"}, "no number"),
        ("batch_norm", (nn.LayerNorm(4), X), {}, "got a LayerNorm"),
        ("batch_norm", (nn.BatchNorm1d(3), X), {}, "channels on axis 1"),
        ("batch_norm", (nn.BatchNorm1d(4), X), {"keep": KEEP[0]}, "with or without axis 1"),
        ("batch_norm", (OwnNorm(4), X), {}, "did not call F.batch_norm"),
        ("dice", (X, LABELS), {}, "kept label that is no class"),
        ("dice", (X, LABELS.float()), {}, "integer labels"),
        ("dice", (X[:, :1], LABELS * 0), {}, "two classes and more"),
        ("dice", (X[0], X[0]), {}, "For one class"),
        ("dice", (X, X), {"smooth": -1}, "a number from 0"),
    ],
)
def test_refusals(name, arguments, options, message):
    with pytest.raises(mg.MaskError, match=message):
        getattr(mg.ops, name)(*arguments, **{"keep": None, **options})


def test_the_refusal_of_a_dice_loss_points_here():
    from maskgrad.ops import dice

    assert dice is mg.ops.dice
    with pytest.raises(mg.MaskError, match=r"mg\.ops\.dice"):
        mg.masked_loss(lambda p, t: (p * t).sum() / (p + t).sum(), X, X, keep=KEEP)
