import copy
import gc
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskgrad as mg
from maskgrad.pruning.schedules import dense_gradient
from maskgrad.pruning.schedules.growth import largest_free, random_free
from tests import tables
from tests.pruning.training import (
    END,
    EVERY,
    Checkpointed,
    as_sparse,
    batch,
    half_pruned,
    loss_of,
    make_model,
    make_schedule,
    start,
    train,
    weights_of,
)

every_kind = pytest.mark.parametrize("kind", ["Gradual", "SET", "RigL"])
dynamic_kinds = pytest.mark.parametrize("kind", ["SET", "RigL"])
both_forms = pytest.mark.parametrize("is_sparse", [False, True], ids=["masked", "sparse"])
NOT_ELEMENT_WISE = ("LBFGS", "Muon", "Adafactor", "SparseAdam")
ELEMENT_WISE = [name for name in tables.OPTIMIZERS if not name.startswith(NOT_ELEMENT_WISE)]


def kept(model):
    return {name: ~masks.pruned for name, masks in mg.masks(model).items() if "weight" in name}


def test_gradual_follows_the_cubic_and_ends_on_its_target():
    model, optimizer, schedule = start("Gradual", sparsity=0.9, start=2, end=10, every=3)
    assert schedule.sparsity_at(6) == pytest.approx(0.7875)
    earlier = torch.zeros(180, dtype=torch.bool)
    for step, last_update in enumerate([0, 0, 0, 0, 3, 3, 3, 6, 6, 8, 8, 8], 1):
        zeros = torch.cat([w.flatten() for w in train(model, optimizer, schedule, step)]) == 0
        assert zeros.sum() == round(180 * 0.9 * (1 - (1 - last_update / 8) ** 3))
        assert zeros[earlier].all()
        earlier = zeros


def test_gradual_prunes_the_smallest_slices_from_the_start():
    sizes = make_model()[0].weight.abs().sum(1)
    model, *_ = start("Gradual", initial_sparsity=0.5, scope="layer", per=0)
    assert model[0].weight.any(1).equal(sizes > sizes.median())


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_gradual_prunes_sparse_layers_like_masked_ones(scope):
    masked = start("Gradual", wrap=half_pruned, scope=scope)
    assert_close(train(*start("Gradual", is_sparse=True, scope=scope)), train(*masked))


@every_kind
def test_sparsity_counts_absent_connections_as_removed(kind):
    def mix(model):
        model[0] = mg.SparseLinear.from_dense(half_pruned(model[0]))
        return model

    run = start(kind, wrap=mix, sparsity=0.6, end=0.75 * 16)
    train(*run)
    assert run[2].density == 0.4


def test_rigl_matches_the_method_written_out_by_hand():
    model, optimizer, schedule = start("RigL")
    masks, twin = list(kept(model).values()), mg.bake(copy.deepcopy(model))
    assert [int(mask.sum()) for mask in masks] == [42, 30]
    twin_optimizer, weights = torch.optim.AdamW(twin.parameters(), 0.03), [*twin.parameters()][::2]
    moved = regrown = 0
    for step in range(1, END + 2):
        twin_optimizer.zero_grad()
        loss_of(twin, batch(step - 1)).backward()
        twin_optimizer.step()
        for index, (weight, mask) in enumerate(zip(weights, masks, strict=True)):
            weight.data *= mask
            if step % EVERY or step >= END:
                continue
            count = math.floor(0.15 * (1 + math.cos(math.pi * step / END)) * int(mask.sum()))
            new = mask.flatten().clone()
            new[weight.abs().masked_fill(~mask, math.inf).flatten().argsort()[:count]] = False
            grown = weight.grad.abs().flatten().masked_fill(new, -1).topk(count).indices
            masks[index] = new = new.index_fill(0, grown, True).view_as(mask)
            weight.data *= new
            for key in ("exp_avg", "exp_avg_sq"):
                twin_optimizer.state[weight][key][new & ~mask] = 0
            moved, regrown = moved + (new & ~mask).sum(), regrown + mask.flatten()[grown].sum()
        assert_close(train(model, optimizer, schedule, step), weights)
        assert_close(list(kept(model).values()), masks)
    assert moved and regrown


