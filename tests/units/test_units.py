"""What `Units` finds and selects, and its uses in `summary` and `Gradual`."""

import copy
import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import maskgrad as mg
from tests.storage.models import snapshot
from tests.units.models import SEResNeXt, images, settled, vgg
from tests.units.test_shrink import Custom, X, mlp, step, widths_after_shrinking


def kept(masks):
    return [int(mask.sum()) for name, mask in masks.items() if "bias" in name]


def write_through_view(x):
    x[:1].mul_(2)
    return x


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: x.cumprod(-1), "cumprod in the model is not understood"),
        (nn.LayerNorm(8, elementwise_affine=False), "no norm layer with a scale for each"),
        (lambda x: x.softmax(-1), "mixes them"),
        (lambda x: x / x.shape[-1], "code fixes their number (its output changes"),
        (lambda x: x.roll(1, -1), "by their position"),
        (lambda x: x + torch.arange(8), "cannot be cut"),
        (lambda x: x / (x * x + 1), "divides by them"),
        (lambda x: x.reshape(-1, 8), "code fixes their number"),
        (lambda x: torch.tensor(x.tolist()), "tolist"),
        (write_through_view, "a write through a view"),
    ],
)
def test_units_that_touch_something_unknown_are_left_alone(between, reason):
    model = Custom(between)
    units = mg.Units(model, X)
    assert [group.weights for group in units.groups] == [("first.weight",)]
    (line,) = (line for line in str(units).splitlines() if "second.weight" in line)
    assert reason in line
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), 0.5))
    assert widths_after_shrinking(model) == [4, 8]


def test_a_weight_that_is_also_used_directly_stays_whole():
    model = Custom(lambda x: x * model.last.weight.norm())
    assert "uses last.weight too" in str(units := mg.Units(model, X))
    assert [group.weights for group in units.groups] == [("first.weight",)]


def test_a_head_that_runs_only_in_training_is_cut_too():
    class Auxiliary(Custom):
        def forward(self, x):
            x = self.first(x)
            return (self.last(x), self.second(x)) if self.training else self.last(x)

    model = Auxiliary(nn.Linear(1, 1))
    units = mg.Units(model, X)
    assert units.macs == 5 * (32 + 16) and "did not run" in str(units)
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), 0.5))
    assert mg.shrink(model, X)(X)[1].shape == (5, 8) and model.second.in_features == 4


def test_arguments_and_outputs_of_any_form():
    @dataclass
    class Result:
        parts: dict

    class Both(Custom):
        def forward(self, x, scale):
            hidden = self.second(self.first(x) * scale)
            return Result({"hidden": [hidden], "logits": self.last(hidden)})

    for example in [(X, 2), [X, 2], {"x": X, "scale": 2}]:
        assert [group.weights for group in mg.Units(Both(None), example).groups] == [
            ("first.weight",)
        ]
    with pytest.raises(mg.MaskError, match="example_inputs: got 3"):
        mg.Units(mlp(), 3)


def test_tracing_leaves_no_trace():
    model, inputs = vgg().train(), images()
    before, state = snapshot(model), torch.get_rng_state()
    mg.Units(model, inputs), mg.summary(model, inputs)
    assert snapshot(model) == before and torch.get_rng_state().equal(state)
    assert all(m.training and not m._forward_hooks for m in model.modules())


def test_a_registered_layer_has_units():
    class Dense(nn.Module):
        def __init__(self, *shape):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(shape))

        def forward(self, x):
            return (x[..., None] * self.kernel).sum(-2)

    model = nn.Sequential(Dense(4, 8), nn.Tanh(), Dense(8, 2))
    assert not mg.Units(model, X).groups
    mg.register_layer(Dense, "kernel", inputs=0, outputs=1, product="linear")
    mg.prune(model, keep=mg.Units(model, X).select(mg.scores.magnitude(model), 0.25))
    assert mg.shrink(model, X)[2].kernel.shape == (6, 2)


def test_the_heads_and_neurons_of_torchs_transformer():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    units = mg.Units(model, example := torch.randn(2, 5, 8))
    assert units.macs == 10 * (4 * 64 + 2 * 5 * 8 + 2 * 128)
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), 0.5))
    assert widths_after_shrinking(model, example) == [12, 8, 8]


