"""The probes of torch's internals: they pass on this torch, and raise when torch differs."""

import pytest
import torch

import maskgrad as mg
from maskgrad._torch import autograd, checked_once, compiler, modules, optimizers, shared

PROBES = [
    (autograd._check_gradient_hooks, autograd, "set_gradient_hooks"),
    (autograd._check_checkpoints, autograd, "running_calls"),
    (modules._check_functional_call, modules, "running_calls"),
    (compiler._check_compiled_code, compiler, "make_compiled_code_notice_hooks"),
]


@pytest.mark.parametrize(("check", "module", "mechanism"), PROBES)
def test_a_probe_passes_only_with_its_mechanism(check, module, mechanism, monkeypatch):
    check()
    torch.compiler.reset()
    assert check.__wrapped__()
    torch.compiler.reset()
    monkeypatch.setattr(module, mechanism, lambda *_: iter(()))
    assert not check.__wrapped__()


@pytest.mark.parametrize("probe", [lambda: False, lambda: 1 / 0])
def test_a_failed_probe_says_what_is_lost(probe):
    check = checked_once("something is lost")(probe)
    for _ in range(2):
        with pytest.raises(mg.MaskError, match="so something is lost"):
            check()
    check = checked_once("time is lost", only_speed=True)(probe)
    with pytest.warns(mg.MaskWarning, match="so time is lost"):
        check()
    assert not check()


def test_a_step_that_the_stack_does_not_show_is_refused(monkeypatch):
    weight = mg.freeze(torch.ones(2, requires_grad=True), mg.at[0])
    monkeypatch.setattr(optimizers, "running_calls", lambda *_: iter(()))
    with pytest.raises(mg.MaskError, match="may let frozen elements move"):
        torch.optim.SGD([weight]).step()


def test_a_function_that_is_looked_for_on_the_stack_must_exist():
    assert not list(shared.running_calls("torch.optim.optimizer", "wrapper"))
    with pytest.raises(mg.MaskError, match=r"torch\.optim\.optimizer\.renamed goes unnoticed"):
        list(shared.running_calls("torch.optim.optimizer", "renamed"))
