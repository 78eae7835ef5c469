"""The examples on digits, with a quarter of the training data. Chance is 10%."""

from pathlib import Path

import pytest
import torch

import maskgrad as mg
from examples.digits import load


@pytest.fixture(scope="module")
def few():
    (images, labels), (held_images, held_labels) = load()
    return (images[:1000], labels[:1000]), (held_images[:500], held_labels[:500])


@pytest.fixture(autouse=True)
def few_digits(example, few, monkeypatch):
    monkeypatch.setattr(example("digits"), "load", lambda: few)


def test_the_demo_holds_what_a_gradient_hook_lets_move(example):
    rows = example("demo").main(dense_epochs=3, epochs=2, width=16)
    for title in ("90% pruned, mg.prune", "New task, mg.train_only"):
        assert rows[title][1].startswith("0 of ")
    for title in ("90% pruned, gradient hook", "New task, gradient hook"):
        assert not rows[title][1].startswith("0 of ")
    accuracy = {title: row[0] for title, row in rows.items()}
    assert accuracy["90% pruned, mg.SparseLinear"] == accuracy["90% pruned, mg.prune"] > 60
    assert accuracy["New task, mg.train_only"] > accuracy["New task, before adapting"] + 20


def test_rigl_learns_with_a_tenth_of_the_inner_weights(example, few):
    dense, sparse = example("rigl_cnn").main(epochs=4, width=32)
    assert min(example("digits").accuracy(model, few[1]) for model in (dense, sparse)) > 70
    pruned = [masks.pruned.float().mean().item() for masks in mg.masks(sparse).values()]
    assert pruned == pytest.approx([0.9] * 3, abs=1e-3)


def test_snip_beats_a_random_mask(example):
    accuracies = example("snip").main(epochs=6)
    assert accuracies["SNIP"] > accuracies["random"] + 20


def test_synflow_keeps_every_layer_only_with_many_rounds(example):
    (once, chance), (often, accuracy) = example("synflow").main(most_rounds=20, epochs=6)
    assert min(once) == 0 < min(often)
    assert sum(once) == sum(often) == 1331
    assert accuracy > chance + 10


def test_a_lottery_ticket_is_rewound_under_its_mask(example):
    model, results = example("lottery_ticket").main(rounds=6, epochs=1)
    torch.manual_seed(0)
    initial, masks = example("digits").lenet().state_dict(), mg.masks(model)
    for name, (_, pruned) in masks.items():
        assert model.get_parameter(name).equal(initial[name].masked_fill(pruned, 0))
    kept = torch.cat([~pruned.flatten() for _, pruned in masks.values()])
    assert kept.float().mean().item() == pytest.approx(0.8**6, abs=1e-4)
    ticket, control = results[-1]
    assert ticket > control


def test_packnet_learns_three_tasks_and_forgets_none(example):
    accuracies, same = zip(*example("packnet").main(), strict=True)
    assert same == (True, True, True)
    assert min(accuracies) > 0.75


def test_l0_gates_trade_weights_for_the_penalty(example):
    results = example("l0_gates").main(strengths=(0, 3e-5), epochs=18)
    (_, all_weights), (accuracy, left) = results.values()
    assert all_weights == 100
    assert left < 60
    assert accuracy > 70
    assert Path("outputs/l0_gates.png").exists()


def test_a_supermask_learns_without_changing_a_weight(example):
    accuracies, unchanged = example("supermask").main(epochs=3)
    assert unchanged
    assert accuracies[0] < 25 < 60 < accuracies[-1]


def test_generated_masks_tell_the_tasks_apart(example):
    table = example("mask_generator").main(epochs=4)
    assert table.argmax(0).tolist() == [0, 1, 2, 3]
    assert table.diagonal().mean() > 45
