import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

MASK = torch.tensor(
    [[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1], [0] * 4, [1] * 4]
).bool()
WEIGHTS = MASK * -2.5
FORMS = {
    "mask": lambda: MASK,
    "numbers": lambda: MASK.float().numpy(),
    "nested list": lambda: MASK.int().tolist(),
    "index": lambda: mg.at[tuple(MASK.nonzero().flip(0).repeat(2, 1).T)],
    "coo": WEIGHTS.to_sparse,
    "hybrid coo": lambda: WEIGHTS.to_sparse(1),
    "bool coo": MASK.to_sparse,
    "csr": WEIGHTS.to_sparse_csr,
    "csc": WEIGHTS.to_sparse_csc,
    "bsr": lambda: WEIGHTS.to_sparse_bsr((2, 2)),
    "bsc": lambda: WEIGHTS.to_sparse_bsc((3, 2)),
    "scipy matrix": lambda: scipy.sparse.csr_matrix(WEIGHTS.numpy()),
    "scipy blocks": lambda: scipy.sparse.bsr_array(WEIGHTS.numpy(), blocksize=(2, 2)),
    **{
        f"scipy {name}": lambda name=name: scipy.sparse.coo_array(WEIGHTS.numpy()).asformat(name)
        for name in ("coo", "csr", "csc", "dia", "dok", "lil")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_wiring(form):
    layer = mg.SparseLinear(4, 6, FORMS[form]())
    assert torch.stack(layer.indices(), 1).equal(MASK.nonzero())
    assert layer.to_dense().weight[MASK].equal(layer.values)


def test_a_matrix_means_its_non_zero_elements_and_is_left_alone():
    indices, stored = [[0, 0, 1, 1, 1], [1, 1, 0, 1, 1]], [1.0, 1.0, 0.0, 2.0, -2.0]
    in_scipy = scipy.sparse.coo_array((stored, tuple(indices)), shape=(2, 2))
    in_torch = torch.sparse_coo_tensor(indices, stored, (2, 2), check_invariants=True)
    for matrix in (in_scipy, in_torch):
        assert mg.SparseLinear(2, 2, matrix).pattern.positions.tolist() == [1]
    assert in_scipy.data.tolist() == stored


@pytest.mark.parametrize("form", ["index", "scipy", "torch"])
def test_nothing_of_dense_size_is_allocated(form):
    size = 1_000_000
    outputs, inputs = np.array([5, size - 1]), np.array([size - 1, 7])
    matrix = scipy.sparse.coo_array(([1, 1], (outputs, inputs)), shape=(size, size))
    connections = {
        "index": mg.at[outputs, inputs],
        "scipy": matrix.tocsr(),
        "torch": torch.sparse_coo_tensor(
            np.stack([outputs, inputs]), [1, 1], matrix.shape, check_invariants=True
        ),
    }
    layer = mg.SparseLinear(size, size, connections[form], bias=False)
    layer(torch.arange(float(size))).sum().backward()
    assert layer.values.grad.tolist() == [size - 1, 7]


@given(
    st.integers(0, 40), st.integers(0, 40), st.lists(st.integers(0, 4), max_size=3), st.booleans()
)
def test_matches_its_dense_twin_in_float64(inputs, outputs, batch, bias):
    mask = torch.rand(outputs, inputs) < 0.2
    layer = mg.SparseLinear(inputs, outputs, mask, bias)
    twin = layer.to_dense().double()
    x = torch.randn(*batch, 2 * inputs, requires_grad=True)
    grads = []
    for module, dtype in ((layer, torch.float32), (twin, torch.float64)):
        y = module(x[..., ::2].to(dtype))
        grads.append([y, *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])])
    grads[1][2] = grads[1][2][mask]
    torch.testing.assert_close(*grads, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_initialisation_uses_each_unit_s_fan_in():
    mask = torch.arange(4000) < torch.tensor([[4000], [400], [0]])
    layer = mg.SparseLinear(4000, 3, mask)
    for row, fan_in in enumerate([4000, 400]):
        scaled = layer.dense_weight()[row, :fan_in] * fan_in**0.5
        assert 0.98 < scaled.abs().max() <= 1 and abs(layer.bias[row]) <= fan_in**-0.5
    assert layer.bias[2] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 6, MASK.T), "transpose would fit"),
        ((4, 6, MASK.T.to_sparse()), "Transpose it"),
        ((4, 6, scipy.sparse.eye(3)), r"shape \(3, 3\), expected \(6, 4\)"),
        ((4, 6, mg.at[[6], [0]]), "connections"),
        ((4, 6, [[0, 1], [2, 3]]), r"mg\.at"),
        ((4.0, 6, True), "in_features: got 4.0"),
        ((4, -1, True), "out_features: got -1"),
        ((2**32, 2**32, mg.at[0, 0]), r"2\*\*63"),
    ],
)
def test_refuses_bad_arguments(arguments, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.SparseLinear(*arguments)


def test_mixed_dtypes_need_autocast():
    layer, x = mg.SparseLinear(4, 6, MASK), torch.ones(2, 4, dtype=torch.bfloat16)
    with pytest.raises(mg.MaskError, match=r"bfloat16, expected the layer's torch\.float32"):
        layer(x)
    with torch.autocast("cpu"):
        assert layer(x).dtype == layer(x.float()).dtype == torch.bfloat16


def test_from_dense_keeps_values_mode_and_dtype_and_draws_nothing():
    linear = nn.Linear(4, 6, dtype=torch.float64).eval()
    before = torch.get_rng_state()
    layer = mg.SparseLinear.from_dense(linear, keep=lambda w: w > 0)
    back = layer.to_dense()
    assert torch.get_rng_state().equal(before) and not layer.training and not back.training
    assert type(back) is nn.Linear and (back.in_features, back.out_features) == (4, 6)
    assert back.weight.equal(linear.weight.relu()) and back.bias.equal(linear.bias)
    assert mg.masks(layer) == mg.masks(back) == {}


def test_conversion_carries_masks_both_ways():
    linear = mg.prune(nn.Linear(4, 6), keep=MASK)
    mg.freeze(linear, {"weight": mg.at[0], "bias": mg.at[2]})
    layer = mg.SparseLinear.from_dense(linear)
    assert mg.trainable(layer.values).equal(mg.trainable(linear.weight)[MASK])
    torch.testing.assert_close(mg.masks(layer.to_dense(prune=True)), mg.masks(linear))
    assert not mg.masks(layer.to_dense())["weight"].pruned.any()
    assert len(mg.SparseLinear.from_dense(linear, keep=mg.at[0]).values) == 2


def test_from_dense_of_a_frozen_tied_or_parametrized_layer():
    embedding, head = nn.Embedding(6, 4), nn.Linear(4, 6)
    head.weight = embedding.weight
    head.weight.requires_grad_(False)
    with torch.no_grad():
        layer = mg.SparseLinear.from_dense(head, MASK)
        assert not layer.values.requires_grad and layer.bias.requires_grad
        layer.values.zero_(), layer.bias.zero_()
        assert head.weight is embedding.weight and head.weight.all() and head.bias.all()
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
        layer = mg.SparseLinear.from_dense(normed, MASK)
    assert layer.values.requires_grad and layer.values.equal(normed.weight[MASK])


def test_masks_address_the_dense_shape():
    layer = mg.SparseLinear(4, 6, MASK)
    mg.prune(mg.freeze(layer, mg.at[0]), mg.at[:, 0])
    before = layer.dense_weight().detach()
    layer(torch.randn(3, 4)).sum().backward()
    torch.optim.AdamW(layer.parameters()).step()
    moves = MASK.clone()
    moves[0] = moves[:, 0] = False
    assert (layer.dense_weight() != before).equal(moves) and not before[:, 0].any()
