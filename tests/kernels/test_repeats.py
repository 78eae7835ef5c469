"""A small product skips its checks only for operands that would have passed them."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from maskgrad import MaskError
from maskgrad.kernels import linear, use_backend
from maskgrad.kernels.ops import products as operators
from tests.kernels.oracle import assert_close, check, dense_linear, make_problem
from tests.kernels.test_products import LAYOUTS


@pytest.fixture(params=[(1,), (2, 3), ()])
def problem(request):
    """After a first call."""
    problem = make_problem(7, 9, request.param, 0.3)
    with use_backend("torch"):
        linear(problem.x, problem.values, problem.pattern, problem.bias)
        yield problem


@pytest.mark.parametrize("needs", [(True, True, True), (False, True, False), (True, False, False)])
def test_later_calls_are_right_and_unchecked(problem, needs, monkeypatch):
    for _ in range(2):
        check(problem, needs)
    monkeypatch.delattr(operators, "prepare")
    check(problem._replace(x=problem.x + 1, grad=problem.grad - 1), needs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "values", "bias", "grad"])
def test_another_layout(problem, name, layout):
    changed = problem._replace(**{name: LAYOUTS[layout](getattr(problem, name))})
    for each in (problem, problem, problem, changed, changed, changed):
        check(each)


@pytest.mark.parametrize("name", ["x", "values", "bias"])
def test_another_shape_is_refused(problem, name):
    changed = problem._replace(**{name: getattr(problem, name)[..., 1:].clone()})
    with pytest.raises(MaskError, match="has shape"):
        linear(changed.x, changed.values, changed.pattern, changed.bias)


def test_values_that_shrink_before_the_backward_pass_are_refused(problem):
    x, values = problem.x.requires_grad_(), problem.values.requires_grad_()
    for _ in range(3):
        linear(x, values, problem.pattern).backward(problem.grad)
    y = linear(x, values, problem.pattern)
    values.data = values.data[:1].clone()
    with pytest.raises(MaskError, match="has shape"):
        y.backward(problem.grad)


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_modes_are_noticed(problem):
    mask, pattern, x, values, bias, _ = problem
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    def product(x=x):
        return linear(x, values, pattern, bias)

    with Recorder():
        product()
    assert torch.ops.maskgrad.linear.default in seen
    product()
    with torch.autocast("cpu"):
        assert product().dtype == product().dtype == torch.bfloat16
    product()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(product(forward_ad.make_dual(x, x))).tangent
    assert_close([tangent], [dense_linear(x, values, mask)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace")
def test_a_trace_is_noticed(problem):
    mask, pattern, x, values, bias, _ = problem
    traced = torch.jit.trace(lambda x: linear(x, values, pattern, bias), x)
    assert_close([traced(x + 1)], [dense_linear(x + 1, values, mask, bias)])


def test_second_derivatives():
    _, pattern, x, values, bias, _ = make_problem(5, 6, 2, 0.4, torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (x, values, bias)]
    assert torch.autograd.gradgradcheck(lambda x, v, b: linear(x, v, pattern, b), inputs)
    assert pattern.last_call is not None
