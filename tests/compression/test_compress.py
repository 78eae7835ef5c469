"""`compress` meets its target, and ends closer to the original than plain pruning does."""

import copy
import dataclasses
import json
import tempfile

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import maskgrad as mg
from maskgrad.compression import compressing, offloading, sparsifying, targets, timing
from tests.compression import models
from tests.compression.models import assert_same, error, with_copy

FAMILIES = ["perceptron", "bert", "llama", "mixtral", "t5", "resnet", "encoder"]
both_forms = pytest.mark.parametrize("how", ["shrink", "sparse"])


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shrunk_model_beats_pruning_by_magnitude(family):
    model, original, inputs, tests = with_copy(getattr(models, family))
    units, plain = mg.Units(model, inputs[0]), copy.deepcopy(model)
    mg.prune(plain, keep=units.select(mg.scores.magnitude(plain), keep_macs=0.6))
    report = mg.compress(model, inputs, keep_macs=0.6, steps=0)
    assert report.macs == (units.macs, mg.Units(model, inputs[0]).macs)
    assert 0.5 < report.macs[1] / units.macs <= 0.6
    assert error(model, original, tests) < 0.8 * error(plain, original, tests)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sparse_model_beats_prune_oneshot(family):
    model, original, inputs, tests = with_copy(getattr(models, family))
    plain = copy.deepcopy(model)
    mg.prune_oneshot(plain, lambda batch: models.call_model(plain, batch), inputs, 0.7)
    report = mg.compress(model, inputs, sparsity=0.7, how="sparse", steps=0)
    assert any(name.endswith("_values") for name, _ in model.named_parameters())
    assert error(model, original, tests) < error(plain, original, tests)
    weights = {name: mg.unpack(model).get_parameter(name) for name in report.kept}
    kept = {name: int(weight.count_nonzero()) for name, weight in weights.items()}
    assert 0.28 < sum(kept.values()) / sum(w.numel() for w in weights.values()) <= 0.3
    assert report.kept == {name: kept[name] / w.numel() for name, w in weights.items()}


def test_units_that_repeat_others_go_before_smaller_ones():
    model, x = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6)), torch.randn(2000, 12)
    with torch.no_grad():
        model[0].weight[:8] *= 2
        model[0].weight[16:] = model[0].weight[:8].repeat(2, 1)
        model[0].bias[16:] = model[0].bias[:8].repeat(2)
    original = copy.deepcopy(model)
    mg.compress(model, x.split(100), keep_macs=0.5, steps=0)
    assert model[0].out_features == 16 and error(model, original, [torch.randn(99, 12)]) < 0.02


def test_neurons_for_classes_that_the_inputs_lack_outlast_weak_ones():
    """Neuron `n` fires for class `n` alone, and 200 samples miss half of the 300 classes."""
    model = nn.Sequential(nn.Linear(320, 400, bias=False), nn.ReLU(), nn.Linear(400, 8))
    with torch.no_grad():
        model[0].weight.zero_()[:300, :300] = torch.eye(300)
        model[0].weight[300:, 300:] = torch.randn(100, 20) / 100
        model[2].weight.normal_()[:, 300:] /= 10

    def samples(classes):
        return torch.cat([torch.eye(300)[classes], torch.randn(len(classes), 20)], 1)

    original = copy.deepcopy(model)
    mg.compress(model, samples(torch.randint(300, (200,))).split(10), keep_macs=0.78, steps=0)
    assert error(model, original, [samples(torch.arange(300))]) < 0.1


def test_a_block_that_adds_nothing_is_removed():
    model, _, inputs, tests = with_copy(models.llama)
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.mul_(1e-3)
        model.model.layers[0].mlp.down_proj.weight.mul_(1e-3)
    original = copy.deepcopy(model)
    mg.compress(model, inputs, keep_macs=0.53, steps=2)
    assert len(model.model.layers) == 1 and error(model, original, tests) < 0.1


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet = (
            nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 12)) for _ in range(2)
        )

    def forward(self, x):
        return self.loud(x) + 1e-3 * self.quiet(x)