def test_set_drops_only_the_smallest_and_keeps_each_count():
    model, _, schedule = start("SET", every=1, end=None)
    before, sizes = kept(model)["0.weight"], model[0].weight.detach().abs()
    schedule.step()
    after = kept(model)["0.weight"]
    assert after.sum() == 42 and (after & ~before).any()
    assert sizes[before & ~after].max() <= sizes[before].kthvalue(math.floor(0.3 * 42)).values
    assert model[0].weight.abs().equal(sizes * after)


@dynamic_kinds
@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_sparse_layers_train_like_masked_ones(kind, name, monkeypatch):
    monkeypatch.setattr(dense_gradient, "_LARGEST_TILE", 36)
    masked = half_pruned(make_model())
    first, results = weights_of(masked), []
    for model in (as_sparse(masked), masked):
        optimizer = tables.OPTIMIZERS[name](model.parameters())
        options = {"init_std": 0.1} if kind == "SET" and "Adam" in name else {}
        schedule = make_schedule(kind, model, optimizer, sparsity=None, seed=1, end=7, **options)
        results.append(train(model, optimizer, schedule, 7))
    assert_close(*results)
    assert (results[0][0][first[0] == 0] != 0).any()


@both_forms
def test_set_draws_new_weights(is_sparse):
    layer = half_pruned(nn.Linear(100, 100))
    layer = mg.SparseLinear.from_dense(layer) if is_sparse else layer
    (before,) = weights_of(layer)
    mg.schedules.SET(layer, torch.optim.SGD(layer.parameters()), every=1, init_std=3.0).step()
    (after,) = weights_of(layer)
    new = (before == 0) & (after != 0)
    assert after.count_nonzero() == 5000 and after[new].std().item() == pytest.approx(3, rel=0.1)


@every_kind
@both_forms
def test_accumulation_equals_the_whole_batch(kind, is_sparse):
    assert_close(train(*start(kind, is_sparse), pieces=4), train(*start(kind, is_sparse)))


@both_forms
def test_rigl_under_a_scaler_waits_out_an_overflow(is_sparse):
    def run(overflow_at):
        model, optimizer, schedule = start("RigL", is_sparse)
        scaler, changed = torch.amp.GradScaler("cpu"), []
        for step in range(END + 1):
            optimizer.zero_grad()
            loss = loss_of(model, batch(step)) * (math.inf if step + 1 == overflow_at else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            before = weights_of(model)[0]
            schedule.step()
            changed += [] if before.equal(weights_of(model)[0]) else [schedule.steps]
        return changed, weights_of(model)

    assert_close(run(None)[1], train(*start("RigL", is_sparse)))
    assert run(3)[0] == [4, 6, 9]


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "checkpointed": lambda model: Checkpointed(model, use_reentrant=False),
    "reentrant": lambda model: Checkpointed(model, use_reentrant=True),
}


@both_forms
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rigl_sees_the_gradient_through(wrapper, is_sparse):
    torch.compiler.reset()
    model = WRAPPERS[wrapper](make_model(is_sparse))
    loss_of(model, batch(0))
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    schedule = make_schedule("RigL", model, optimizer, seed=1)
    assert_close(train(model, optimizer, schedule), train(*start("RigL", is_sparse, seed=1)))


