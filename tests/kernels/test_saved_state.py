"""A backward pass uses what its forward pass saw, or raises."""

import pytest
import torch

from maskgrad import kernels
from tests.kernels.oracle import assert_close, make_problem

pytestmark = pytest.mark.usefixtures("backend")

# Each takes an input of shape (4, 8), the values, the pattern and a frozen (6, 8) matrix.
PRODUCTS = {
    "linear": lambda x, v, p, m: kernels.linear(x, v, p),
    "convolution": lambda x, v, p, m: kernels.convolution(x[..., None], v, p, kernel_size=(1,)),
    "patched": lambda x, v, p, m: kernels.patched_product(x, v, None, m, p, transpose=True),
    "patched convolution": lambda x, v, p, m: kernels.patched_convolution(
        x[..., None], v, None, m[..., None], p
    ),
    "lookup": lambda x, v, p, m: kernels.lookup(torch.tensor([0, 5, 5, 2]), v, p) * x,
    "to_dense": lambda x, v, p, m: x @ p.to_dense(v).T,
}


@pytest.fixture
def operands():
    _, pattern, x, values, _, _ = make_problem(6, 8, 4, 0.4)
    return x.requires_grad_(), values.requires_grad_(), pattern, torch.randn(6, 8)


def gradients(y, operands):
    return torch.autograd.grad(y.square().sum(), operands[:2])


@pytest.mark.parametrize("name", PRODUCTS)
def test_calls_and_modes_in_between_change_nothing(name, operands):
    product, (x, values, pattern, matrix) = PRODUCTS[name], operands
    expected = gradients(product(*operands), operands)
    y = product(*operands)
    product(x[:1] + 1, values * 3, pattern, matrix).sum().backward()
    with torch.autocast("cpu", enabled=name != "to_dense"), kernels.use_backend("torch"):
        assert_close(gradients(y, operands), expected)


@pytest.mark.parametrize("edited", ["x", "values", "pattern", "matrix"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_an_edit_in_between_raises_or_changes_nothing(name, edited, operands):
    product, (x, values, pattern, matrix) = PRODUCTS[name], operands
    expected = gradients(product(*operands), operands)
    y = product(*operands)
    with torch.no_grad():
        tensor = {"x": x, "values": values, "pattern": pattern.data, "matrix": matrix}[edited]
        tensor.copy_(tensor.flip(0))
    try:
        actual = gradients(y, operands)
    except RuntimeError as error:
        assert "modified" in str(error)
    else:
        assert_close(actual, expected)