def test_a_norm_over_each_head_leaves_heads_free():
    def per_head(x):
        x = x.unflatten(-1, (-1, 2))
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).flatten(1)

    units = mg.Units(model := Custom(per_head), X)
    assert (units.groups[1].size, units.groups[1].width) == (4, 2)
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), 0.5))
    assert widths_after_shrinking(model) == [4, 4]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    "make",
    [
        nn.ReLU,
        lambda: nn.Linear(4, 4),
        lambda: nn.Sequential(nn.Linear(4, 8), weight_norm(nn.Linear(8, 4))),
        lambda: nn.Sequential(nn.Linear(4, 8), mg.pack(mg.prune(nn.Linear(8, 4), mg.at[0]))),
        lambda: nn.Sequential(nn.Linear(4, 8), torch.jit.script(nn.Softmax(1)), nn.Linear(8, 4)),
    ],
)
def test_models_without_units(make):
    units = mg.Units(model := make(), X)
    assert not units.groups and units.macs == mg.summary(model, X).macs
    with pytest.raises(mg.MaskError, match="no unit can go"):
        units.select({}, 0.5)


def test_a_compiled_model(tmp_path):
    compiled = torch.compile(model := mlp(), backend="eager")
    mg.prune(compiled, keep=mg.Units(compiled, X).select(mg.scores.magnitude(model), 0.5))
    assert widths_after_shrinking(compiled) == [4, 3]
    mg.save(compiled, tmp_path / "small.safetensors")
    mg.load(fresh := mlp(), tmp_path / "small.safetensors")
    assert fresh(X).equal(model(X))


def test_a_unit_scores_the_mean_of_its_elements():
    model = mlp()
    scores = mg.scores.random(model)
    means = torch.cat([scores["0.weight"], scores["2.weight"].T], 1).mean(1)
    masks = mg.Units(model, X).select(scores, density=0.5)
    assert masks["0.bias"].equal(means > means.median())
    assert masks["2.weight"].equal(masks["2.bias"][:, None] & masks["0.bias"])


def test_every_score_selects_and_earlier_choices_rank_last():
    model = mlp()
    units, data = mg.Units(model, X), (lambda x: model(x).square().sum(), [X])
    first = units.select(mg.scores.random(model), 0.25)
    mg.prune(model, keep=first)
    for kind in ("snip", "grasp", "fisher", "wanda"):
        masks = units.select(getattr(mg.scores, kind)(model, *data), 0.5)
        assert kept(masks) == [4, 3] and not any((masks[k] & ~first[k]).any() for k in first)


def test_scopes_multiples_and_floors():
    model = mlp()
    units, scores = mg.Units(model, X), mg.scores.random(model)
    scores["0.weight"] += 9
    assert kept(units.select(scores, 0.5)) == [4, 3]
    assert kept(units.select(scores, 0.5, "global")) == [6, 1]
    assert kept(units.select(scores, 0.5, "global", min_density=0.3)) == [5, 2]
    assert kept(units.select(scores, 1)) == [1, 1]
    assert kept(units.select(scores, 0.1, multiple=4)) == [8, 4]
    assert kept(units.select(scores, 1, multiple=4)) == [4, 4]
    assert kept(units.select(scores, 0, multiple=4)) == [8, 6]
    assert kept(units.select({"0.weight": scores["0.weight"]}, 0.5)) == [4, 6]
    assert kept(mg.Units(model, X, exclude="4.*").select(scores, 0.5)) == [4]
    with pytest.raises(mg.MaskError, match="no unit can go"):
        units.select(scores, 0.5, multiple=16)


def test_each_part_of_a_grouped_convolution_loses_its_own_worst():
    model = nn.Sequential(nn.Conv1d(2, 6, 1), nn.Conv1d(6, 2, 1, groups=2))
    scores = {"0.weight": torch.tensor([1.0, 2, 3, 9, 7, 8]).view(6, 1, 1).expand(6, 2, 1)}
    masks = mg.Units(model, torch.randn(1, 2, 3)).select(scores, 1 / 3)
    assert masks["0.bias"].tolist() == [0, 1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ({}, {}, "exactly one"),
        ({}, {"sparsity": 0.5, "keep_macs": 0.5}, "exactly one"),
        ({}, {"sparsity": 0.5, "scope": "erk"}, "scope: got 'erk'"),
        ({}, {"sparsity": 0.5, "multiple": 0}, "multiple: got 0"),
        ({"2.weight": torch.ones(6, 8)}, {"keep_macs": 0.01}, "expected at least 0.076"),
        ({"2.weight": torch.ones(3, 8)}, {"sparsity": 0.5}, r"shape \(3, 8\), expected \(6, 8\)"),
        ({"2.weight": torch.full((6, 8), math.nan)}, {"sparsity": 0.5}, "NaN"),
        ({"other": torch.ones(1)}, {"sparsity": 0.5}, "has 'other'"),
    ],
)
def test_bad_selections_are_refused(scores, options, message):
    with pytest.raises(mg.MaskError, match=message):
        mg.Units(mlp(), X).select(scores, **options)


