"""SET and RigL within the places that `among=` allows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import maskgrad as mg
from tests.oracle import loss_of, train

X = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
FORMS = {
    "dense": lambda keep: mg.prune(nn.Linear(12, 10), keep=keep),
    "packed": lambda keep: mg.pack(FORMS["dense"](keep)),
    "sparse": lambda keep: mg.SparseLinear(12, 10, keep),
}
both = pytest.mark.parametrize("name", ["SET", "RigL"])


def scheduled(name, model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return getattr(mg.schedules, name)(model, optimizer, end=100, every=1, seed=0, **options)


def live(layer):
    if isinstance(layer, mg.SparseLinear):
        return torch.zeros(10, 12, dtype=torch.bool).index_put(layer.indices(), torch.tensor(True))
    return ~mg.masks(layer)["weight"].pruned


@both
@pytest.mark.parametrize("form", FORMS)
@given(seed=st.integers(0, 9), share=st.sampled_from([0.3, 0.9, 1.0]))
def test_connections_stay_within_and_keep_their_number(name, form, seed, share):
    torch.manual_seed(seed)
    allowed = torch.rand(10, 12) < 0.4
    start = allowed & (torch.rand(10, 12) < share)
    layer, seen = FORMS[form](start), start.clone()
    schedule = scheduled(name, layer, among=allowed, fraction=0.5)
    for _ in range(2):
        train(layer, X, schedule.optimizer, 1)
        schedule.step()
        seen |= live(layer)
        assert live(layer).sum() == start.sum() and not (seen & ~allowed).any()
    assert share > 0.5 or not seen.equal(start)


@pytest.mark.parametrize("form", FORMS)
def test_rigl_grows_at_the_largest_allowed_gradients(form):
    allowed = torch.rand(10, 12) < 0.5
    start = allowed & (torch.rand(10, 12) < 0.4)
    layer, twin = FORMS[form](start), nn.Linear(12, 10)
    weight = layer.dense_weight() if form == "sparse" else layer.weight
    twin.load_state_dict({"weight": weight.detach().clone(), "bias": layer.bias})
    schedule = scheduled("RigL", layer, among=mg.at[allowed.nonzero(as_tuple=True)])
    for model in (layer, twin):
        loss_of(model, X).backward()
    schedule.step()
    count = int(schedule.fraction_at(1) * start.sum())
    survivors = mg.select(twin.weight.abs(), density=1 - count / int(start.sum()), among=start)
    free = allowed & ~survivors
    grown = mg.select(twin.weight.grad.abs(), density=count / int(free.sum()), among=free)
    assert live(layer).equal(survivors | grown)


@both
def test_sparsity_is_a_fraction_of_the_allowed_places(name):
    model = nn.Sequential(nn.Linear(12, 10), nn.Linear(10, 4))
    scheduled(name, model, sparsity=0.75, scope="layer", among={"0.weight": mg.at[:, :4]})
    assert [int(live(layer).sum()) for layer in model] == [10, 10]
    assert not live(model[0])[:, 4:].any()


@both
def test_indices_need_nothing_of_the_dense_size(name):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    rows, columns = torch.randint(1500, (2, 400))
    layer = mg.SparseLinear(1500, 1500, mg.at[rows[:100], columns[:100]])
    with Largest() as largest:
        schedule = scheduled(name, layer, among=mg.at[rows, columns])
        train(layer, torch.randn(2, 1500), schedule.optimizer, 1)
        schedule.step()
    assert largest.size < 1500**2 / 10
    assert torch.isin(layer.pattern.positions, rows * 1500 + columns).all()


@both
@pytest.mark.parametrize("form", FORMS)
def test_connections_outside_are_refused(name, form):
    with pytest.raises(mg.MaskError, match="9 connections outside among="):
        scheduled(name, FORMS[form](torch.eye(10, 12)), among=mg.at[0])
    with pytest.raises(mg.MaskError, match="none of the scheduled"):
        scheduled(name, FORMS[form](torch.eye(10, 12)), among={"bias": True})