@both_forms
def test_the_budget_goes_where_it_matters_to_the_output(how):
    inputs = torch.randn(20, 32, 12).unbind()
    kept = mg.compress(Branches(), inputs, keep_macs=0.55, how=how, steps=0).kept
    assert kept["loud.2.weight"] > 0.85 and kept["quiet.2.weight"] < 0.25


def test_trials_correct_a_prediction_that_is_too_low(monkeypatch):
    def densities():
        model, _, inputs, _ = with_copy(models.perceptron)
        return mg.compress(model, inputs, sparsity=0.7, how="sparse", steps=0).kept

    def too_low(statistics, densities, predict=sparsifying.sparse_errors):
        return predict(statistics, densities) / (4 if statistics.ref.name == "0.weight" else 1)

    right = densities()
    monkeypatch.setattr(sparsifying, "sparse_errors", too_low)
    assert densities() == pytest.approx(right, abs=0.011)
    monkeypatch.setattr(compressing, "error_factors", lambda *_: {})
    assert densities() != pytest.approx(right, abs=0.03)


@both_forms
@pytest.mark.parametrize("family", ["llama", "resnet"])
def test_activations_in_files_give_the_same_model(monkeypatch, tmp_path, how, family):
    def run():
        model, _, inputs, _ = with_copy(getattr(models, family))
        mg.compress(model, inputs[:5], keep_macs=0.6, how=how, steps=2)
        return model

    in_memory, loads = run(), []
    monkeypatch.setattr(offloading, "_MEMORY_BYTES", 20_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        torch, "load", lambda path, load=torch.load, **kw: loads.append(path) or load(path, **kw)
    )
    assert_same(run(), in_memory)
    assert loads and not list(tmp_path.glob("maskgrad-*"))


@both_forms
def test_a_speed_up_is_searched_for_by_timing(monkeypatch, how):
    """On a machine where time is a fixed cost plus the square root of the weights."""

    def seconds_of(model, original, example):
        weights = mg.unpack(copy.deepcopy(model)).parameters()
        share = sum(int(p.count_nonzero()) for p in weights if p.ndim == 2) / (64 * 81)
        return 0.2 + 0.8 * share**0.5, 1.0

    for module in (targets, compressing):
        monkeypatch.setattr(module, "seconds_of", seconds_of)
    monkeypatch.setattr("maskgrad.compression.sparsifying.fuse", lambda model, example: model)
    model, original, inputs, _ = with_copy(models.perceptron)
    with pytest.raises(mg.MaskError, match=r"speedup: got 6, expected at most [23]\.\d"):
        mg.compress(model, inputs, speedup=6, how=how)
    assert_same(model, original)
    # The search aims a twentieth higher, and then rounds up to the next eight units.
    assert 1.5 <= mg.compress(model, inputs, speedup=1.5, how=how, steps=0).speedup < 1.85


@both_forms
def test_two_runs_give_one_model_and_recovery_improves_it(how):
    model, original, inputs, tests = with_copy(models.bert)
    twin, refitted, state = copy.deepcopy(model), copy.deepcopy(model), torch.get_rng_state()
    mg.compress(model, inputs, keep_macs=0.4, how=how, steps=40)
    mg.compress(twin, iter(inputs), keep_macs=0.4, how=how, steps=40)
    mg.compress(refitted, inputs, keep_macs=0.4, how=how, steps=0)
    assert_same(model, twin)
    assert torch.get_rng_state().equal(state)
    # The sparse refit leaves too little for a few steps to win, so recovery may keep its start.
    gain = error(refitted, original, tests) - error(model, original, tests)
    assert gain > 0 if how == "shrink" else gain >= 0


def test_what_stands_at_padded_places_changes_nothing():
    model, twin, inputs, _ = with_copy(models.bert)
    others = [b | {"input_ids": b["input_ids"].where(b["attention_mask"] > 0, 7)} for b in inputs]
    reports = [mg.compress(*p, keep_macs=0.5, steps=0) for p in ((model, inputs), (twin, others))]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-3)
    assert reports[0].error == pytest.approx(reports[1].error, rel=1e-3)


