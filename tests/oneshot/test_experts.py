"""Fused experts: their place in the table of layer types, and their inputs."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.oneshot.models import IDS, language_model

INPUT_AXIS = {"mixtral": 2, "qwen3_moe": 2, "gpt_oss": 1, "llama4_text": 1}


class Fused(nn.Module):
    """Each row of the batch goes to its own expert."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(3, 8, 5))

    def forward(self, x):
        return x @ self.kernel


class Registered(Fused):
    pass


mg.register_layer(Registered, "kernel", experts=0, inputs=1, outputs=2)


@pytest.mark.parametrize("kind", INPUT_AXIS)
def test_patterns_run_along_the_inputs_of_each_expert(kind):
    model = language_model(kind, num_hidden_layers=1)
    names = [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    keep = mg.select(mg.scores.magnitude(model), pattern=(2, 4))
    mg.prune_oneshot(model, model, IDS, pattern=(2, 4))
    assert len(names) == 2 and not any("router" in name for name in mg.masks(model))
    for mask in [keep[name] for name in names] + [model.get_parameter(name) != 0 for name in names]:
        assert mask.movedim(INPUT_AXIS[kind], -1).unflatten(-1, (-1, 4)).sum(-1).eq(2).all()


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_each_expert_is_measured_on_its_own_tokens(kind, is_gated):
    model, calls = language_model(kind, num_hidden_layers=1), []
    experts = model.model.layers[0].mlp.experts
    up, down = (w.movedim(INPUT_AXIS[kind], -1) for w in (experts.gate_up_proj, experts.down_proj))
    if is_gated:
        mg.add_gates(
            model, lambda shape: mg.gates.TopK(shape, density=1), params="*.experts.*_proj"
        )
    experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    scores = mg.scores.wanda(model, model, IDS[:1], "*.experts.*_proj").values()
    ((x, routes, _),) = calls
    for number in range(4):
        own = x[(routes == number).any(1)]
        bias = experts.gate_up_proj_bias[number] if kind == "gpt_oss" else 0
        hidden = experts._apply_gate(own @ up[number].T + bias)
        for score, weight, inputs in zip(scores, (up, down), (own, hidden), strict=True):
            found = score.movedim(INPUT_AXIS[kind], -1)[number]
            assert_close(found, weight[number].abs() * inputs.norm(dim=0), check_stride=False)


def test_registered_experts_are_refitted_like_separate_layers():
    model, x = Registered().double(), torch.randn(3, 40, 8).double().cumsum(-1)
    x[2] = 0
    before = model.kernel.detach().clone()
    with pytest.warns(mg.MaskWarning, match=r"kernel \(experts \[2\]\): got no input"):
        mg.prune_oneshot(model, model, [x], 0.5)
    for number in range(2):
        layer = nn.Linear(8, 5).double()
        layer.weight.data = before[number].T.clone()
        assert_close(
            model.kernel[number].T, mg.prune_oneshot(layer, layer, [x[number]], 0.5).weight
        )
    assert model.kernel[2].equal(before[2] * mg.select(before[2].abs(), 0.5))


def test_the_default_warns_of_large_parameters_of_no_known_type():
    model = nn.Sequential(nn.EmbeddingBag(9, 9), nn.LayerNorm((9, 9)), nn.Linear(8, 8), Fused())
    with pytest.warns(mg.MaskWarning, match=r"^3.kernel: left out, with 28% of the model"):
        assert list(mg.scores.magnitude(model)) == ["2.weight"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mg.scores.magnitude(model, exclude="3.kernel")
        mg.scores.magnitude(model, params="2.weight")
        mg.scores.magnitude(model.append(nn.Embedding(100, 8)))


SCHEDULES = {
    "Gradual": lambda m, o, **more: mg.schedules.Gradual(m, o, 0.6, end=4, every=1, **more),
    "SET": lambda m, o, **more: mg.schedules.SET(m, o, 0.6, every=1, seed=0, **more),
    "RigL": lambda m, o, **more: mg.schedules.RigL(m, o, 0.6, end=9, every=1, seed=0, **more),
}


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("weights_first", [False, True])
def test_a_schedule_saved_without_the_experts_resumes_without_them(kind, weights_first):
    def start(**options):
        model = language_model("mixtral", num_hidden_layers=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return SCHEDULES[kind](model, optimizer, **options)

    def train(schedule):
        for ids in IDS:
            schedule.model(ids, labels=ids).loss.backward()
            schedule.optimizer.step()
            schedule.step()
            schedule.optimizer.zero_grad()
        return schedule

    old, new = train(start(exclude="*.experts.*")), start()
    loads = [(new, old), (new.model, old.model)]
    for target, source in loads[::-1] if weights_first else loads:
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_close(train(new).model.state_dict(), train(old).model.state_dict(), atol=0, rtol=0)
    assert list(mg.masks(new.model)) == list(mg.masks(old.model))
    with pytest.raises(mg.MaskError, match="only one of it and this schedule"):
        start(params=["*_proj.weight", "*_proj", "lm_head.*"]).load_state_dict(old.state_dict())
