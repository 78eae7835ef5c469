"""Random sparse convolutions, and their answers by torch's dense float64 one."""

import contextlib
import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st

from maskgrad.kernels import Pattern, convolution
from maskgrad.kernels.backends import dense_convolution as dense_backend
from tests.kernels.oracle import assert_close, results

ALL = (True, True, True)


class Case(NamedTuple):
    mask: torch.Tensor
    pattern: Pattern
    options: dict
    x: torch.Tensor
    values: torch.Tensor
    bias: torch.Tensor
    grad: torch.Tensor

    def sparse(self, x, values, bias=None, **options):
        size = tuple(self.mask.shape[2:])
        return convolution(
            x, values, self.pattern, bias, kernel_size=size, **self.options, **options
        )

    def dense(self, x, values, bias=None):
        weight = values.new_zeros(self.mask.shape).masked_scatter(self.mask, values)
        return dense_convolution(x, weight, bias, **self.options)


def dense_convolution(x, weight, bias=None, **options):
    return (torch.conv1d if weight.dim() == 3 else torch.conv2d)(x, weight, bias, **options)


def make_case(
    shape, outputs, size, density=0.2, dtype=torch.float32, formats="", seed=0, **options
):
    """`density` may broadcast to the weight. `formats` names the tensors that are channels-last."""
    generator = torch.Generator().manual_seed(seed)
    inputs = shape[-len(size) - 1] // options.get("groups", 1)
    mask = torch.rand(outputs, inputs, *size, generator=generator) < density
    pattern = Pattern(mask.flatten().nonzero().flatten(), (outputs, inputs * math.prod(size)))
    result = dense_convolution(torch.zeros(shape), torch.zeros(mask.shape), **options)
    shapes = [shape, (len(pattern),), (outputs,), result.shape]
    x, values, bias, grad = (torch.randn(s, generator=generator, dtype=dtype) for s in shapes)
    x, grad = (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1) if name in formats else tensor
        for name, tensor in (("x", x), ("grad", grad))
    )
    return Case(mask, pattern, options, x, values, bias, grad)


@st.composite
def cases(draw, dtype=torch.float32):
    """Any geometry, with empty rows and dead input channels among skewed densities."""
    rank, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3]))
    is_pointwise = draw(st.integers(0, 4)) == 0
    size, stride, padding, dilation = (
        tuple(least if is_pointwise else draw(st.integers(least, most)) for _ in range(rank))
        for least, most in ((1, 4), (1, 3), (0, 4), (1, draw(st.sampled_from([1, 3, 9]))))
    )
    extent = [
        max(gap * (taps - 1) + 1 - 2 * pad, 1) + draw(st.integers(0, 70 if rank == 1 else 17))
        for taps, pad, gap in zip(size, padding, dilation, strict=True)
    ]
    inputs, outputs = (draw(st.sampled_from([1, 3, 5, 8, 19, 40])) for _ in range(2))
    seed = draw(st.integers(0, 99))
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (torch.rand(n, generator=generator) for n in (outputs * groups, inputs))
    density = (rows * (rows > 0.2))[:, None] * (columns > 0.2) * draw(st.sampled_from([0.3, 9]))
    return make_case(
        (draw(st.sampled_from([1, 2, 3, 8, 11])), inputs * groups, *extent),
        outputs * groups,
        size,
        density.view(*density.shape, *[1] * rank),
        dtype,
        draw(st.sampled_from(["", "x", "grad", "x grad"])),
        seed,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


@contextlib.contextmanager
def never_dense():
    """Have the dense back end hand every batch on, as it does one with NaN."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_backend, "zeros_are_harmless", lambda *_: False)
        yield


def sparse_results(case, needs=ALL):
    return results(case.sparse, case[3:6], case.grad, needs)


def dense_results(case, needs=ALL):
    *leaves, grad = (t.to(torch.promote_types(t.dtype, torch.float64)) for t in case[3:])
    return results(case.dense, leaves, grad, needs)


def check(case, needs=ALL, tolerance=1e-5):
    assert_close(sparse_results(case, needs), dense_results(case, needs), tolerance)