def test_the_report_tells_what_can_be_measured_again():
    model, original, inputs, tests = with_copy(models.perceptron)
    seen = []
    model.register_forward_pre_hook(lambda _, x: seen.append(x[0].sum().item()))
    report = mg.compress(
        model, inputs, keep_macs=0.3, steps=30, evaluate=lambda m: error(m, original, tests)
    )
    counts = [seen.count(x.sum().item()) for x in inputs]
    # The held-out batches ran once in each model, for the report alone.
    held_out = [x for x, count in zip(inputs, counts, strict=True) if count == 2]
    assert report.error == pytest.approx(error(model, original, held_out), rel=1e-4)
    assert report.evaluation == (0, error(model, original, tests)) and report.steps == 30
    with FlopCounterMode(display=False) as counter:
        model(inputs[0])
    assert counter.get_total_flops() == 2 * report.macs[1]
    assert report.bytes[1] == sum(p.nbytes for p in model.parameters())
    assert json.loads(json.dumps(dataclasses.asdict(report)))["kept"] == report.kept
    assert all(words in str(report) for words in ("x faster", "evaluate", "same top class"))
    advised = ["milder" in str(dataclasses.replace(report, agreement=a)) for a in (0.5, 1.0)]
    assert advised == [True, False]


class Wrapped(nn.Module):
    def __init__(self, body, wrap):
        super().__init__()
        self.body, self.wrap = body, wrap

    def forward(self, x):
        return self.wrap(self.body(x))


WRAPS = {
    "tuple": lambda y: (y, y.argmax(1), None),
    "dict": lambda y: {"mean": y[:, :3], "scale": [y[:, 3:].exp()], "name": "text"},
    "vector": lambda y: y[:, 0],
    "distribution": lambda y: torch.distributions.Normal(y, 1.0),
}


@pytest.mark.parametrize("kind", WRAPS)
def test_kinds_of_output(kind):
    body, original, inputs, tests = with_copy(models.perceptron)
    report = mg.compress(Wrapped(body, WRAPS[kind]), inputs, keep_macs=0.5, steps=5)
    first = [Wrapped(each, WRAPS[kind]) for each in (body, original)]
    assert report.error < 0.1 and error(*first, tests) < 0.1


@both_forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_model_keeps_its_precision_mode_flags_and_modules(dtype, how):
    model, original, inputs, tests = with_copy(models.perceptron)
    modules = list(model.to(dtype).train().requires_grad_(False).modules())
    with torch.inference_mode():
        mg.compress(model, (x.to(dtype) for x in inputs), keep_macs=0.5, how=how, steps=5)
    assert {(p.dtype, p.requires_grad, p.grad) for p in model.parameters()} == {
        (dtype, False, None)
    }
    assert list(model.modules()) == modules and all(module.training for module in modules)
    assert error(model, original.to(dtype), [x.to(dtype) for x in tests]) < 0.15


@both_forms
def test_excluded_and_frozen_weights_stay_whole(how):
    model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(6)))
    first = mg.freeze(model[0], {"weight": mg.at[:3]}).weight[:3].clone()
    mg.compress(model, models.vectors(), keep_macs=0.8, how=how, exclude="5.weight", steps=10)
    mg.unpack(model)
    assert model[0].weight[:3].equal(first)
    assert [int(model[n].weight.count_nonzero()) for n in (0, 5)] == [144, 144]


def test_one_batch_is_split():
    model, original, inputs, tests = with_copy(models.perceptron)
    mg.compress(model, [torch.cat(inputs)], keep_macs=0.5, steps=0)
    assert error(model, original, tests) < 0.1


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_uniform_model_comes_back_through_from_pretrained(family, tmp_path):
    model, _, inputs, tests = with_copy(getattr(models, family))
    mg.compress(model, inputs, keep_macs=0.7, uniform=True, steps=2)
    model.save_pretrained(tmp_path)
    assert error(type(model).from_pretrained(tmp_path), model, tests) < 1e-5


