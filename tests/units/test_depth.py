"""Branches and blocks that have no unit left."""

import copy

import pytest
import torch
from torch import nn

import maskgrad as mg
from tests.units.models import size
from tests.units.test_zoo import assert_close, generated
from tests.units.zoo import ZOO, counted_macs, outputs


def emptied(name, *patterns):
    family = ZOO[name]
    model, example = family.build(), family.draw(0)
    units = mg.Units(model, example)
    groups = [g for g in units.groups if any(p in g.name for p in patterns) and not g.counts[0]]
    keep = {group: torch.zeros(group.size, dtype=torch.bool) for group in groups}
    return mg.prune(model, keep=units.masks(keep)), example, units.macs_of(keep)


def check_shrinking(name, model, example, tmp_path):
    masked, other = copy.deepcopy(model), ZOO[name].draw(1)
    optimizer = torch.optim.Adam(model.named_parameters())
    assert_close(outputs(mg.shrink(model, example, optimizer), other), outputs(masked, other))
    if model.can_generate():
        assert_close(generated(model, other), generated(masked, other, use_cache=False))
    for saved in (masked, model):
        mg.save(saved, tmp_path / "saved")
        fresh = ZOO[name].build()
        before = outputs(fresh, other), repr(fresh)
        with mg.load(fresh, tmp_path / "saved"):
            assert_close(outputs(fresh, other), outputs(masked, other))
            assert repr(fresh) == repr(saved)
        assert_close(outputs(fresh, other), before[0])
        assert repr(fresh) == before[1]
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    outputs(model.train(), other)[0].square().mean().backward()
    optimizer.step()
    model.eval()


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("bert", "layer.0."),
        ("vit", "layers.1."),
        ("llama", "layers.0."),
        ("gemma2", "layers.0."),
        ("gpt2", "h.0."),
        ("bart", "decoder.layers.0."),
        ("resnet", "stages.0.layers.1."),
    ],
)
def test_a_block_without_branches_goes_and_the_config_says_so(name, block, tmp_path):
    model, example, macs = emptied(name, block)
    blocks = next(m for path, m in model.named_modules() if path.endswith(block[:-3]))
    check_shrinking(name, model, example, tmp_path)
    assert len(blocks) == 1 and counted_macs(model, example) <= 1.01 * macs
    model.save_pretrained(tmp_path)
    assert_close(outputs(model.from_pretrained(tmp_path), example), outputs(model, example))


@pytest.mark.parametrize(
    ("name", "branches"),
    [
        ("bert", ["0.attention", "1.intermediate"]),
        ("llama", ["0.self_attn", "1.mlp"]),
        ("gemma2", ["0.self_attn"]),
        ("bart", ["decoder.layers.0.self_attn", "decoder.layers.1.encoder_attn", "0.fc1"]),
        ("t5", ["decoder.block.0.layer.2"]),
        ("llama", ["layers"]),
    ],
)
def test_a_branch_without_units_goes(name, branches, tmp_path):
    model, example, macs = emptied(name, *branches)
    check_shrinking(name, model, example, tmp_path)
    assert counted_macs(model, example) == pytest.approx(macs, rel=0.01)
    assert mg.Units(model, example).macs == pytest.approx(macs, rel=0.01)
    with pytest.raises(mg.MaskError, match="no config builds"):
        model.save_pretrained(tmp_path)


def test_a_branch_that_is_pruned_by_hand_leaves_its_bias(tmp_path):
    model, example = ZOO["vit"].build(), ZOO["vit"].draw(0)
    bias = model.vit.layers[0].attention.o_proj.bias.detach().clone()
    mg.prune(model, {"*.0.attention.o_proj.weight": True})
    check_shrinking("vit", model, example, tmp_path)
    torch.testing.assert_close(model.vit.layers[0].attention.bias, bias, rtol=0, atol=2e-3)
    assert size(model.vit.layers[0].attention) == 64


def test_a_shrunk_model_shrinks_again(tmp_path):
    model, example, _ = emptied("bert", "0.attention")
    mg.shrink(model, example)
    mg.prune(model, keep=mg.Units(model, example).select(mg.scores.magnitude(model), 0.5))
    mg.shrink(model, example)
    mg.save(model, tmp_path / "saved")
    mg.load(fresh := ZOO["bert"].build(), tmp_path / "saved")
    assert_close(outputs(fresh, example), outputs(model, example))
    assert model.bert.embeddings.word_embeddings.embedding_dim == 32


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, x):
        return x + self.branch(x)


def test_one_ranking_removes_the_worst_block():
    model, x = nn.Sequential(Residual(), Residual(), Residual()), torch.randn(3, 4)
    units, expected = mg.Units(model, x), model[2](model[0](x))
    scores = {group: torch.rand(8) + (place != 1) for place, group in enumerate(units.groups)}
    assert all(
        mask.any() for mask in units.select(scores, 1 / 3, "global", min_density=0.1).values()
    )
    mg.shrink(mg.prune(model, keep=units.select(scores, 1 / 3, "global")), x)
    assert len(model) == 2 and model(x).equal(expected)


def test_the_work_of_units_grows_in_proportion_to_the_depth():
    def torch_calls(depth):
        sizes = []

        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), keywords=None):
                sizes.append(1)
                return function(*arguments, **keywords or {})

        model = nn.Sequential(*(Residual() for _ in range(depth)))
        with Counting():
            mg.Units(model, torch.randn(1, 4))
        return len(sizes)

    assert torch_calls(40) < 4.2 * torch_calls(10)