@pytest.mark.parametrize("form", ["masked", "packed", "sparse"])
def test_summary_counts_multiply_adds_in_any_form(form):
    model = mg.prune(mlp(), {"2.weight": mg.at[:, :3]})
    if form == "packed":
        mg.pack(model)
    elif form == "sparse":
        model[2] = mg.SparseLinear(8, 6, mg.at[:, 3:])
    summary = mg.summary(model, X)
    assert (summary.macs, summary.live_macs) == (5 * 92, 5 * 74)
    assert summary.dead_units == summary.rows[0].dead_units == (3 if form == "masked" else 0)
    assert "live MACs" in str(summary) and "MACs" not in str(mg.summary(model))


def test_summary_counts_recurrent_and_functional_products():
    assert mg.summary(nn.GRU(4, 6, 2), X).macs == 5 * 18 * (4 + 3 * 6)
    model = Custom(lambda x: F.linear(x, model.second.weight))
    assert mg.summary(model, X).macs == 5 * (32 + 2 * 64 + 16)


def run(model, schedule, steps, inputs=X):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        step(model, optimizer, inputs)
        schedule.step()


def test_gradual_prunes_whole_units_and_resumes():
    model, inputs = settled(SEResNeXt()), images()
    twin = copy.deepcopy(model)
    schedule, resumed = (
        mg.schedules.Gradual(m, None, 0.5, 6, 1, scope="layer", units=mg.Units(m, inputs))
        for m in (model, twin)
    )
    run(model, schedule, 2, inputs)
    assert 0 < mg.summary(model, inputs).dead_units < 22
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(schedule.state_dict())
    assert snapshot(twin) == snapshot(model)
    run(model, schedule, 4, inputs)
    assert [g.size for g in mg.Units(mg.shrink(model, inputs), inputs).groups] == [4, 8, 8, 2]


def test_gradual_leaves_frozen_and_excluded_units():
    model = mg.freeze(mlp(), {"0.bias": mg.at[:4]})
    options = {"units": mg.Units(model, X), "exclude": "4.weight", "scope": "layer"}
    bias = model[0].bias[:4].clone()
    run(model, mg.schedules.Gradual(model, None, 0.5, 2, 1, **options), 2)
    assert widths_after_shrinking(model) == [6, 6] and model[0].bias[:4].equal(bias)


def test_gradual_ends_in_a_pattern():
    model = mg.freeze(nn.Linear(16, 10), mg.at[:, 0])
    schedule, frozen = mg.schedules.Gradual(model, None, pattern=(2, 4), end=4, every=1), []
    for steps in range(1, 5):
        run(model, schedule, 1, torch.randn(3, 16))
        per_group = (model.weight != 0).view(-1, 4).sum(1)
        assert per_group.min() >= 2
        assert schedule.density == pytest.approx(1 - schedule.sparsity_at(steps), abs=0.04)
        frozen.append(model.weight[:, 0].clone())
    assert (per_group == 2).all() and frozen[0].equal(frozen[-1]) and frozen[0].all()


def test_gradual_refuses_options_that_disagree():
    model = mlp()
    with pytest.raises(mg.MaskError, match=r"pattern=\(2, 4\) removes 0\.5"):
        mg.schedules.Gradual(model, None, 0.9, 5, pattern=(2, 4))
    with pytest.raises(mg.MaskError, match="per= and units="):
        mg.schedules.Gradual(model, None, 0.5, 5, per=0, units=mg.Units(model, X))
    with pytest.raises(mg.MaskError, match="expected an mg"):
        mg.schedules.Gradual(model, None, 0.5, 5, units=True)
