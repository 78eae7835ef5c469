"""Both trainers resume a run whose packed weights were rewired, in a freshly packed model."""

import pytest

import maskgrad as mg
from maskgrad.integrations import lightning, transformers
from tests.integrations import lightning_runs, transformers_runs
from tests.integrations.runs import STEPS, outcome

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated",
)


def packed(model, params):
    keep = mg.select(mg.scores.magnitude(model, params), 0.5, scope="layer")
    return mg.pack(mg.prune(model, keep=keep))


def rigl(params):
    return lambda model, optimizer: mg.schedules.RigL(
        model, optimizer, end=STEPS, every=2, params=params
    )


def assert_resumed(resumed, whole, fresh):
    assert outcome(resumed) == outcome(whole)
    assert any(
        not masks.pruned.equal(mg.masks(fresh)[n].pruned) for n, masks in mg.masks(whole).items()
    )


def test_lightning(tmp_path):
    def build():
        return packed(lightning_runs.Regressor(), None)

    def fit(epochs, **options):
        callbacks, module = [lightning.MaskCallback(rigl(None))], build()
        trainer = lightning_runs.make_trainer(None, epochs, callbacks=callbacks)
        trainer.fit(module, lightning_runs.batches(), **options)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module

    fit(2)
    assert_resumed(fit(4, ckpt_path=tmp_path / "2.ckpt", weights_only=True), fit(4), build())


def test_transformers(tmp_path):
    params = "*.mlp.*.weight"

    def build():
        return packed(transformers_runs.gpt(), params)

    def fit(folder, checkpoint=None):
        callbacks, model = [transformers.MaskCallback(rigl(params))], build()
        transformers_runs.make_trainer(None, model, folder, callbacks=callbacks).train(checkpoint)
        return model

    whole = fit(tmp_path / "whole")
    resumed = fit(tmp_path / "resumed", str(tmp_path / "whole" / f"checkpoint-{STEPS // 2}"))
    assert_resumed(resumed, whole, build())