@pytest.mark.parametrize("kind", ["conv2d", "lstm", "attention", "tied", "listed"])
@pytest.mark.filterwarnings("ignore:matrices.0, matrices.1. left out")
def test_rigl_grows_at_the_largest_gradient_of_any_module(kind):
    model, x = tables.build(kind)
    optimizer = torch.optim.SGD(model.parameters())
    schedule = mg.schedules.RigL(model, optimizer, 0.5, 10**9, 1, fraction=0.7, scope="layer")
    twin, before = mg.bake(copy.deepcopy(model)), kept(model)
    for network in (model, twin):
        network(x).sin().sum().backward()
    schedule.step()
    for name, after in kept(model).items():
        sizes = twin.get_parameter(name).grad.abs()
        assert after.sum() == before[name].sum()
        assert (sizes[after & ~before[name], None] >= sizes[~after]).all()
    assert any((after != before[name]).any() for name, after in kept(model).items())


@every_kind
@both_forms
def test_frozen_elements_are_left_alone(kind, is_sparse):
    model = make_model(is_sparse)
    mg.freeze(model, {"0.weight": mg.at[:3], "2.weight": True})
    first, optimizer = weights_of(model), torch.optim.AdamW(model.parameters(), 0.03)
    last = train(model, optimizer, make_schedule(kind, model, optimizer))
    held = first[0][:3] != 0
    assert last[0][:3][held].equal(first[0][:3][held]) and last[1].equal(first[1])
    assert is_sparse or last[0][3:].count_nonzero() == round(0.4 * 7 * 12)


@dynamic_kinds
def test_nothing_grows_where_it_is_both_frozen_and_pruned(kind):
    def forbid(model):
        return mg.freeze(mg.prune(model, {"0.weight": mg.at[:, :6]}), {"0.weight": mg.at[:, :6]})

    assert not train(*start(kind, wrap=forbid))[0][:, :6].any()


@every_kind
def test_an_open_gate_changes_nothing(kind):
    def gate(model):
        mg.add_gates(model, lambda weight: mg.gates.Threshold(weight, init=9.0))
        return model

    assert_close(train(*start(kind, wrap=gate)), train(*start(kind)))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        sizes = [tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in tensors]
        self.size = max([self.size, *sizes])
        return result


@dynamic_kinds
def test_nothing_of_dense_size_is_allocated(kind):
    with LargestTensor() as largest:
        layer = mg.SparseLinear(2000, 2000, mg.at[tuple(torch.randint(2000, (2, 4000)))])
        before, optimizer = layer.indices(), torch.optim.Adam(layer.parameters())
        schedule = make_schedule(kind, layer, optimizer, every=1)
        layer(torch.randn(4, 2000)).square().sum().backward()
        optimizer.step()
        schedule.step()
        schedule.load_state_dict(schedule.state_dict())
    assert largest.size < 2000 * 2000 / 100 and not layer.indices()[1].equal(before[1])


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1), st.data())
def test_growth_over_tiles_matches_a_stable_sort(elements, data):
    gradient, is_taken = (
        torch.tensor(column) for column in zip((0, False), *elements, strict=True)
    )
    count = data.draw(st.integers(1, int((~is_taken).sum())))
    tiles = gradient.float().split(data.draw(st.integers(1, 8)))
    expected = gradient.abs().masked_fill(is_taken, -1).sort(descending=True, stable=True).indices
    found = largest_free(tiles, is_taken.nonzero().flatten(), count)
    assert sorted(found.tolist()) == sorted(expected[:count].tolist())


@pytest.mark.parametrize("count", [3, 12])
def test_random_growth_is_uniform_over_the_free_positions(count):
    taken, generator = torch.tensor([0, 1, 7, 19]), torch.Generator().manual_seed(0)
    draws = [random_free(20, taken, count, generator) for _ in range(2000)]
    assert all(len(draw.unique()) == count for draw in draws)
    expected = torch.full((20,), count / 16).index_fill(0, taken, 0)
    assert_close(torch.cat(draws).bincount(minlength=20) / 2000, expected, atol=0, rtol=0.15)


