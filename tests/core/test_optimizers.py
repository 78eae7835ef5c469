"""Held elements stay put under every optimizer, and the others train as if masked by hand."""

import copy

import pytest
import torch
from torch import nn, optim

import maskgrad as mg
from tests.oracle import assert_holds, same_bits
from tests.tables import every_optimizer

MASK = torch.tensor([[1, 0, 0, 1], [0, 0, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]).bool()
TARGET = torch.linspace(-2, 2, 20, dtype=torch.float64).view(5, 4)


def new_weight():
    return nn.Parameter(torch.linspace(0.3, 3, 20, dtype=torch.float64).sin().view(5, 4).clone())


def loss(weight, sparse=False):
    rows = nn.functional.embedding(torch.tensor([0, 1, 2, 3, 4, 1]), weight, sparse=sparse)
    return (rows.cumsum(1)[:5] - TARGET).square().mean() + rows.mean().square()


def step(optimizer, weight, before=lambda: None, after=lambda: None):
    def closure():
        before()
        optimizer.zero_grad()
        value = loss(weight, sparse=isinstance(optimizer, optim.SparseAdam))
        value.backward()
        after()
        return value

    if isinstance(optimizer, optim.LBFGS):
        optimizer.step(closure)
    else:
        closure()
        optimizer.step()


@every_optimizer
@pytest.mark.parametrize("verb", [mg.freeze, mg.prune])
@pytest.mark.parametrize("earlier_steps", [None, 0, 3])
def test_matches_a_twin_masked_by_hand(make_optimizer, verb, earlier_steps):
    weight, twin = new_weight(), new_weight()
    if earlier_steps is None:
        verb(weight, where=MASK)
    optimizer, twin_optimizer = make_optimizer([weight]), make_optimizer([twin])
    for _ in range(earlier_steps or 0):
        step(optimizer, weight)
        step(twin_optimizer, twin)
    if earlier_steps is not None:
        verb(weight, where=MASK)
    if verb is mg.prune:
        twin.data[MASK] = 0
    if isinstance(optimizer, optim.LBFGS):
        twin_optimizer.state.clear()
    start = twin.detach().clone()

    def check_held():
        assert same_bits(weight[MASK], start[MASK])

    def mask_twin_gradient():
        dense = twin.grad.to_dense().masked_fill(MASK, 0)
        twin.grad = dense.to_sparse(1) if twin.grad.is_sparse else dense

    for _ in range(4):
        step(optimizer, weight, before=check_held)
        step(twin_optimizer, twin, after=mask_twin_gradient)
        twin.data[MASK] = start[MASK]
        check_held()
        torch.testing.assert_close(weight, twin, rtol=1e-12, atol=1e-12)
    assert (weight[~MASK] != start[~MASK]).all()


@every_optimizer
def test_wholly_frozen_in_mid_training(make_optimizer):
    weight, other = new_weight(), new_weight()
    optimizer = make_optimizer([weight, other])
    sparse = isinstance(optimizer, optim.SparseAdam)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        value = loss(weight, sparse) * loss(other, sparse)
        value.backward()
        return value

    optimizer.step(closure)
    before = mg.freeze(weight).detach().clone()
    assert not weight.requires_grad
    assert not weight.grad.to_dense().any()
    optimizer.step(closure)
    assert same_bits(weight, before)


@every_optimizer
def test_released_elements_lose_their_state(make_optimizer):
    weight = new_weight()
    optimizer = make_optimizer([weight])
    for _ in range(3):
        step(optimizer, weight)
    mg.prune(weight, where=MASK)
    before = copy.deepcopy(optimizer.state[weight])
    mg.unprune(weight, optimizer=optimizer)
    for key, state in optimizer.state[weight].items():
        if getattr(state, "shape", None) == weight.shape:
            assert same_bits(state[~MASK], before[key][~MASK])
            assert (state[MASK] == (0.02 if key == "step_size" else 0)).all()
    step(optimizer, weight)
    assert weight[MASK].all()


@every_optimizer
def test_rewinding_repeats_the_first_run(make_optimizer):
    model = nn.ParameterList([mg.freeze(new_weight(), where=MASK)])
    start = copy.deepcopy(model.state_dict())
    optimizer = make_optimizer(model.parameters())
    results = []
    for _ in range(2):
        for _ in range(3):
            step(optimizer, model[0])
        results.append(model[0].detach().clone())
        mg.rewind(model, start, optimizer)
    assert same_bits(*results)


def test_300_steps_of_adam_with_decay():
    weight = mg.freeze(new_weight(), where=MASK)
    optimizer = optim.Adam([weight], weight_decay=1e-4)
    for _ in range(300):
        step(optimizer, weight)
    assert same_bits(weight[MASK], new_weight()[MASK])


def test_clipping_counts_free_elements_only():
    weight = mg.freeze(torch.zeros(3, requires_grad=True), where=mg.at[0])
    (weight * torch.tensor([100.0, 3.0, 4.0])).sum().backward()
    assert nn.utils.clip_grad_norm_([weight], 1.0) == 5
    torch.testing.assert_close(weight.grad, torch.tensor([0, 0.6, 0.8]))


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_finds_the_constrained_optimum(line_search):
    inputs, outputs = torch.randn(30, 6).double(), torch.randn(30).double()
    weight = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optimizer = optim.LBFGS([weight], max_iter=3, line_search_fn=line_search, tolerance_change=0)

    def closure():
        optimizer.zero_grad()
        value = (inputs @ weight - outputs).square().mean()
        value.backward()
        return value

    optimizer.step(closure)
    mg.freeze(weight, where=mg.at[:2], value=1.0)
    for _ in range(8):
        optimizer.step(closure=closure)
    best = torch.linalg.lstsq(inputs[:, 2:], (outputs - inputs[:, :2].sum(1))[:, None]).solution
    assert weight[:2].tolist() == [1, 1]
    torch.testing.assert_close(weight[2:], best[:, 0], rtol=0, atol=1e-6)


class Shrinking(optim.SGD):
    """Moves everything before and after a step that fires the hooks a second time."""

    fails = False

    def step(self, closure=None):
        weight = self.param_groups[0]["params"][0]
        if self.fails:
            raise RuntimeError("no step today")
        weight.data.mul_(0.9)
        super().step(closure)
        weight.data.mul_(0.9)


def test_a_subclass_that_calls_super():
    weight = mg.freeze(new_weight(), where=MASK)
    optim.SGD([new_weight()])  # Torch hooks a class's step when the first instance is made.
    step(Shrinking([weight], lr=0.1), weight)
    assert same_bits(weight[MASK], new_weight()[MASK])
    assert (weight[~MASK] != new_weight()[~MASK]).all()


def test_a_step_that_raised_leaves_nothing_behind():
    weight = mg.freeze(new_weight(), where=MASK)
    optimizer = Shrinking([weight], lr=0.1)
    optimizer.fails = True
    with pytest.raises(RuntimeError, match="no step"):
        step(optimizer, weight)
    optimizer.fails = False
    step(optimizer, weight)
    weight.data[MASK] = 7.0
    step(optimizer, weight)
    assert (weight[MASK] == 7).all()


def test_an_earlier_post_hook_sees_held_values():
    weight, seen = new_weight(), []
    optimizer = optim.AdamW([weight], weight_decay=0.5)
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().clone()))
    mg.freeze(weight, where=MASK)
    step(optimizer, weight)
    assert same_bits(seen[0][MASK], new_weight()[MASK])


