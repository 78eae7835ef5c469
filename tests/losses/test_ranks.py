"""Two real processes under DDP, against one process that sees the whole batch."""

import datetime
import os
import sys
from pathlib import Path
from subprocess import Popen

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import maskgrad as mg

# Valid tokens by rank and micro-batch.
SCENARIOS = {
    "2 and 20": [[2], [20]],
    "one rank has no label": [[0], [9]],
    "no rank has a label": [[0], [0]],
    "accumulated": [[0, 0], [2, 20]],
    "learned weights": [[5], [14]],
    "compiled": [[0], [9]],
}


def build(scenario):
    torch.manual_seed(0)
    counts = torch.tensor(SCENARIOS[scenario])
    keep = torch.arange(24) < counts[..., None]
    labels = torch.randint(5, keep.shape).masked_fill(~keep, 999)
    return nn.Linear(4, 5), torch.randn(*keep.shape, 4), labels, keep


def step(scenario, rank):
    model, *batch = build(scenario)
    wrapped = nn.parallel.DistributedDataParallel(model)
    inputs, labels, keep = (tensor[rank] for tensor in batch)

    def criterion(logits, labels, keep, total):
        weight = logits[:, 0].sigmoid() if scenario == "learned weights" else None
        options = {"weight": weight, "total": total, "process_group": dist.group.WORLD}
        return mg.masked_loss(F.cross_entropy, logits, labels, keep=keep, **options)

    if scenario == "compiled":
        criterion = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    total, value = keep.sum() if len(keep) > 1 else None, 0
    for micro in range(len(keep)):
        loss = criterion(wrapped(inputs[micro]), labels[micro], keep[micro], total)
        loss.backward()
        value += loss.detach()
    return value, model.weight.grad


def run_rank(rank, folder):
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), 2),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(minutes=5),
    )
    torch.save({name: step(name, rank) for name in SCENARIOS}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [Popen([sys.executable, __file__, rank, folder], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks_match_one_process(results, scenario):
    model, inputs, labels, keep = build(scenario)
    logits = model(inputs[keep])
    weight = logits[:, 0].sigmoid() if scenario == "learned weights" else torch.ones(len(logits))
    expected = (F.cross_entropy(logits, labels[keep], reduction="none") * weight).sum()
    expected = expected / weight.sum() if keep.any() else expected
    expected.backward()
    values, gradients = zip(*[result[scenario] for result in results], strict=True)
    assert_close(sum(values) / 2, expected.detach())
    assert_close(gradients, (model.weight.grad,) * 2)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
