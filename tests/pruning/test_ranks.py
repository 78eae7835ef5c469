"""Two real processes, against one that sees all the data."""

import datetime
import itertools
import math
import os
import sys
from pathlib import Path
from subprocess import Popen

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import maskgrad as mg
from tests.pruning.training import (
    EVERY,
    batch,
    loss_of,
    make_model,
    make_schedule,
    start,
    train,
    weights_of,
)

SCHEDULES = list(itertools.product(["Gradual", "SET", "RigL"], [False, True]))
SHARDED_METHODS = ["magnitude", "random", "wanda"]
METHODS = [*SHARDED_METHODS, "synflow", "snip", "grasp", "fisher"]


def normalised_model():
    return make_model().insert(1, nn.BatchNorm1d(10).double())


def scores_of(method, model, batches, **options):
    arguments = {"magnitude": (), "random": (), "synflow": (batch(0)[:2, :12],)}
    with_data = (lambda rows: loss_of(model, rows), batches)
    return list(
        getattr(mg.scores, method)(model, *arguments.get(method, with_data), **options).values()
    )


def error_of(function):
    try:
        function()
    except mg.MaskError as error:
        return str(error)


def sharded(model):
    for module in (model[0], model[2], model):
        fully_shard(module)
    return model


def work(rank):
    results, half = {}, slice(4 * rank, 4 * rank + 4)

    def replicated(model):
        torch.manual_seed(rank + 1)
        return DistributedDataParallel(model)

    for kind, is_sparse in SCHEDULES:
        run = start(kind, is_sparse, wrap=replicated)
        results[kind, is_sparse] = train(*run, pieces=2, part=half), run[2].state_dict()

    inner = make_model()
    wrapper, optimizer = replicated(inner), torch.optim.AdamW(inner.parameters(), 0.03)
    schedule = make_schedule("RigL", inner, optimizer, process_group=dist.group.WORLD)
    results["given group"] = train(wrapper, optimizer, schedule, part=half)

    model, _, schedule = start("RigL", True, wrap=replicated, every=1)
    (loss_of(model, batch(0)) * (math.inf if rank else 1)).backward()
    schedule.step()
    results["overflow"] = schedule.postponed

    # The ranks have one batch and two.
    batches = [batch(step) for step in ([0], [1, 2])[rank]]
    for method in METHODS:
        results[method, "given"] = scores_of(
            method, replicated(normalised_model()).module, batches, process_group=dist.group.WORLD
        )
        model = replicated(normalised_model())
        results[method, "found"] = scores_of(method, model, batches)
        loss_of(model, batches[0]).backward()
        results[method, "gradient"] = model.module[0].weight.grad

    results["other patterns"] = error_of(
        lambda: start("SET", True, draw=rank, process_group=dist.group.WORLD)
    )
    for kind in ("Gradual", "SET"):
        run = start(kind, wrap=sharded, **({"seed": 1} if kind == "SET" else {}))
        train(*run, until=EVERY, part=half)
        run[2].load_state_dict(run[2].state_dict())
        results["sharded", kind] = [weight.full_tensor() for weight in train(*run, part=half)]
    for method in SHARDED_METHODS:
        results["sharded", method] = scores_of(method, sharded(make_model()), [batch(rank)])
    results["refused"] = [
        error_of(lambda: start("RigL", wrap=sharded)),
        error_of(lambda: scores_of("snip", sharded(make_model()), batches)),
        error_of(lambda: scores_of("synflow", sharded(make_model()), batches)),
    ]
    return results


def run_rank(rank, folder):
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.pruning.test_ranks"], Path(__file__).parents[2]
    processes = [Popen([*command, rank, folder], env=environment, cwd=root) for rank in "01"]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


def seeded_like_rank_zero(model):
    torch.manual_seed(1)
    return model


@pytest.mark.parametrize(("kind", "is_sparse"), SCHEDULES)
def test_schedules_under_ddp_match_one_process(ranks, kind, is_sparse):
    run = start(kind, is_sparse, wrap=seeded_like_rank_zero)
    expected = train(*run)
    for results in ranks:
        weights, state = results[kind, is_sparse]
        assert_close(weights, expected)
        # A checkpoint from under DDP fits the bare model.
        run[2].load_state_dict(state)
        assert_close(weights_of(run[0]), expected)


def test_a_schedule_on_the_inner_model_takes_the_group(ranks):
    expected = train(*start("RigL", wrap=seeded_like_rank_zero))
    assert_close([results["given group"] for results in ranks], [expected] * 2)


def test_an_overflow_on_one_rank_postpones_the_update_on_both(ranks):
    assert [results["overflow"] for results in ranks] == [1, 1]


@pytest.mark.parametrize("method", METHODS)
def test_scores_match_one_process_and_ddp_goes_on(ranks, method):
    model = seeded_like_rank_zero(normalised_model())
    expected = scores_of(method, model, [batch(step) for step in range(3)])
    ((loss_of(model, batch(0)) + loss_of(model, batch(1))) / 2).backward()
    for results in ranks:
        assert_close([results[method, "given"], results[method, "found"]], [expected] * 2)
        assert_close(results[method, "gradient"], model[0].weight.grad)


def test_ranks_with_other_patterns_are_refused(ranks):
    assert all("ranks passed different masks" in results["other patterns"] for results in ranks)


@pytest.mark.parametrize("kind", ["Gradual", "SET"])
def test_schedules_under_fsdp2_match_one_process(ranks, kind):
    expected = train(*start(kind, **({"seed": 1} if kind == "SET" else {})))
    assert_close([results["sharded", kind] for results in ranks], [expected] * 2)


@pytest.mark.parametrize("method", SHARDED_METHODS)
def test_scores_under_fsdp2_match_one_process(ranks, method):
    expected = scores_of(method, make_model(), [batch(0), batch(1)])
    assert_close([results["sharded", method] for results in ranks], [expected] * 2)


def test_what_needs_whole_gradients_refuses_fsdp2(ranks):
    assert all("is sharded" in error for results in ranks for error in results["refused"])


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
