import pickle
import shutil

import pytest
import torch
from transformers import TrainerCallback

import maskgrad as mg
from maskgrad.integrations.peft import mask_adapters
from maskgrad.integrations.transformers import MaskCallback
from tests.integrations.runs import STEPS, outcome
from tests.integrations.transformers_runs import TOKENS, WEIGHT, build, gpt, make_trainer, with_lora


def resume(kind, folder, checkpoint):
    model = build(kind, seed=1)
    make_trainer(kind, model, folder).train(resume_from_checkpoint=checkpoint)
    return outcome(model)


@pytest.mark.parametrize("kind", ["gradual", "rigl", "masked", "packed", "gated", "lora", "tokens"])
def test_a_run_resumed_in_a_new_process_equals_the_uninterrupted_one(elsewhere, tmp_path, kind):
    model = build(kind)
    before = outcome(model)
    make_trainer(kind, model, tmp_path / "first").train()
    assert outcome(model) != before
    moved = shutil.move(tmp_path / "first" / "checkpoint-6", tmp_path / "moved")
    assert elsewhere(resume, kind, tmp_path / "second", str(moved)) == outcome(model)


def test_a_callback_that_is_added_late_saves_but_cannot_resume(tmp_path):
    def trainer_for(model):
        trainer = make_trainer("masked", model, tmp_path, callbacks=[])
        trainer.add_callback(MaskCallback)
        return trainer

    model = build("masked")
    trainer_for(model).train()
    shutil.rmtree(tmp_path / f"checkpoint-{STEPS}")
    with pytest.raises(mg.MaskError, match=r"Trainer\(callbacks=\)"):
        trainer_for(build("masked")).train(resume_from_checkpoint=True)
    assert resume("masked", tmp_path, True) == outcome(model)


def test_held_elements_stay_without_any_callback(tmp_path):
    model = build("masked")
    weight, table = model.get_parameter(WEIGHT), model.transformer.wte.weight
    before = weight.detach().clone(), table.detach().clone()
    # Under its name in newer releases of transformers, or in older ones.
    (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )()
    make_trainer("masked", model, tmp_path, callbacks=[], bf16=True, save_steps=STEPS).train()
    assert weight.ne(before[0]).equal(mg.trainable(weight))
    assert table.ne(before[1]).any(1).tolist() == [False] * 17 + [True] * 3
    trained = outcome(model)
    make_trainer("masked", model, tmp_path).train(resume_from_checkpoint=True)
    assert outcome(model) == trained


class Witness(TrainerCallback):
    """Comes before the MaskCallback, as TensorBoard's reporter does."""

    def __init__(self):
        self.densities, self.saved = [], {}

    def on_log(self, args, state, control, logs, **_):
        self.densities += [logs["density"]] if "loss" in logs else []

    def on_save(self, args, state, control, model, **_):
        self.saved[state.global_step] = outcome(model)


def test_density_is_reported_and_the_best_model_comes_with_its_own_masks(tmp_path):
    model, witness = build("gradual"), Witness()
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    trainer = make_trainer(
        "gradual", model, tmp_path, **options, load_best_model_at_end=True, greater_is_better=True
    )
    trainer.callback_handler.callbacks.insert(0, witness)
    trainer.train()
    assert trainer.state.best_global_step < 10
    assert outcome(model) == witness.saved[trainer.state.best_global_step]
    total = sum(parameter.numel() for parameter in model.parameters())
    assert witness.densities[-1] == pytest.approx(1 - 0.875 * 2 * 8 * 32 / total)
    assert witness.densities == [e["density"] for e in trainer.state.log_history if "loss" in e]
    assert torch.tensor(witness.densities).diff().le(0).all()


def test_a_removed_callback_no_longer_acts(tmp_path):
    model = build("masked")
    trainer = make_trainer("masked", model, tmp_path, callbacks=[MaskCallback(only="trainable")])
    trainer.remove_callback(MaskCallback)
    trainer.train()
    files = {path.name for path in (tmp_path / f"checkpoint-{STEPS}").iterdir()}
    assert "model.safetensors" in files
    assert not any(name.startswith("maskgrad") for name in files)


def test_the_callback_does_not_hold_its_trainer(tmp_path):
    callback = MaskCallback()
    make_trainer("masked", build("masked"), tmp_path, callbacks=[callback]).train()
    assert len(pickle.dumps(callback)) < 500


def test_a_shrunk_run_resumes_from_a_full_size_model(tmp_path):
    model = mg.prune(gpt(), {"*.mlp.c_proj.weight": mg.at[:12]})
    mg.freeze(mg.shrink(model, TOKENS), {WEIGHT: mg.at[0]})
    make_trainer(None, model, tmp_path).train()
    assert model.get_parameter(WEIGHT).shape == (8, 20)
    assert resume("plain", tmp_path, str(tmp_path / "checkpoint-6")) == outcome(model)


def test_a_masked_adapter_resumes(tmp_path):
    def fit(folder, checkpoint=None):
        model = mask_adapters(with_lora(mg.prune(gpt(), {WEIGHT: mg.at[::2]})))
        make_trainer(None, model, tmp_path / folder).train(checkpoint)
        return model.eval()

    whole, resumed = fit("whole"), fit("resumed", str(tmp_path / "whole" / "checkpoint-6"))
    assert outcome(resumed) == outcome(whole)
    assert resumed(TOKENS).logits.equal(whole(TOKENS).logits)


def test_a_task_does_not_resume_on_another_base(tmp_path):
    def trainer_for(model):
        return make_trainer(None, model, tmp_path, callbacks=[MaskCallback(only="trainable")])

    trainer_for(build("tokens")).train()
    other = build("tokens")
    other.get_parameter(WEIGHT).data += 1
    before = outcome(other)
    with pytest.raises(mg.MaskError, match="base"):
        trainer_for(other).train(resume_from_checkpoint=True)
    assert outcome(other) == before
