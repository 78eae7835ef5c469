"""`MaskCallback(only="trainable")`, and packed models in the files of transformers."""

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import maskgrad as mg
from maskgrad.integrations import lightning, transformers
from tests.integrations import lightning_runs
from tests.integrations.runs import outcome, schedule_maker
from tests.integrations.transformers_runs import TOKENS, build, gpt, make_trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated",
)
TABLE = "transformer.wte.weight"


def wide_values():
    return mg.pack(mg.train_only(gpt().bfloat16(), {TABLE: mg.at[-3:]}), dtype=torch.float32)


@pytest.mark.parametrize(
    ("kind", "only"), [("wide", "trainable"), ("rigl", "trainable"), ("wide", None)]
)
def test_the_trainer_resumes_exactly(tmp_path, kind, only):
    def fit(folder, checkpoint=None):
        model = wide_values() if kind == "wide" else build(kind)
        callback = transformers.MaskCallback(schedule_maker(kind, params="*.mlp.*.weight"), only)
        trainer = make_trainer(kind, model, tmp_path / folder, callbacks=[callback])
        trainer.train(checkpoint and str(checkpoint))
        return trainer

    whole, half = fit("whole"), tmp_path / "whole" / "checkpoint-6"
    assert (half / "model.safetensors").exists() == (only is None)
    assert outcome(fit("resumed", half).model) == outcome(whole.model)
    whole.save_model(tmp_path / "final")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert outcome(loaded) == outcome(mg.bake(whole.model))


def test_the_best_model_comes_back(tmp_path):
    model, callback = build("tokens"), transformers.MaskCallback(only="trainable")
    options = {"eval_strategy": "steps", "eval_steps": 6, "load_best_model_at_end": True}
    trainer = make_trainer(
        None, model, tmp_path, callbacks=[callback], greater_is_better=True, **options
    )
    trainer.train()
    mg.load(best := build("tokens"), tmp_path / "checkpoint-6" / transformers.TRAINABLE_FILE)
    assert trainer.state.best_global_step == 6 and outcome(model) == outcome(best)


@pytest.mark.parametrize("kind", ["packed", "rigl"])
def test_lightning_resumes_exactly(tmp_path, kind):
    def fit(epochs, **options):
        module = lightning_runs.build(kind)
        callback = lightning.MaskCallback(schedule_maker(kind), only="trainable")
        trainer = lightning_runs.make_trainer(kind, epochs, callbacks=[callback])
        trainer.fit(module, lightning_runs.batches(), **options)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return outcome(module)

    half, path = fit(2), tmp_path / "2.ckpt"
    assert fit(4, ckpt_path=path, weights_only=True) == fit(4) != half
    assert torch.load(path)["state_dict"] == {}
    lightning.load_masks(module := lightning_runs.build(kind), torch.load(path))
    assert outcome(module) == half


def test_what_only_cannot_do_is_refused():
    for package in (lightning, transformers):
        with pytest.raises(mg.MaskError, match="only: got 'masks'"):
            package.MaskCallback(only="masks")
    callbacks = [WeightAveraging(), lightning.MaskCallback(only="trainable")]
    trainer = lightning_runs.make_trainer(None, 1, callbacks=callbacks)
    with pytest.raises(mg.MaskError, match="weight averaging"):
        trainer.fit(lightning_runs.Regressor(), lightning_runs.batches())


@pytest.mark.parametrize("verb", [mg.prune, mg.freeze])
def test_save_pretrained_writes_the_unpacked_model(tmp_path, verb):
    model = verb(gpt().bfloat16().eval(), {TABLE: mg.at[:, :3], "*.c_fc.weight": mg.at[:2]})
    model.save_pretrained(tmp_path / "plain")
    expected, keys = model(TOKENS).logits, list(mg.pack(model, torch.float32).state_dict())
    model.save_pretrained(tmp_path / "packed")
    assert model.dtype == model.transformer.dtype == torch.bfloat16
    assert list(model.state_dict()) == keys
    files = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "packed"))
    torch.testing.assert_close(*files, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "packed")(TOKENS).logits.equal(expected)
