"""Channels under a norm, and experts: what a masked model has to skip."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskgrad as mg
from tests.units.models import settled
from tests.units.test_shrink import X
from tests.units.test_units import run
from tests.units.zoo import ZOO, outputs


class HandWritten(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return (1 + self.weight) * x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


NORMS = {
    "layer": (nn.LayerNorm, lambda x, w, b: F.layer_norm(x, [4], w, b)),
    "rms": (lambda n: nn.RMSNorm(n, 1e-5), lambda x, w: F.rms_norm(x, [4], w, 1e-5)),
    "group": (lambda n: nn.GroupNorm(2, n), lambda x, w, b: F.group_norm(x, 2, w, b)),
    "hand-written": (HandWritten, lambda x, w: F.rms_norm(x, [4], 1 + w, 1e-5)),
}


def normed(norm=nn.LayerNorm):
    return settled(nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Linear(8, 2)))


def halve(model, example=X):
    return mg.Units(model, example).select(mg.scores.magnitude(model), 0.5)


@pytest.mark.parametrize("kind", NORMS)
def test_a_masked_norm_takes_its_statistics_over_the_kept_channels(kind):
    make, oracle = NORMS[kind]
    model = normed(make)
    kept = (keep := halve(model))["0.bias"]
    hidden = oracle(model[0](X)[:, kept], *(p[kept] for p in model[1].parameters()))
    expected = F.linear(hidden.tanh(), model[3].weight[:, kept], model[3].bias)
    (gradient,) = torch.autograd.grad(expected.sum(), model[0].weight)
    mg.prune(model, keep=keep)(X).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, gradient)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(X), expected)
    torch.testing.assert_close(mg.bake(copy.deepcopy(model))(X), expected)
    torch.testing.assert_close(torch.export.export(model, (X,)).module()(X), expected)
    torch.testing.assert_close(mg.shrink(model, X)(X), expected)
    assert len(model[1].weight) == 4 and b"maskgrad." not in pickle.dumps(mg.bake(model))


def test_two_rounds_add_up():
    model = normed()
    mg.prune(model, keep=mg.Units(model, X).select(mg.scores.magnitude(model), 0.25))
    expected = mg.prune(model, keep=halve(model))(X)
    torch.testing.assert_close(mg.shrink(model, X)(X), expected)
    assert model[1].normalized_shape == (4,)


def test_dense_weights_end_the_skipping():
    model = normed()
    expected, dense = model(X), copy.deepcopy(model.state_dict())
    mg.unprune(mg.prune(model, keep=halve(model))).load_state_dict(dense)
    assert model(X).equal(expected)


def test_a_norm_that_is_pruned_by_hand_stays_torchs():
    model = normed()
    keep, twin = dict(halve(model)), copy.deepcopy(model)
    for name, mask in keep.items():
        twin.get_parameter(name).data *= mask
    torch.testing.assert_close(mg.prune(model, keep=keep)(X), twin(X))
    with pytest.warns(mg.MaskWarning, match="count in its statistics"):
        torch.testing.assert_close(mg.shrink(model, X)(X), twin(X))


@pytest.mark.parametrize("form", ["file", "state dict"])
def test_a_masked_model_is_saved_and_loaded(form, tmp_path):
    model, fresh, path = normed(), normed(), tmp_path / "masked"
    mg.prune(model, keep=halve(model))
    before = fresh(X)
    mg.save(model, path) if form == "file" else torch.save(model.state_dict(), path)
    with mg.load(fresh, path if form == "file" else torch.load(path)):
        assert fresh(X).equal(model(X))
    assert fresh(X).equal(before)


def test_gradual_resumes_under_a_norm():
    model = normed()
    twin = copy.deepcopy(model)
    schedule, resumed = (
        mg.schedules.Gradual(m, None, 0.5, 4, 1, scope="layer", units=mg.Units(m, X))
        for m in (model, twin)
    )
    run(model, schedule, 2)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(schedule.state_dict())
    assert twin(X).equal(model(X))


@pytest.mark.parametrize("name", ["bert", "vit", "llama"])
def test_the_hidden_size_alone(name, tmp_path):
    family = ZOO[name]
    model, example, other = family.build(), family.draw(0), family.draw(1)
    units = mg.Units(model, example, kinds=["width"])
    mg.prune(model, keep=units.select(mg.scores.magnitude(model), 0.25))
    with pytest.raises(mg.MaskError, match=r"Call mg\.shrink first"):
        model.save_pretrained(tmp_path)
    expected = outputs(model, other)
    torch.testing.assert_close(outputs(mg.shrink(model, example), other), expected)
    assert {len(m.weight) for m in model.modules() if "Norm" in type(m).__name__} == {48}


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm"])
def test_tokens_go_to_the_experts_that_stay(kernel, tmp_path):
    family = ZOO["mixtral"]
    model, example, other = family.build(), family.draw(0), family.draw(1)
    model.config._experts_implementation = kernel
    units, twin = mg.Units(model, example, kinds=["experts"]), copy.deepcopy(model)
    assert [group.counts for group in units.groups] == [(2, 3, 4)] * 2
    scores = {group: torch.tensor([3.0, 0, 2, 1]) for group in units.groups}
    mg.prune(model, keep=units.select(scores, 0.25, uniform=True))
    for layer in twin.model.layers:

        def without_expert_1(router, arguments, output):
            logits = output[0].index_fill(1, torch.tensor(1), -torch.inf)
            shares, chosen = logits.softmax(-1).topk(2)
            return logits, shares / shares.sum(1, keepdim=True), chosen

        layer.mlp.gate.register_forward_hook(without_expert_1)
    expected = outputs(twin, other)
    torch.testing.assert_close(outputs(model, other), expected)
    mg.shrink(model, example).save_pretrained(tmp_path)
    torch.testing.assert_close(outputs(model.from_pretrained(tmp_path), other), expected)
    assert model.config.num_local_experts == len(model.model.layers[0].mlp.experts.down_proj) == 3
