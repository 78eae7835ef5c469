"""Each family is cut to a quarter of its work. `make zoo` runs all, and the default is a sample."""

import copy
import os
import subprocess
import sys

import pytest
import torch

import maskgrad as mg
from tests.units.zoo import ZOO, counted_macs, outputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(?!maskgrad)", "ignore::FutureWarning")

SAMPLE = ["torch encoder", "lstm", "deberta", "phi3", "mixtral", "t5", "swin", "unet"]
NAMES = list(ZOO) if os.environ.get("MASKGRAD_ZOO") else SAMPLE
PRETRAINED = [name for name in NAMES if ZOO[name].library in ("transformers", "diffusers")]
# Each entry of their configs also sizes something that `from_pretrained` would compute anew: tables
# of positions or time steps, or the slopes of ALiBi.
WITHOUT_CONFIG = ["bloom", "dit", "unet", "conditional unet"]
# Their width stays: they return their hidden states, or have a weight norm or a lone head.
MOSTLY_FIXED = ["wav2vec2", "clip", "bart", "whisper", "yolos", "autoencoder"]

RELOAD = """
import importlib, pathlib, sys, torch
for folder in pathlib.Path(sys.argv[1]).iterdir():
    library, name, args, kwargs, expected = torch.load(folder / "case.pt")
    model = getattr(importlib.import_module(library), name).from_pretrained(folder).eval()
    found = model(*args, **kwargs)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=lambda m: f"{name}: {m}")
    print(folder.name)
assert "maskgrad" not in sys.modules
"""


def assert_close(found, expected):
    for new, old in zip(found, expected, strict=True):
        torch.testing.assert_close(new, old, rtol=0, atol=2e-4 * old.abs().max().item())


def generated(model, inputs, **options):
    prompt = {key: value[:1] for key, value in inputs.items() if "decoder" not in key}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**prompt, min_new_tokens=3, max_new_tokens=3, **options).logits


@pytest.mark.parametrize("name", NAMES)
def test_a_quarter_of_the_work(name, tmp_path):
    family = ZOO[name]
    pytest.importorskip(family.library)
    model, example, other = family.build(), family.draw(0), family.draw(1)
    units, dense = mg.Units(model, example), counted_macs(model, example)
    assert units.macs == pytest.approx(dense, rel=0.01)
    listed = {weight for group in (*units.groups, *units.left_alone) for weight in group.weights}
    assert listed >= mg.scores.magnitude(model).keys()
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), keep_macs=0.25))
    masked = copy.deepcopy(model)
    mg.shrink(model, example)
    assert 0.1 < counted_macs(model, example) / dense <= 0.2525
    with torch.no_grad():
        expected = outputs(masked, other)
        assert_close(outputs(model, other), expected)
        if getattr(model, "can_generate", bool)():
            assert_close(generated(model, other), generated(masked, other))
        mg.save(model, tmp_path / "small.safetensors")
        mg.load(fresh := family.build(), tmp_path / "small.safetensors")
        assert_close(outputs(fresh, other), expected)
    before = copy.deepcopy(fresh.state_dict())
    sum(x.square().mean() for x in outputs(fresh.train(), other)).backward()
    torch.optim.SGD(fresh.parameters(), 1e-3).step()
    assert all(parameter.isfinite().all() for parameter in fresh.parameters())
    assert not all(before[key].equal(value) for key, value in fresh.named_parameters())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tmp_path_factory.mktemp("pretrained")


@pytest.mark.parametrize("name", PRETRAINED)
def test_uniform_sizes_are_saved(name, saved):
    family = ZOO[name]
    model, example, other = family.build(), family.draw(0), family.draw(1)
    units, scores = mg.Units(model, example), mg.scores.magnitude(model)
    if name in WITHOUT_CONFIG:
        with pytest.raises(mg.MaskError, match="config can express"):
            units.select(scores, keep_macs=0.6, uniform=True)
        return
    share = 0.75 if name in MOSTLY_FIXED else 0.5
    mg.shrink(mg.prune(model, keep=units.select(scores, keep_macs=share, uniform=True)), example)
    assert 0.2 < counted_macs(model, example) / units.macs <= 1.01 * share
    model.save_pretrained(saved / name)
    args, kwargs = mg.core.running.as_arguments(other)
    case = family.library, type(model).__name__, args, kwargs, model(*args, **kwargs)[0].detach()
    torch.save(case, saved / name / "case.pt")


def test_they_come_back_without_maskgrad(saved):
    names = sorted(folder.name for folder in saved.iterdir())
    if not names:
        pytest.skip("reads what the test before it saves")
    result = subprocess.run([sys.executable, "-c", RELOAD, saved], capture_output=True, text=True)
    assert sorted(result.stdout.splitlines()) == names, result.stderr[-2000:]
    assert result.returncode == 0, result.stderr[-2000:]