@both_forms
def test_the_result_is_saved_and_loaded(how, tmp_path):
    model, fresh, inputs, tests = with_copy(models.llama)
    mg.compress(model, inputs, keep_macs=0.25, how=how, steps=2)
    mg.save(model, tmp_path / "model")
    mg.load(fresh, tmp_path / "model")
    assert error(fresh, model, tests) < 1e-5
    assert model.generate(**tests[0], max_new_tokens=2, min_new_tokens=2).shape == (12, 12)


def failing(model):
    if model[0].out_features + model[2].out_features < 128:
        raise KeyboardInterrupt


X = torch.ones(8, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_macs": None}, "got no target"),
        ({"speedup": 2}, "got speedup= and keep_macs="),
        ({"keep_macs": None, "speedup": 0.5}, "speedup: got 0.5, expected a number above 1"),
        ({"keep_macs": None, "sparsity": 80}, "sparsity: got 80"),
        ({"keep_macs": 0.001}, "keep_macs: got 0.001, expected at least 0.0"),
        ({"keep_macs": None, "sparsity": 1, "how": "sparse"}, "expected at most 0.9"),
        ({"how": "int8"}, "how: got 'int8'"),
        ({"how": "sparse", "uniform": True}, "uniform: got True"),
        ({"steps": -1}, "steps: got -1"),
        ({"minutes": "5"}, "minutes: got '5'"),
        ({"evaluate": 0.9}, "evaluate: got 0.9"),
        ({"device": "gpu"}, "device: got 'gpu'"),
        ({"exclude": "*"}, "no heads, neurons or channels"),
        ({"inputs": []}, "inputs: is empty"),
        ({"inputs": X}, "split a tensor"),
        ({"inputs": [X[:1]]}, "too few samples"),
        ({"inputs": [X, X[:0]]}, r"inputs\[1\]: is empty"),
        ({"inputs": [X, X, X * torch.nan]}, r"inputs\[2\]: has NaN"),
        ({"inputs": [X * torch.inf] * 3}, "infinite or NaN"),
        ({"inputs": ["a sentence"]}, r"inputs\[0\]: got 'a sentence'"),
        ({"inputs": [(X, X[:, 0])] * 3}, "Leave out labels"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model, original, inputs, _ = with_copy(models.perceptron)
    with pytest.raises(mg.MaskError, match=message):
        mg.compress(model, **{"inputs": inputs, "keep_macs": 0.5} | options)
    assert_same(model, original)


def test_an_interruption_at_the_very_end_changes_nothing():
    model, original, inputs, _ = with_copy(models.perceptron)
    with pytest.raises(KeyboardInterrupt):
        mg.compress(model, inputs, keep_macs=0.5, steps=2, evaluate=failing)
    assert_same(model, original)
    assert not mg.masks(model) and not any("forward" in vars(m) for m in model.modules())


def test_a_sparse_trial_is_timed_in_the_form_that_is_deployed(monkeypatch):
    fused = []
    monkeypatch.setattr("maskgrad.compression.sparsifying.fuse", lambda m, _: fused.append(m) or m)
    model, _, inputs, _ = with_copy(models.perceptron)
    with pytest.raises(mg.MaskError, match="speedup: got 1000"):
        mg.compress(model, inputs, speedup=1000, how="sparse")
    assert "2.weight_values" in dict(fused[0].named_parameters())


def test_a_head_with_more_classes_than_samples_is_not_fitted_to_those_that_occur():
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 500))
    before = model[2].weight.detach().clone()
    mg.compress(model, models.vectors(10), sparsity=0.5, how="sparse", steps=5)
    after = mg.unpack(model)[2].weight
    assert after.equal(before * mg.select(before.abs(), density=float(after.ne(0).double().mean())))


def test_activations_do_not_fade_with_the_depth():
    """Least squares alone leaves each ReLU's outputs a little smaller than the original's."""
    layers = [module for _ in range(6) for module in (nn.Linear(48, 48), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    model, x = nn.Sequential(*layers, nn.Linear(48, 48)), torch.randn(2000, 48)
    before = model[:-1](x).std(0).mean()
    mg.compress(model, torch.randn(40, 128, 48).unbind(), sparsity=0.6, how="sparse", steps=0)
    assert (model[:-1](x).std(0).mean() / before).item() == pytest.approx(1, abs=0.1)
