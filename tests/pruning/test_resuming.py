import copy
import io
import itertools
import pickle

import pytest
import torch
from torch.testing import assert_close

import maskgrad as mg
from tests.pruning.test_schedules import both_forms, every_kind
from tests.pruning.training import (
    EVERY,
    batch,
    half_pruned,
    loss_of,
    make_model,
    make_schedule,
    start,
    train,
)

ORDERS = list(itertools.permutations(range(3)))


def saved_at(step, run):
    """The states of model, optimizer and schedule, after a trip through a file."""
    train(*run, until=step)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in run], file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_kind
@both_forms
@pytest.mark.parametrize("stop", [EVERY, 2 * EVERY - 1], ids=["after an update", "before one"])
@pytest.mark.parametrize("into", ["new objects", "the finished run"])
@pytest.mark.parametrize("has_masks", [True, False], ids=["torch.save", "safetensors"])
def test_resuming_in_any_order_equals_the_uninterrupted_run(kind, is_sparse, stop, into, has_masks):
    run = start(kind, is_sparse)
    states = saved_at(stop, run)
    states[0] = states[0] if has_masks else dict(states[0])
    expected = train(*run)
    for order in ORDERS:
        run = start(kind, is_sparse, draw=1) if into == "new objects" else run
        for index in order:
            run[index].load_state_dict(copy.deepcopy(states[index]))
        assert_close(train(*run), expected, atol=0, rtol=0)


@every_kind
@both_forms
def test_the_schedule_may_be_made_after_the_model_is_loaded(kind, is_sparse):
    options = {"initial_sparsity": 0.2} if kind == "Gradual" else {}
    run = start(kind, is_sparse, **options)
    states = saved_at(EVERY + 1, run)
    model = make_model(is_sparse, draw=1)
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    schedule = make_schedule(kind, model, optimizer, **options)
    schedule.load_state_dict(states[2])
    assert_close(train(model, optimizer, schedule), train(*run), atol=0, rtol=0)


def test_a_tied_weight_resumes():
    def tie(model):
        model.insert(1, torch.nn.Linear(10, 10).double())
        model.insert(3, torch.nn.Linear(10, 10).double())
        model[3].weight = model[1].weight
        return model

    run, resumed = start("RigL", wrap=tie), start("RigL", draw=1, wrap=tie)
    for part, state in zip(resumed, saved_at(EVERY, run), strict=True):
        part.load_state_dict(state)
    assert_close(train(*resumed), train(*run), atol=0, rtol=0)


def test_weights_without_masks_are_not_cut_and_the_schedule_waits_for_its_state():
    saved, (model, optimizer, schedule) = start("SET", draw=1)[0], start("SET")
    model.load_state_dict(dict(saved.state_dict()))
    assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert_close(mg.masks(model), mg.masks(saved))
    for _ in range(2):
        with pytest.raises(mg.MaskError, match="load the schedule's state_dict too"):
            schedule.step()
    assert schedule.steps == 0
    train(model, optimizer, make_schedule("SET", model, optimizer))


@every_kind
def test_weights_with_masks_need_no_state_of_the_schedule(kind):
    saved, run = start(kind, draw=1), start(kind)
    mg.prune(run[0], {"0.weight": mg.at[0]})
    run[0].load_state_dict(saved_at(EVERY, saved)[0])
    run[2].step()
    assert_close(mg.masks(run[0]), mg.masks(saved[0]))


def test_rewinding_stays_quiet():
    run = start("SET")
    dense = make_model(draw=1)
    mg.rewind(run[0], dense.state_dict())
    live = mg.trainable(run[0][0].weight)
    assert run[0][0].weight.equal(dense[0].weight * live)
    train(*run)


def test_a_state_does_not_change_with_its_schedule():
    run = start("RigL")
    state = run[2].state_dict()
    pruned = copy.deepcopy(state["pruned"])
    train(*run)
    assert_close(state["pruned"], pruned)
    assert not run[2].state_dict()["pruned"]["0.weight"].equal(pruned["0.weight"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(schedule="SET"), "got 'SET', expected what RigL"),
        (lambda state: state.clear(), "expected what RigL"),
        (lambda state: state.update(steps=-1), "steps: got -1"),
        (lambda state: state["pruned"].pop("2.values"), r"covers \['2.values'\]"),
        (lambda state: state["pruned"].update({"2.values": torch.ones(30)}), "a bool mask"),
        (lambda state: state["positions"].update({"2.values": torch.arange(3)}), "3 connections"),
        (lambda state: state["positions"]["2.values"].add_(60), "runs from"),
    ],
)
def test_a_wrong_state_is_refused_whole(damage, message):
    state = saved_at(EVERY, start("RigL", is_sparse=True, draw=1))[2]
    damage(state)
    run = start("RigL", is_sparse=True)
    with pytest.raises(mg.MaskError, match=message):
        run[2].load_state_dict(state)
    assert_close(train(*run), train(*start("RigL", is_sparse=True)))


@every_kind
@pytest.mark.parametrize("form", ["masked", "sparse", "packed"])
@pytest.mark.parametrize("moment", ["between updates", "before an update", "after its backward"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_whole_run_goes_on_like_the_original(kind, form, moment, clone):
    if form == "packed" and kind != "Gradual":
        run = start(kind, wrap=lambda model: mg.pack(half_pruned(model)), sparsity=None)
    else:
        run = start(kind, is_sparse=form == "sparse")
    model, optimizer, _ = run
    train(*run, until=EVERY if moment == "between updates" else EVERY - 1)
    if moment == "after its backward":
        loss_of(model, batch(0)).backward()
        optimizer.step()
    # As in a LightningModule, which is restored only after the schedule that it holds.
    model.run = run
    copied = clone(model).run
    for each in (run, copied) if moment == "after its backward" else ():
        each[2].step()
    assert_close(train(*copied), train(*run), atol=0, rtol=0)


@pytest.mark.parametrize("into", ["new objects", "the finished run"])
def test_units_under_a_norm_resume(into):
    def begin(draw):
        model = make_model(draw=draw).insert(1, torch.nn.LayerNorm(10).double())
        optimizer = torch.optim.AdamW(model.parameters(), 0.03)
        units = mg.Units(model, batch(0)[:, :12])
        return model, optimizer, make_schedule("Gradual", model, optimizer, units=units)

    run = begin(0)
    states = saved_at(EVERY + 1, run)
    loss, expected = loss_of(run[0], batch(0)), train(*run)
    run = begin(1) if into == "new objects" else run
    for part, state in zip(run, states, strict=True):
        part.load_state_dict(state)
    assert loss_of(run[0], batch(0)) == loss
    assert_close(train(*run), expected, atol=0, rtol=0)
