"""The promises that recipes rest on, at a small size."""

import copy

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.oracle import same_bits


def fit(model, optimizer, x, y):
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def test_packnet_leaves_earlier_tasks_bit_identical():
    model = nn.Sequential(nn.Linear(8, 16, False), nn.Tanh(), nn.Linear(16, 4, False))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    owned = {name: torch.zeros_like(w, dtype=torch.bool) for name, w in model.named_parameters()}
    tasks = []
    for x, y in zip(torch.randn(3, 20, 8), torch.randn(3, 20, 4), strict=True):
        fit(mg.unprune(model, optimizer=optimizer), optimizer, x, y)
        free = {name: ~mask for name, mask in owned.items()}
        kept = mg.select(mg.scores.magnitude(model), 0.5, scope="layer", among=free)
        owned = {name: owned[name] | kept[name] for name in owned}
        fit(mg.prune(model, keep=owned), optimizer, x, y)
        tasks.append((owned, x, mg.freeze(model, where=owned)(x)))
    assert [int(owned["0.weight"].sum()) for owned, *_ in tasks] == [64, 96, 112]
    assert not model(tasks[0][1]).equal(tasks[0][2])
    for owned, x, then in tasks:
        with mg.masked(model, owned):
            assert same_bits(model(x), then)


def test_iterative_synflow_keeps_a_path_where_one_round_cuts_a_layer():
    start = nn.Sequential(
        nn.Linear(40, 40, False), nn.Linear(40, 40, False), nn.Linear(40, 2, False)
    )
    flows = []
    for rounds in (1, 100):
        model = copy.deepcopy(start)
        for k in range(1, rounds + 1):
            scores = mg.scores.synflow(model, torch.empty(40))
            mg.prune(model, keep=mg.select(scores, density=0.01 ** (k / rounds), min_density=0))
        flows.append(bool(model(torch.ones(40)).any()))
    assert flows == [False, True]


@pytest.mark.parametrize("kind", ["Gradual", "SET", "RigL"])
def test_schedules_refuse_a_packed_weight(kind):
    layer = mg.pack(mg.prune(nn.Linear(4, 4), mg.at[0]))
    with pytest.raises(mg.MaskError, match="weight: is packed"):
        getattr(mg.schedules, kind)(layer, torch.optim.SGD(layer.parameters()), 0.5, end=9)
