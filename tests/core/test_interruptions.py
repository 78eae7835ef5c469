"""Ctrl-C in steps and calls, and steps that overlap."""

import copy
import itertools
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.interrupts import at_call, at_operation, default_handler, interrupted
from tests.oracle import loss_of, same_bits
from tests.tables import OPTIMIZERS

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
FROZEN, PRUNED = torch.eye(4).bool(), torch.eye(4).bool().flip(0)
HELD = FROZEN | PRUNED
STEPPING = [name for name in OPTIMIZERS if not name.startswith(("SparseAdam", "LBFGS"))]


def held_layer():
    torch.manual_seed(0)
    return mg.prune(mg.freeze(nn.Linear(4, 4, bias=False), FROZEN), PRUNED)


def cut_steps(make_optimizer=OPTIMIZERS["SGD"], every=1):
    """A layer and its optimizer, stopped at each operation of a step, and the weight before."""
    for number in itertools.count(0, every):
        layer = held_layer()
        optimizer, old = make_optimizer(layer.parameters()), layer.weight.detach().clone()
        loss_of(layer, X).backward()
        if not interrupted(at_operation, number, optimizer.step):
            assert number
            return
        yield layer, optimizer, old


@pytest.mark.parametrize("name", STEPPING)
@pytest.mark.filterwarnings("ignore:.*a step was interrupted")  # RMSprop moves them far.
def test_held_elements_are_back_by_the_next_forward(name):
    for layer, _, old in cut_steps(OPTIMIZERS[name], every=3):
        layer(X)
        assert same_bits(layer.weight[HELD], old[HELD])
        assert (layer.weight - old).abs().max() < 0.5


def test_a_trainable_element_is_old_or_new():
    *_, (last, _, _) = cut_steps()
    for layer, _, old in cut_steps():
        assert ((layer.weight == old) | (layer.weight == last.weight))[~HELD].all()


NEXT_USES = {
    "step": lambda layer, optimizer: (optimizer.step(), layer.weight)[1],
    "new optimizer": lambda layer, _: (torch.optim.SGD([layer.weight]).step(), layer.weight)[1],
    "state_dict": lambda layer, _: layer.state_dict()["weight"],
    "copy": lambda layer, _: copy.deepcopy(layer).weight,
    "cast": lambda layer, _: layer.double().state_dict()["weight"].float(),
    "unfreeze": lambda layer, _: mg.unfreeze(layer).weight,
    "pack": lambda layer, _: mg.pack(layer).weight,
}


@pytest.mark.parametrize("use", NEXT_USES)
def test_they_are_back_for_any_other_use(use):
    for layer, optimizer, old in cut_steps():
        assert same_bits(NEXT_USES[use](layer, optimizer)[HELD], old[HELD])


def test_weights_that_are_loaded_meanwhile_stay():
    for layer, optimizer, old in cut_steps():
        new = (old + 1e-3).masked_fill(PRUNED, 0)
        layer.load_state_dict({"weight": new})
        optimizer.step()
        assert same_bits(layer.weight[HELD], new[HELD])


def test_a_direct_write_meanwhile_is_undone_with_a_warning():
    layer, _, old = next(cut for cut in cut_steps() if not cut[0].weight.equal(cut[2]))
    layer.weight.data[FROZEN] += 1
    with pytest.warns(mg.MaskWarning, match="write again"):
        layer(X)
    assert same_bits(layer.weight[HELD], old[HELD])


def gated(model):
    mg.add_gates(model, mg.gates.TopK)
    return model


@pytest.mark.parametrize(
    ("prepare", "call"),
    [
        (nn.Module.train, lambda model, _: mg.prune(model, {"*": mg.at[0]})),
        (nn.Module.train, lambda model, _: mg.freeze(model, {"*": FROZEN}, value=2.0)),
        (nn.Module.train, lambda model, _: mg.pack(model)),
        (nn.Module.train, mg.load),
        (mg.pack, lambda model, _: mg.unpack(model)),
        (mg.pack, lambda model, _: mg.bake(model)),
        (gated, lambda model, _: mg.bake(model)),
        (gated, lambda model, _: mg.remove_gates(model)),
    ],
)
def test_an_interrupted_call_is_whole_or_undone(prepare, call, tmp_path):
    def described(model):
        tables = (mg.masks(model), model.state_dict(), dict(model.named_buffers()))
        return repr(tables), [p.requires_grad for p in model.parameters()]

    start, path = prepare(nn.Sequential(held_layer(), held_layer())), tmp_path / "other"
    mg.save(mg.prune(nn.Sequential(*(nn.Linear(4, 4, False) for _ in start)), {"*": FROZEN}), path)
    whole = copy.deepcopy(start)
    call(whole, path)
    for number in itertools.count(0, 11):
        model = copy.deepcopy(start)
        if not interrupted(at_call, number, lambda model=model: call(model, path)):
            break
        assert described(model) in (described(start), described(whole)), number
    assert number > 20


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot signal its own process")
def test_real_signals_during_training_lose_nothing():
    frozen = torch.rand(256, 256) < 0.5
    layer, x = mg.freeze(nn.Linear(256, 256, bias=False), frozen), torch.randn(1, 256)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4, weight_decay=0.1)
    old = layer.weight.detach().clone()
    layer(x).sum().backward()
    optimizer.step()
    with default_handler():
        for delay in torch.rand(200).tolist():
            sender = threading.Timer(delay / 500, os.kill, (os.getpid(), signal.SIGINT))
            start = layer.weight.detach().clone()
            with pytest.raises(KeyboardInterrupt):
                sender.start()
                for _ in range(100):
                    optimizer.step()
                time.sleep(30)
            # A signal inside a `no_grad` block's own exit leaves the mode off.
            torch.set_grad_enabled(True)
            layer(x)
            assert same_bits(layer.weight[frozen], old[frozen])
            assert (layer.weight - start).abs().max() < 0.1


def test_a_second_thread_steps_inside_the_first():
    for number in itertools.count():
        layer = held_layer()
        old = layer.weight.detach().clone()
        layer(X).sum().backward()
        first, second = (torch.optim.SGD([layer.weight], 0.01, weight_decay=0.5) for _ in range(2))
        other = threading.Thread(target=second.step)
        with at_operation(number, lambda other=other: (other.start(), other.join())):
            first.step()
        if other.ident is None:
            break
        assert same_bits(layer.weight[HELD], old[HELD])
        assert (layer.weight - old).abs().max() < 0.5
    assert number


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_hogwild_processes_leave_frozen_elements():
    layer = held_layer().share_memory()
    old = layer.weight.detach().clone()
    layer.weight.grad = torch.zeros(4, 4)

    def work():
        torch.set_num_threads(1)
        optimizer = torch.optim.SGD([layer.weight], lr=1e-3, weight_decay=0.1)
        for _ in range(2000):
            optimizer.step()

    torch.optim.SGD([layer.weight])  # Imports the compiler once, and not in each worker.
    workers = [torch.multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert same_bits(layer.weight[HELD], old[HELD])
    assert (layer.weight / old)[~HELD].sub(0.75).abs().max() < 0.1
