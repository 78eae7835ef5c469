"""A run that a release saved goes on as if it had never stopped."""

import pytest
import torch

import maskgrad as mg
from tests.compatibility import models
from tests.compatibility.results import (
    DATA,
    RELEASES,
    assert_as_released,
    optimizer_for,
    snapshot,
    stored,
    trained_on,
)


def states_of(release, name):
    return torch.load(DATA / release / "state_dicts" / f"{name}.pt", weights_only=True)


@pytest.mark.parametrize(("release", "name"), stored("saved"))
@pytest.mark.parametrize("weights_from", ["state_dict", "mg.save"])
def test_a_model_and_its_optimizer_resume(release, name, weights_from):
    build, x = models.MODELS[name]
    model, states = build(), states_of(release, name)
    if weights_from == "state_dict":
        model.load_state_dict(states["model"])
    else:
        mg.load(model, DATA / release / "saved" / f"{name}.safetensors")
    optimizer = optimizer_for(model.parameters())
    optimizer.load_state_dict(states["optimizer"])
    assert_as_released(release, f"state_dicts/{name}", trained_on(model, x, optimizer))


@pytest.mark.parametrize(
    ("release", "name"), [s for s in stored("state_dicts") if s[1] in models.RUNS]
)
@pytest.mark.parametrize("order", ["model optimizer schedule", "schedule optimizer model"])
def test_a_schedule_resumes(release, name, order):
    build, make = models.RUNS[name]
    model, states = build(), states_of(release, name)
    run = {"model": model, "optimizer": optimizer_for(model.parameters())}
    run["schedule"] = make(**run)
    for part in order.split():
        run[part].load_state_dict(states[part])
    assert_as_released(release, f"state_dicts/{name}", trained_on(x=models.X, **run))


def test_a_file_cuts_a_full_size_model():
    model = models.mlp()
    mg.load(model, DATA / "0.2" / "saved" / "shrunk.safetensors")
    optimizer = optimizer_for(model.parameters())
    optimizer.load_state_dict(states_of("0.2", "shrunk")["optimizer"])
    assert_as_released("0.2", "state_dicts/shrunk", trained_on(model, models.X, optimizer))


def test_a_task_and_its_masks_go_onto_their_base():
    task, masked = models.mlp(), models.mlp()
    task.load_state_dict(torch.load(DATA / "0.2" / "base.pt"))
    mg.load(task, DATA / "0.2" / "trainable.safetensors")
    masked.load_state_dict(dict(task.state_dict()))
    mg.load(masked, DATA / "0.2" / "masks.safetensors")
    for model in (task, masked):
        assert_as_released("0.2", "task", snapshot(model, models.X))


@pytest.mark.parametrize("release", RELEASES)
def test_a_lightning_checkpoint_resumes(release):
    from maskgrad.integrations.lightning import MaskCallback
    from tests.compatibility.trainers import fit_with_lightning

    net = models.mlp()
    fit_with_lightning(net, MaskCallback(models.gradual), DATA / release / "lightning.ckpt")
    assert_as_released(release, "lightning", snapshot(net, models.X))


@pytest.mark.parametrize("release", RELEASES)
def test_a_transformers_checkpoint_resumes(release, tmp_path):
    from maskgrad.integrations.transformers import MaskCallback
    from tests.compatibility.trainers import fit_with_transformers

    callback = MaskCallback(models.SCHEDULES["set"])
    result = fit_with_transformers(tmp_path, callback, DATA / release / "transformers")
    assert_as_released(release, "transformers", result)
