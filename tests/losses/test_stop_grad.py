import pytest
import torch

import maskgrad as mg


@pytest.mark.parametrize(
    "where",
    [[[True, False]], torch.tensor([1, 0]), mg.at[:, 0], lambda y: (y == 0) | y.isinf()],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_pass_and_even_a_nan_gradient_stops(where, dtype):
    x = torch.tensor([[torch.inf, 2.0], [-0.0, 4.0]], dtype=dtype, requires_grad=True)
    y = mg.stop_grad(x, where=where)
    assert torch.equal(y.view(torch.uint8), x.view(torch.uint8))
    y.backward(torch.tensor([[torch.nan, 5.0], [torch.inf, 7.0]], dtype=dtype))
    assert x.grad.tolist() == [[0, 5], [0, 7]]


@pytest.mark.parametrize(
    ("y", "where", "message"),
    [
        (torch.zeros(3, 1), torch.ones(3), "broadcast"),
        (torch.zeros(3), torch.ones(3, 1), "broadcast"),
        (torch.zeros(3), [0, 2, 1], "0 (and|or) 1"),
        (torch.nn.Linear(1, 1), True, "freeze"),
    ],
)
def test_bad_input_is_refused(y, where, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.stop_grad(y, where=where)
