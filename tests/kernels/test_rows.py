import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskgrad import MaskError
from maskgrad.kernels import lookup
from tests.kernels.oracle import assert_close, make_problem, results

pytestmark = pytest.mark.usefixtures("backend")


@given(
    st.integers(1, 20),
    st.integers(0, 70),
    st.lists(st.integers(0, 6), max_size=3),
    st.sampled_from([0.0, 0.1, 1.0]),
    st.sampled_from([torch.int32, torch.int64]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.complex64]),
    st.sampled_from(["contiguous", "strided", "expanded"]),
)
def test_matches_a_dense_table(rows, columns, batch, density, id_dtype, dtype, layout):
    mask, pattern, grad, values, *_ = make_problem(rows, columns, tuple(batch), density, dtype)
    ids = torch.randint(rows, batch, dtype=id_dtype)
    if layout == "strided":
        grad = torch.stack([grad, grad], -1)[..., 0]
    elif layout == "expanded":
        grad = grad.new_ones(()).expand(grad.shape)
    wide = torch.promote_types(dtype, torch.float64)
    actual = results(lambda v: lookup(ids, v, pattern), [values], grad, [True])
    expected = results(
        lambda v: v.new_zeros(mask.shape).masked_scatter(mask, v)[ids.long()],
        [values.to(wide)],
        grad.to(wide),
        [True],
    )
    assert actual[0].dtype == dtype and actual[0].to(wide).equal(expected[0])
    assert_close(actual, expected, 2**-8 if dtype == torch.bfloat16 else 1e-5)


def test_derivatives_match_finite_differences():
    problem, ids = make_problem(4, 5, 1, 0.5, torch.float64), torch.tensor([[3, 0], [3, 1]])
    inputs = (problem.values.requires_grad_(),)

    def function(values):
        return lookup(ids, values, problem.pattern).sin()

    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
    jacobian = torch.autograd.functional.jacobian(function, inputs)[0]
    torch.testing.assert_close(torch.func.jacrev(function)(*inputs), jacobian)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([0, 4]), "ids holds 4, but the table's rows are 0 to 3"),
        (torch.tensor([-1, 2]), "ids holds -1"),
        (torch.tensor([1.0]), "torch.float32"),
        (torch.tensor([True]), "torch.bool"),
        ([1], "list"),
    ],
)
def test_refuses_bad_ids(ids, message):
    problem = make_problem(4, 5, 1, 0.5)
    with pytest.raises(MaskError, match=message):
        lookup(ids, problem.values, problem.pattern)
