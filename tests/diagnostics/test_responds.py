import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.function import once_differentiable

import maskgrad as mg


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return gradient * 2


def one_by_one(y, parameters):
    rows = [torch.autograd.grad(e, parameters, retain_graph=True) for e in y.flatten()]
    return torch.tensor([any(g.to_dense().any() for g in row) for row in rows]).view(y.shape)


def test_one_element_written_in_place():
    x, y = torch.tensor(1.0, requires_grad=True), torch.zeros(2, 2)
    y[0, 1] += x
    assert mg.responds(y).tolist() == [[False, True], [False, False]]


@given(seed=st.integers(0, 2**16), last=st.sampled_from([F.relu, Once.apply, torch.round]))
def test_it_matches_the_jacobian_of_a_frozen_and_pruned_network(seed, last):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 5))
    mg.train_only(model, {"*": lambda p: torch.rand_like(p) < 0.2})
    mg.prune(model, {"*.weight": lambda p: torch.rand_like(p) < 0.4})
    y = last(model(torch.randn(3, 3)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = one_by_one(y, trained) if trained else torch.zeros(3, 5, dtype=torch.bool)
    assert torch.equal(mg.responds(y), expected)


def test_constants_and_leaves():
    assert not mg.responds(torch.ones(2)).any()
    assert not mg.responds(torch.ones(2, dtype=torch.long)).any()
    w = mg.freeze(torch.ones(2, requires_grad=True), mg.at[0])
    assert mg.responds(w).tolist() == mg.responds(w * 3).tolist() == [False, True]
    assert mg.responds(w[:0]).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_cancelling_derivatives(dtype):
    w = torch.ones(2, dtype=dtype, requires_grad=True)
    y = torch.stack([w[0] - w[1], w[0] - w[0], w[0] * 0, w[0].detach()])
    assert mg.responds(y).tolist() == [True, False, False, False]


def test_an_infinite_slope_neither_hides_nor_invents_a_response():
    w = torch.tensor([4.0, 4.0, 0.0], requires_grad=True)
    roots = (w * torch.tensor([1.0, 0.0, 1.0])).sqrt()
    assert mg.responds(torch.cat([roots, roots[:2].sum()[None]])).tolist() == [1, 0, 1, 1]


def test_attention_recurrence_and_sparse_layers():
    x = mg.train_only(torch.randn(1, 1, 5, 4, requires_grad=True), mg.at[..., 3, :])
    later = [False, False, False, True, True]
    attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert mg.responds(attended)[0, 0, :, 0].tolist() == later
    lstm = mg.freeze(nn.LSTM(4, 2, batch_first=True))
    assert mg.responds(lstm(x[0])[0])[0, :, 0].tolist() == later
    layer = mg.SparseLinear(4, 2, mg.at[1, :], bias=False)
    assert mg.responds(layer(torch.ones(4))).tolist() == [False, True]
    table = mg.freeze(nn.Embedding(3, 1, sparse=True), mg.at[0])
    assert mg.responds(table(torch.arange(3)))[:, 0].tolist() == [False, True, True]


def test_a_large_tensor_takes_a_few_passes_and_changes_nothing():
    w, passes = mg.freeze(torch.ones(100_000, requires_grad=True), mg.at[::2]), []
    y = w.square()
    y.register_hook(lambda _: passes.append(0))
    state = torch.get_rng_state()
    with torch.no_grad():
        assert torch.equal(mg.responds(y), mg.trainable(w))
    assert len(passes) == 2 and w.grad is None and torch.equal(state, torch.get_rng_state())
    y.sum().backward()
    assert w.grad.sum() == 100_000


def test_what_cannot_be_answered_is_refused():
    w = torch.ones(10, requires_grad=True)
    with pytest.raises(mg.MaskError, match="the limit is 9"):
        mg.responds(Once.apply(w), limit=9)
    y = w.exp()
    y.sum().backward()
    with pytest.raises(mg.MaskError, match="before backward"):
        mg.responds(y)
    with pytest.raises(mg.MaskError, match="got a Linear"):
        mg.responds(nn.Linear(1, 1))
