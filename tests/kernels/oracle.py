"""Random sparse problems, and their answers by dense float64 arithmetic."""

from typing import NamedTuple

import torch

from maskgrad.kernels import Pattern, linear


class Problem(NamedTuple):
    mask: torch.Tensor
    pattern: Pattern
    x: torch.Tensor
    values: torch.Tensor
    bias: torch.Tensor
    grad: torch.Tensor


def make_problem(rows, columns, batch, density, dtype=torch.float32, seed=0):
    """`density` may be a column, one for each row."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(rows, columns, generator=generator) < density
    pattern = Pattern(mask.flatten().nonzero().flatten(), mask.shape)
    batch = batch if isinstance(batch, tuple) else (batch,)
    shapes = [(*batch, columns), (len(pattern),), (rows,), (*batch, rows)]
    x, values, bias, grad = (torch.randn(s, generator=generator, dtype=dtype) for s in shapes)
    return Problem(mask, pattern, x, values, bias, grad)


def dense_linear(x, values, mask, bias=None):
    weight = values.new_zeros(mask.shape).index_put(mask.nonzero(as_tuple=True), values)
    return torch.nn.functional.linear(x, weight, bias)


def results(function, leaves, grad, needs=(True, True, True)):
    """The output, then the gradient of each leaf that needs one."""
    leaves = [leaf.detach().requires_grad_(need) for leaf, need in zip(leaves, needs, strict=True)]
    y = function(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return [y.detach(), *(torch.autograd.grad(y, wanted, grad) if wanted else ())]


def sparse_results(problem, needs=(True, True, True)):
    _, pattern, *leaves, grad = problem
    return results(lambda x, v, b: linear(x, v, pattern, b), leaves, grad, needs)


def dense_results(problem, needs=(True, True, True)):
    wide = torch.promote_types(problem.x.dtype, torch.float64)
    *leaves, grad = (tensor.to(wide) for tensor in problem[2:])
    return results(lambda x, v, b: dense_linear(x, v, problem.mask, b), leaves, grad, needs)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of each tensor's largest element, since sums cancel."""
    for got, want in zip(actual, expected, strict=True):
        scale = float(want.abs().max()) + 1 if want.numel() else 1
        torch.testing.assert_close(got.to(want.dtype), want, rtol=0, atol=tolerance * scale)


def check(problem, needs=(True, True, True), tolerance=1e-5):
    assert_close(sparse_results(problem, needs), dense_results(problem, needs), tolerance)
