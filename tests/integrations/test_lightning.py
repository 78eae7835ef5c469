import importlib
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger

import maskgrad as mg
from maskgrad.integrations.lightning import MaskCallback, load_masks
from tests.integrations.lightning_runs import Regressor, batches, build, make_trainer, rewiring
from tests.integrations.runs import STEPS, outcome, schedule_maker

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated",
)


def resume(kind, path):
    module = build(kind, seed=1)
    make_trainer(kind, epochs=4).fit(module, batches(), ckpt_path=path, weights_only=True)
    return outcome(module)


def stopped(kind, path, **options):
    module, trainer = build(kind), make_trainer(kind, epochs=2, **options)
    trainer.fit(module, batches())
    trainer.save_checkpoint(path)
    return module, trainer


@pytest.mark.parametrize("kind", ["gradual", "rigl", "sparse", "masked", "packed", "gated"])
def test_a_run_resumed_in_a_new_process_equals_the_uninterrupted_one(elsewhere, tmp_path, kind):
    module, trainer = build(kind), make_trainer(kind, epochs=4)
    trainer.fit(module, batches())
    assert outcome(stopped(kind, tmp_path / "half.ckpt")[0]) != outcome(module)
    assert elsewhere(resume, kind, tmp_path / "half.ckpt") == outcome(module)
    if kind == "gradual":
        assert trainer.callbacks[0].schedule.steps == STEPS
        assert mg.summary(module).pruned == 0.875 * (8 * 16 + 16 * 2)


def test_held_elements_stay_and_density_is_logged(tmp_path):
    module = build("masked")
    before, held = module.net[0].weight.detach().clone(), ~mg.trainable(module.net[0].weight)
    logger = CSVLogger(tmp_path)
    make_trainer("masked", 1, logger=logger, log_every_n_steps=1).fit(module, batches())
    assert module.net[0].weight.eq(before).equal(held)
    with open(logger.experiment.metrics_file_path) as file:
        logged = [float(line.split(",")[0]) for line in list(file)[1:]]
    assert logged == pytest.approx([1 - int((before == 0).sum()) / 178] * 3)


def test_a_second_fit_continues_the_schedule(tmp_path):
    module, trainer = stopped("gradual", tmp_path / "half.ckpt")
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, batches())
    assert trainer.callbacks[0].schedule.steps == STEPS


def test_an_earlier_checkpoint_brings_back_weights_that_were_pruned_since(tmp_path):
    module, trainer = stopped("gradual", tmp_path / "half.ckpt")
    earlier = outcome(module)
    mg.prune(module, {"net.0.weight": True})
    trainer.fit(module, batches(), ckpt_path=tmp_path / "half.ckpt")
    assert outcome(module) == earlier


def test_masks_for_load_from_checkpoint(tmp_path):
    module, _ = stopped("gradual", tmp_path / "half.ckpt")
    loaded = Regressor.load_from_checkpoint(tmp_path / "half.ckpt")
    load_masks(loaded, torch.load(tmp_path / "half.ckpt"))
    assert outcome(loaded) == outcome(module)
    with pytest.raises(mg.MaskError, match="has no masks"):
        load_masks(loaded, {"state_dict": {}})


def test_a_schedule_starts_on_a_checkpoint_from_without_the_callback(tmp_path):
    stopped("plain", tmp_path / "half.ckpt", callbacks=[])
    module, trainer = build("gradual"), make_trainer("gradual", epochs=4)
    with pytest.warns(mg.MaskWarning, match="has no schedule"):
        trainer.fit(module, batches(), ckpt_path=tmp_path / "half.ckpt")
    assert trainer.callbacks[0].schedule.steps == STEPS // 2


def test_a_checkpoint_of_only_the_weights_has_the_masks(tmp_path):
    module, trainer = stopped("masked", tmp_path / "half.ckpt")
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    loaded = Regressor.load_from_checkpoint(tmp_path / "weights.ckpt")
    load_masks(loaded, torch.load(tmp_path / "weights.ckpt"))
    assert outcome(loaded) == outcome(module)


def test_a_shrunk_run_resumes_from_a_full_size_module(tmp_path):
    def fit(epochs):
        module, trainer = build("plain"), make_trainer("plain", epochs)
        mg.shrink(mg.prune(module.net, {"2.weight": mg.at[:, :6]}), torch.ones(1, 8))
        trainer.fit(module, batches())
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return outcome(module)

    assert fit(2) != fit(4) == resume("plain", tmp_path / "2.ckpt")


def test_what_is_no_schedule_is_refused():
    module = Regressor()
    with pytest.raises(mg.MaskError, match="expected a function"):
        MaskCallback(mg.schedules.Gradual(module, None, 0.5, end=10))
    with pytest.raises(mg.MaskError, match="returned None"):
        make_trainer("plain", 1, callbacks=[MaskCallback(lambda *_: None)]).fit(module, batches())


@pytest.mark.parametrize(
    ("extra", "package"), [("lightning", "lightning.pytorch"), ("transformers", "transformers")]
)
def test_a_missing_package_names_its_extra(monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setitem(sys.modules, "accelerate.optimizer", None)
    monkeypatch.delitem(sys.modules, f"maskgrad.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"maskgrad\[{extra}\]"):
        importlib.import_module(f"maskgrad.integrations.{extra}")


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("kind", ["gradual", "sparse"])
def test_weight_averaging_follows_the_schedule_and_resumes(kind, is_first, tmp_path):
    def run(folder, **options):
        callbacks = [WeightAveraging(), MaskCallback(make)][:: 1 if is_first else -1]
        callbacks.append(ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1))
        module = build(kind)
        trainer = make_trainer(kind, 4, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(module, batches(), **options)
        return dict(module.state_dict())

    make = rewiring if kind == "sparse" else schedule_maker(kind)
    final = run("whole")
    assert kind == "sparse" or final["net.0.weight"].count_nonzero() < 32
    torch.testing.assert_close(torch.load(tmp_path / "whole/epoch=3.ckpt")["state_dict"], final)
    torch.testing.assert_close(run("resumed", ckpt_path=tmp_path / "whole/epoch=1.ckpt"), final)