@both_forms
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_does_not_feed_the_schedule(is_sparse, clone):
    model, optimizer, schedule = start("RigL", is_sparse)
    train(model, optimizer, schedule, EVERY - 1)
    other = clone(model)
    other.load_state_dict(model.state_dict())
    loss_of(other, batch(99)).backward()
    assert_close(train(model, optimizer, schedule), train(*start("RigL", is_sparse)))


@both_forms
def test_a_discarded_schedule_leaves_no_hook(is_sparse):
    model = start("RigL", is_sparse, every=1)[0]
    gc.collect()
    tables_of_hooks = [model[0]._load_state_dict_pre_hooks, model[0]._forward_hooks]
    tables_of_hooks.append(next(model.parameters())._backward_hooks or {})
    assert {key for table in tables_of_hooks for key in table} <= {"maskgrad"}


def test_rigl_says_when_it_has_no_gradient():
    schedule = start("RigL", every=1)[2]
    with pytest.warns(mg.MaskWarning, match="no backward pass came before step 1"):
        schedule.step()


@every_kind
def test_a_nan_weight_is_refused_and_nothing_moves(kind):
    model, _, schedule = start(kind, every=1)
    loss_of(model, batch(0)).backward()
    model[2].weight.data[model[2].weight != 0] = math.nan
    before = mg.masks(model)
    with pytest.raises(mg.MaskError, match=r"2\.weight: .*NaN"):
        schedule.step()
    assert_close(mg.masks(model), before)
    assert schedule.steps == 0


def gated_sparse():
    model = make_model(is_sparse=True)
    mg.add_gates(model, mg.gates.Threshold)
    return model


def sparse_table():
    return mg.SparseEmbedding(3, (2,), keep=mg.at[0])


@pytest.mark.parametrize(
    ("kind", "build", "options", "message"),
    [
        ("Gradual", make_model, {"sparsity": 90}, "sparsity: got 90"),
        ("Gradual", make_model, {"start": END}, "end: got 12"),
        ("Gradual", make_model, {"initial_sparsity": 0.7}, "at most sparsity"),
        ("Gradual", make_model, {"block": (5, 5)}, "do not tile"),
        ("Gradual", lambda: mg.freeze(make_model()), {}, "all are frozen"),
        ("SET", make_model, {"every": 0}, "every: got 0"),
        ("SET", make_model, {"init_std": -1}, "init_std: got -1"),
        ("SET", make_model, {"sparsity": None}, "no weight is pruned"),
        ("SET", make_model, {"scope": "all"}, "scope: got 'all'"),
        ("SET", lambda: make_model(True), {"sparsity": 0.9}, "sparse layers keep their 90"),
        ("SET", gated_sparse, {}, "is gated"),
        ("RigL", make_model, {"end": None}, "end .*got None"),
        ("RigL", make_model, {"end": 7.5}, "got 7.5"),
        ("RigL", make_model, {"every": END}, "expected less than end=12"),
        ("Gradual", lambda: make_model(True), {"scope": "erk"}, "is in a sparse layer"),
        ("RigL", make_model, {"fraction": 2}, "fraction: got 2"),
        ("RigL", sparse_table, {"params": "values"}, "SparseEmbedding"),
    ],
)
def test_bad_arguments(kind, build, options, message):
    model = build()
    before = copy.deepcopy([model.state_dict(), mg.masks(model)])
    with pytest.raises(mg.MaskError, match=message):
        make_schedule(kind, model, torch.optim.SGD(model.parameters()), **options)
    assert_close([model.state_dict(), mg.masks(model)], before)


@dynamic_kinds
def test_the_optimizer_must_hold_the_weights(kind):
    model = make_model()
    with pytest.raises(mg.MaskError, match=r"2\.weight: is not in the optimizer"):
        make_schedule(kind, model, torch.optim.SGD(model[0].parameters()))
    with pytest.raises(mg.MaskError, match="optimizer: got None"):
        make_schedule(kind, model, None)