@pytest.mark.parametrize("masked_before", [False, True])
def test_masks_and_writes_inside_the_closure_count(masked_before):
    weight = mg.freeze(new_weight(), where=mg.at[2] if masked_before else False)
    optimizer = optim.AdamW([weight], weight_decay=0.5)

    def closure():
        mg.unfreeze(weight)
        mg.freeze(weight, where=mg.at[0])
        weight.data[0] = 3.0
        loss(weight).backward()

    optimizer.step(closure)
    assert (weight[0] == 3).all()
    assert (weight[1:] != new_weight()[1:]).all()


def test_masks_set_by_a_step_hook():
    weight = mg.freeze(new_weight(), where=mg.at[1])
    optimizer = optim.AdamW([weight], weight_decay=0.5)

    def hook(*_):
        mg.freeze(weight, mg.at[:2], value=2.0)

    optimizer.register_step_pre_hook(hook)
    step(optimizer, weight)
    assert (weight[:2] == 2).all()


def test_a_compiled_step():
    weight = mg.freeze(new_weight(), where=MASK)
    optimizer = optim.AdamW([weight], weight_decay=0.5)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    for _ in range(2):
        step(optimizer, weight)
    assert same_bits(weight[MASK], new_weight()[MASK])
    assert (weight[~MASK] != new_weight()[~MASK]).all()


def test_the_gradient_scaler_ignores_overflow_in_held_elements():
    weight = mg.freeze(torch.ones(2, requires_grad=True), where=mg.at[0])
    optimizer, scaler = optim.SGD([weight], lr=0.5, weight_decay=1.0), torch.GradScaler("cpu")
    scaler.scale((weight * torch.tensor([3e38, 1.0])).sum()).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [1, 0]


def test_requires_grad_can_be_toggled_around_a_mask():
    weight = mg.freeze(new_weight().requires_grad_(False), where=MASK)
    assert not mg.trainable(weight).any()
    assert_holds(weight.requires_grad_(), MASK, lambda: loss(weight))


def test_the_floor_under_adams_variance_changes_no_update():
    weight, twin = (nn.Parameter(torch.ones(1 << 16)) for _ in range(2))
    held = torch.rand(1 << 16) < 0.5
    optimizer = optim.Adam([mg.freeze(weight, held), twin])
    for count in range(6):
        if count == 3:
            assert optimizer.state[weight]["exp_avg_sq"].all()
            mg.unfreeze(weight)
        gradient = torch.rand(1 << 16) * 1e-3 + 1e-7
        optimizer.zero_grad()
        weight.backward(gradient)
        twin.backward(gradient * ~held if count < 3 else gradient)
        optimizer.step()
    assert same_bits(weight, twin)
