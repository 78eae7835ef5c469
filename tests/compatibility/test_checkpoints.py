"""A run that release 0.1.0 saved goes on as if it had never stopped."""

import pytest
import torch

import maskgrad as mg
from tests.compatibility import models
from tests.compatibility.results import (
    DATA,
    assert_as_released,
    optimizer_for,
    snapshot,
    trained_on,
)


def states_of(name):
    return torch.load(DATA / "state_dicts" / f"{name}.pt", weights_only=True)


@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize("weights_from", ["state_dict", "mg.save"])
def test_a_model_and_its_optimizer_resume(name, weights_from):
    build, x = models.MODELS[name]
    model, states = build(), states_of(name)
    if weights_from == "state_dict":
        model.load_state_dict(states["model"])
    else:
        mg.load(model, DATA / "saved" / f"{name}.safetensors")
    optimizer = optimizer_for(model.parameters())
    optimizer.load_state_dict(states["optimizer"])
    assert_as_released(f"state_dicts/{name}", trained_on(model, x, optimizer))


@pytest.mark.parametrize("name", models.SCHEDULES)
@pytest.mark.parametrize("order", ["model optimizer schedule", "schedule optimizer model"])
def test_a_schedule_resumes(name, order):
    model, states = models.scheduled(), states_of(name)
    run = {"model": model, "optimizer": optimizer_for(model.parameters())}
    run["schedule"] = models.SCHEDULES[name](**run)
    for part in order.split():
        run[part].load_state_dict(states[part])
    assert_as_released(f"state_dicts/{name}", trained_on(x=models.X, **run))


def test_a_lightning_checkpoint_resumes():
    from maskgrad.integrations.lightning import MaskCallback
    from tests.compatibility.trainers import fit_with_lightning

    net = models.mlp()
    fit_with_lightning(net, MaskCallback(models.gradual), DATA / "lightning.ckpt")
    assert_as_released("lightning", snapshot(net, models.X))


def test_a_transformers_checkpoint_resumes(tmp_path):
    from maskgrad.integrations.transformers import MaskCallback
    from tests.compatibility.trainers import fit_with_transformers

    callback = MaskCallback(models.SCHEDULES["set"])
    result = fit_with_transformers(tmp_path, callback, DATA / "transformers")
    assert_as_released("transformers", result)
