"""Bounds, against a dense twin that is clamped by hand."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import maskgrad as mg
from tests.oracle import COPIERS, loss_of, same_bits, train
from tests.tables import OPTIMIZERS, build, every_module

X = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
EXCITATORY = torch.tensor([True, True, False, True, False])
WIRING = torch.arange(20).view(4, 5) % 3 != 0
LAYERS = {
    "dense": lambda: mg.prune(nn.Linear(5, 4), keep=WIRING),
    "packed": lambda: mg.pack(LAYERS["dense"]()),
    "sparse": lambda: mg.SparseLinear(5, 4, WIRING),
    "packed sparse": lambda: mg.pack(mg.prune(LAYERS["sparse"](), mg.at[0, 1])),
}
every_layer = pytest.mark.parametrize("kind", LAYERS)


def weight_of(layer):
    return (layer.dense_weight() if hasattr(layer, "values") else layer.weight).detach().clone()


def with_signs(layer):
    return mg.bound(mg.bound(layer, EXCITATORY, min=0), ~EXCITATORY, max=0)


def keeps_signs(layer, optimizer=None):
    train(layer, X.to(layer.bias.dtype), optimizer or torch.optim.Adam(layer.parameters(), lr=1.0))
    signed = weight_of(layer) * (2 * EXCITATORY - 1)
    return bool((signed >= 0).all() and (signed > 0).any())


SELECTIONS = [
    True,
    EXCITATORY,
    WIRING.flip(0),
    mg.at[1],
    mg.at[:, 1:3],
    mg.at[[0, 3], [1, 4]],
    mg.at[1:, :2],
    mg.Connections(inputs=[1, 2], outputs=[0, 3]),
]
LIMITS = [None, 0.1, torch.linspace(0, 0.2, 5), torch.linspace(0, 0.3, 4)[:, None], math.inf]
CALLS = st.tuples(*(st.integers(0, len(table) - 1) for table in (SELECTIONS, LIMITS, LIMITS)))


@every_layer
@given(calls=st.lists(CALLS, min_size=1, max_size=4))
def test_any_series_of_calls_clamps_as_by_hand(kind, calls):
    layer = LAYERS[kind]()
    expected = weight_of(layer)
    low, high = torch.full((4, 5), -math.inf), torch.full((4, 5), math.inf)
    for where, least, most in ((SELECTIONS[a], LIMITS[b], LIMITS[c]) for a, b, c in calls):
        mg.bound(layer, where, min=None if least is None else -least, max=most)
        mask = ~mg.trainable(mg.freeze(torch.ones(4, 5, requires_grad=True), where))
        if least is None and most is None:
            least = most = math.inf
        low = low if least is None else torch.where(mask, -least, low)
        high = high if most is None else torch.where(mask, most, high)
        expected = expected.clamp(low, high)
        torch.testing.assert_close(weight_of(layer), expected)
    if low.isinf().all() and high.isinf().all():
        assert not mg.bounds(layer)
    else:
        (found,) = mg.bounds(layer).values()
        torch.testing.assert_close(
            found, (low[WIRING], high[WIRING]) if "sparse" in kind else (low, high)
        )
    (values,) = (p for name, p in layer.named_parameters() if name != "bias")
    twin = copy.deepcopy(layer)
    mg.bound(twin, True)
    for each in (layer, twin):
        train(each, X, torch.optim.SGD(each.parameters(), lr=5.0), 1)
    torch.testing.assert_close(weight_of(layer), weight_of(twin).clamp(low, high))
    assert values.grad.any()


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if "SparseAdam" not in name])
def test_every_optimizer_keeps_bounds_and_held_elements_win(name):
    layer = mg.prune(mg.freeze(nn.Linear(5, 4, bias=False), mg.at[0], value=-1.0), mg.at[1])
    mg.bound(layer, min=0.05, max=0.06)
    optimizer = OPTIMIZERS[name](layer.parameters())

    def closure():
        optimizer.zero_grad()
        assert 0.05 <= layer.weight[2:].min() <= layer.weight[2:].max() <= 0.06
        (loss := loss_of(layer, X)).backward()
        return loss

    start = layer.weight.detach().clone()
    for _ in range(3):
        optimizer.step(closure)
    closure()
    assert (layer.weight[0] == -1).all() and not layer.weight[1].any()
    assert not layer.weight.equal(start)
    assert (mg.unfreeze(mg.unprune(layer)).weight[:2] == 0.05).all()


@every_module
def test_every_module_trains_as_one_that_is_clamped_by_hand(kind):
    model, x = build(kind)
    twin = copy.deepcopy(model)
    optimizers = [
        torch.optim.Adam(m.parameters(), lr=0.2) for m in (mg.bound(model, min=-0.1), twin)
    ]
    for step in range(3):
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            train(each, x, optimizer, min(step, 1))
        for parameter in twin.parameters():
            parameter.data.clamp_(min=-0.1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def through_a_file(layer, tmp_path):
    mg.save(layer, tmp_path / "layer")
    fresh = mg.bound(copy.deepcopy(layer), min=-5, max=5)
    mg.load(fresh, tmp_path / "layer")
    return fresh


def reassigned(layer):
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    return layer


CHANGES = {
    **COPIERS,
    "double": nn.Module.double,
    "assign": reassigned,
    "pack": mg.pack,
    "unpack": mg.unpack,
    "set_masks": lambda layer: mg.set_masks(layer, mg.masks(layer)),
    "convert": lambda layer: (
        layer.to_dense() if hasattr(layer, "values") else mg.SparseLinear.from_dense(layer)
    ),
}


@every_layer
@pytest.mark.parametrize("change", [*CHANGES, "file"])
def test_bounds_follow_the_model(kind, change, tmp_path):
    layer = with_signs(LAYERS[kind]())
    layer = through_a_file(layer, tmp_path) if change == "file" else CHANGES[change](layer)
    assert keeps_signs(layer)
    assert "bounded" in mg.summary(layer).rows[0].kind
    assert not mg.bounds(mg.bake(layer)) and not keeps_signs(layer)


@pytest.mark.parametrize("kind", ["dense", "packed", "sparse"])
@pytest.mark.parametrize("name", ["SET", "RigL"])
def test_a_grown_connection_takes_the_bound_of_its_place(kind, name):
    layer = mg.bound(mg.bound(LAYERS[kind](), EXCITATORY, min=0.1), ~EXCITATORY, max=-0.1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    schedule = getattr(mg.schedules, name)(layer, optimizer, end=50, every=1, fraction=0.5, seed=0)
    seen = WIRING.clone()
    for _ in range(4):
        train(layer, X, optimizer, 1)
        schedule.step()
        signed = weight_of(layer) * (2 * EXCITATORY - 1)
        assert (signed >= 0.1).sum() == WIRING.sum() == signed.count_nonzero()
        seen |= signed != 0
    assert seen.sum() > WIRING.sum()


def test_a_wide_sparse_layer_needs_nothing_of_its_dense_size():
    size = 1_000_000
    layer = mg.SparseLinear(size, size, mg.at[[0, 5, 7], [1, 2, 3]], bias=False)
    mg.bound(layer, torch.arange(size) % 2 == 0, min=1)
    mg.bound(layer, mg.at[:, 3], min=2)
    mg.bound(layer, mg.at[0, 1], min=3)
    assert layer.values.tolist() == [3, 1, 2]
    for where in (mg.at[5], mg.at[1:, 1:]):
        with pytest.raises(mg.MaskError, match="would take"):
            mg.bound(layer, where, min=0)


def test_one_number_costs_no_tensor():
    layer = nn.Linear(100, 100)
    plain = len(pickle.dumps(layer))
    assert len(pickle.dumps(mg.bound(layer, min=0, max=1))) < plain + 2000


@every_layer
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min": 1, "max": 0}, "above its max"),
        ({"min": 1}, "above its max"),
        ({"where": mg.at[0, 2], "min": 1}, "above its max"),
        ({"min": math.inf, "max": math.inf}, "finite"),
        ({"max": torch.tensor([0, 0, math.nan, 0, 0])}, "NaN"),
        ({"min": torch.zeros(3)}, "broadcasts"),
        ({"min": "zero"}, "expected numbers"),
    ],
)
def test_a_refused_call_changes_nothing(kind, options, message):
    layer = with_signs(LAYERS[kind]())
    weight, bounds = weight_of(layer), mg.bounds(layer)
    with pytest.raises(mg.MaskError, match=message):
        mg.bound(layer, **{"where": True, **options})
    assert same_bits(weight_of(layer), weight)
    torch.testing.assert_close(mg.bounds(layer), bounds)


def test_the_bare_values_of_a_sparse_or_packed_layer_are_refused():
    sparse = mg.SparseLinear(3, 3, connections=torch.eye(3, dtype=torch.bool))
    packed = mg.pack(mg.prune(nn.Linear(30, 30), mg.at[1:]))
    for layer in (sparse, packed):
        values = next(p for name, p in layer.named_parameters() if name != "bias")
        with pytest.raises(mg.MaskError, match="Pass the layer"):
            mg.bound(values, min=0)
        assert not mg.bounds(layer)
    mg.bound(sparse, {"values": torch.tensor([True, False, True])}, min=2)
    assert sparse.values.eq(2).tolist() == [True, False, True]


def test_a_mask_that_fits_both_the_columns_and_the_connections_is_refused():
    layer = mg.SparseLinear(3, 3, connections=torch.eye(3, dtype=torch.bool).flip(0))
    first = torch.tensor([True, False, False])
    with pytest.raises(mg.MaskError, match="one per connection"):
        mg.bound(layer, first, min=2)
    mg.bound(layer, first[None], min=3)
    assert layer.values.eq(3).tolist() == [False, False, True]
