"""`compress` and `recover` with `device=`, and for a model that lives there."""

import copy
import os

import pytest
import torch

import maskgrad as mg
from tests.compression import models
from tests.compression.models import error, with_copy

pytestmark = pytest.mark.skipif("MASKGRAD_TEST_DEVICE" not in os.environ, reason="needs a device")


@pytest.mark.parametrize("how", ["shrink", "sparse"])
def test_the_stages_run_there_and_the_model_stays(device, how):
    model, original, inputs, tests = with_copy(models.perceptron)
    twin, trained_on = copy.deepcopy(model), set()

    def note(_, arguments):
        if torch.is_grad_enabled():
            trained_on.add(arguments[0].device)

    with model.register_forward_pre_hook(note):
        mg.compress(model, inputs[:8], keep_macs=0.4, how=how, steps=5, device=device)
    mg.compress(twin, inputs[:8], keep_macs=0.4, how=how, steps=5)
    assert trained_on == {device} and all(p.is_cpu for p in model.parameters())
    assert error(model, original, tests) < 1.5 * error(twin, original, tests)


def test_a_model_on_the_device_takes_inputs_from_the_cpu(device):
    model, original, inputs, tests = with_copy(models.bert)
    report = mg.compress(model.to(device), inputs[:6], keep_macs=0.7, steps=2)
    assert all(p.device == device for p in model.parameters())
    assert error(model.cpu(), original, tests) < 2 * report.error < 1


def test_recover(device):
    model, original, inputs, tests = with_copy(models.perceptron)
    before = error(mg.prune(model, {"2.weight": mg.at[:, :32]}), original, tests)
    mg.recover(model, original, inputs, steps=20, device=device)
    assert error(model, original, tests) < before
