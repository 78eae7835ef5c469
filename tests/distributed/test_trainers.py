"""Scores, schedules and both trainers on two ranks. The frameworks are imported by the ranks."""

import copy
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import maskgrad as mg
from tests.distributed.ranks import LOOPBACK
from tests.distributed.twins import OPTIMIZERS, Net, loss_of, shard, train, weights_of
from tests.integrations.runs import outcome

WEIGHTS = ["inner.weight", "outer.weight"]


def scheduled(model, kind, group):
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    options = {"end": 5, "every": 2, "params": WEIGHTS, "process_group": group}
    options.update({} if kind == "Gradual" else {"seed": 0})
    schedule = getattr(mg.schedules, kind)(model, optimizer, 0.6, **options)
    for step in range(6):
        train(model, optimizer, [step], split=group is not None)
        schedule.step()
    return weights_of(model), [masks.pruned for masks in mg.masks(model).values()]


def schedule_matches_one_process(kind, wrap):
    model = Net()
    alone = copy.deepcopy(model)
    assert_close(scheduled(wrap(model), kind, dist.group.WORLD), scheduled(alone, kind, None))


@pytest.mark.parametrize(
    ("kind", "wrap"), [("Gradual", DDP), ("SET", DDP), ("RigL", DDP), ("Gradual", shard)]
)
def test_a_schedule_matches_one_process(ranks, kind, wrap):
    ranks.run(schedule_matches_one_process, kind, wrap)


def scores_match_one_process():
    model = Net()

    def masks(group):
        def loss(step):
            return loss_of(model, step, split=group is not None)

        scores = mg.scores.snip(model, loss, range(2), params=WEIGHTS, process_group=group)
        return mg.select(scores, sparsity=0.7)

    assert_close(masks(dist.group.WORLD), masks(None))


def test_scores_match_one_process(ranks):
    ranks.run(scores_match_one_process)


def lightning_resumes(folder):
    from tests.integrations.lightning_runs import batches, build, make_trainer

    def fit(epochs, **resuming):
        module = build("rigl")
        trainer = make_trainer("rigl", epochs, dist.group.WORLD, devices=2, strategy="ddp")
        trainer.fit(module, batches(size=2), **resuming)
        trainer.save_checkpoint(folder / f"{epochs}.ckpt")
        return outcome(module)

    expected, _ = fit(4), fit(2)
    assert fit(4, ckpt_path=folder / "2.ckpt") == expected
    return expected


def transformers_resumes(folder):
    from tests.integrations.transformers_runs import build, make_trainer

    def fit(checkpoint):
        model = build("rigl")
        options = {"process_group": dist.group.WORLD, "ddp_find_unused_parameters": False}
        trainer = make_trainer("rigl", model, folder, ddp_backend="gloo", **options)
        trainer.train(checkpoint)
        assert isinstance(trainer.model_wrapped, DDP)
        return outcome(model)

    expected = fit(None)
    assert fit(str(folder / "checkpoint-6")) == expected
    return expected


def on_loopback(run, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    return run(folder)


@pytest.mark.parametrize("run", [lightning_resumes, transformers_resumes])
def test_a_trainer_resumes_on_two_ranks(ranks, run, tmp_path):
    first, second = ranks.run(on_loopback, run, tmp_path)
    assert first == second


def test_the_example_runs_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "distributed.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(port), str(example)]
    result = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, **LOOPBACK}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("frozen elements moved: 0, pruned elements revived: 0") == 2
