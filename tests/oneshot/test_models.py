"""Whole models: the order of blocks, the work that it takes, and what is left out."""

import copy
import gc
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import maskgrad as mg
from tests.oneshot.models import IDS, assert_same_weights, language_model, prune_in_turn


class Stack(nn.Module):
    """Repeated blocks, with `link(block, x)` as the code around each."""

    def __init__(self, link, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(depth)
        )
        self.link = link

    def forward(self, x):
        for block in self.blocks:
            x = self.link(block, x)
        return x


def scale_through_attribute(block, x):
    scale = len(x)
    block[1].forward = lambda hidden: hidden * scale
    return block(x)


LINKS = {
    "plain": lambda block, x: block(x),
    "residual": lambda block, x: x + block(x),
    "in place": lambda block, x: block(x).abs_(),
    "twice": lambda block, x: block(block(x)),
    "by batch": lambda block, x: block(x) if len(x) > 20 or block[0].bias[0] > 0 else block(-x),
    "attribute": scale_through_attribute,
}


def exact_wanda(model, run, batches, blocks):
    """With the whole model run for each block, and nothing of `prune_oneshot`."""
    for params in blocks:
        scores = mg.scores.wanda(model, run, batches, params)
        mg.prune(model, keep=mg.select(scores, 0.5, scope="row"))
    return model


@pytest.mark.parametrize("link", LINKS)
def test_each_block_sees_the_pruned_earlier_ones(link):
    model = Stack(LINKS[link])
    twin, batches = copy.deepcopy(model), [torch.randn(size, 8) for size in (30, 5, 12)]
    errors, expected = {}, {}
    mg.prune_oneshot(model, model, iter(batches), 0.5, "wanda", report=errors.__setitem__)
    for number in range(3):
        dense, inputs = copy.deepcopy(twin.blocks[number][2].weight), []
        with twin.blocks[number][2].register_forward_pre_hook(lambda _, x, to=inputs: to.extend(x)):
            scores = mg.scores.wanda(twin, twin, batches, f"blocks.{number}.*.weight")
        mg.prune(twin, keep=mg.select(scores, 0.5, scope="row"))
        x, change = torch.cat(inputs), twin.blocks[number][2].weight - dense
        expected[f"blocks.{number}.2.weight"] = (x @ change.T).norm() / (x @ dense.T).norm()
    assert_same_weights(model, twin, 0)
    assert_close({name: torch.tensor(errors[name]) for name in expected}, expected)
    assert not any("forward" in vars(block) for block in model.blocks)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gpt_oss"])
def test_language_models_with_caches_and_sliding_windows(kind):
    model, twin = language_model(kind), language_model(kind)
    calls = []
    mg.prune_oneshot(model, lambda ids: calls.append(0) or model(ids), IDS, 0.5, "wanda")
    names = [name for name in mg.scores.magnitude(twin) if "head" not in name]
    blocks = [[name for name in names if f".{number}." in name] for number in range(3)]
    assert_same_weights(model, exact_wanda(twin, twin, IDS, blocks), 0)
    assert len(calls) == 3 + len(IDS)


def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(
        vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2
    )
    model = transformers.T5ForConditionalGeneration(config)
    twin = copy.deepcopy(model)
    mg.prune_oneshot(model, lambda x: model(x, decoder_input_ids=x), IDS, 0.5, "wanda")
    names = list(mg.scores.magnitude(twin))
    starts = [f"{side}coder.block.{number}" for side in ("en", "de") for number in range(2)]
    blocks = [[name for name in names if name.startswith(start)] for start in starts]
    assert_same_weights(
        model, exact_wanda(twin, lambda x: twin(x, decoder_input_ids=x), IDS, blocks)
    )


def test_torchs_transformer_and_a_network_with_norms():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(
        nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(True), nn.TransformerEncoder(layer, 2)
    )
    twin, batches = copy.deepcopy(model), torch.randn(2, 9, 4, 8)
    mg.prune_oneshot(model, model, batches, 0.5, "sparsegpt")
    names = list(mg.scores.magnitude(twin))
    prune_in_turn(twin, twin, batches, [names[:1], names[1:5], names[5:]], 0.5, "sparsegpt")
    assert_same_weights(model, twin)
    assert model.training and model[1].num_batches_tracked == 0
    assert list(mg.masks(model)) == names


@pytest.mark.parametrize("kind", ["llama", "sequential"])
def test_work_is_linear_in_depth(kind):
    def most_calls_of_a_layer(depth):
        if kind == "llama":
            model, batches = language_model(num_hidden_layers=depth), IDS
        else:
            model = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(4, 4), nn.Tanh())))
            batches = torch.randn(2, 5, 4)
        calls = Counter()
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda module, *_: calls.update([module]))
        mg.prune_oneshot(model, model, batches, 0.5, "wanda")
        return max(calls.values())

    assert most_calls_of_a_layer(20) == most_calls_of_a_layer(2)


def test_memory_does_not_grow_with_depth():
    def peak(depth):
        model, peaks = language_model(num_hidden_layers=depth), []

        def floats():
            found = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cpu]
            dense = [t for t in found if t.dtype == torch.float32 and t.layout == torch.strided]
            return sum(t.nbytes for t in dense)

        def measure(name, _):
            if name.endswith(f".{depth - 1}.mlp.down_proj.weight"):
                peaks.append(floats() - start)

        gc.collect()
        start = floats()
        mg.prune_oneshot(model, model, IDS.repeat(1, 8, 1), 0.5, "wanda", report=measure)
        return peaks[0]

    # A block's activations take 98 kB, and the samples of its first output 4 kB.
    assert peak(8) - peak(2) < 6 * 6000


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@pytest.mark.parametrize("form", ["dict", "keyword"])
def test_padding_does_not_count(kind, form):
    model, twin = language_model(kind), language_model(kind)
    ids, lengths = IDS.flatten(0, 1), torch.arange(5, 17)
    mask = (torch.arange(16) < lengths[:, None]).long()
    errors, expected = {}, {}
    if form == "dict":
        run, batch = lambda b: model(**b), {"input_ids": ids, "attention_mask": mask}
    else:
        run, batch = lambda b: model(b[0], attention_mask=b[1]), (ids, mask)
    mg.prune_oneshot(model, run, [batch], 0.5, "wanda", report=errors.__setitem__)
    rows = [row[None, :length] for row, length in zip(ids, lengths, strict=True)]
    mg.prune_oneshot(twin, twin, rows, 0.5, "wanda", report=expected.__setitem__)
    assert errors == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast", "inference mode"])
def test_precisions_and_modes(precision):
    model = language_model(dtype=getattr(torch, precision) if "16" in precision else torch.float32)
    errors, expected, twin = {}, {}, language_model()
    modes = {"autocast": torch.autocast("cpu"), "inference mode": torch.inference_mode()}
    run = modes.get(precision, torch.enable_grad())(lambda ids: model(ids))
    mg.prune_oneshot(model, run, IDS, 0.5, "sparsegpt", report=errors.__setitem__)
    mg.prune_oneshot(twin, twin, IDS, 0.5, "sparsegpt", report=expected.__setitem__)
    assert sum(errors.values()) == pytest.approx(sum(expected.values()), rel=0.05)
    model(IDS[0], labels=IDS[0]).loss.backward()


def test_a_copy_of_each_block_runs_on_the_device():
    model, twin = language_model("mixtral"), language_model("mixtral")
    parameters = list(model.parameters())
    mg.prune_oneshot(model, model, IDS, 0.5, "sparsegpt", device="cpu")
    assert_same_weights(model, mg.prune_oneshot(twin, twin, IDS, 0.5, "sparsegpt"))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_is_left_out_unless_named(is_tied):
    model = language_model(tie_word_embeddings=is_tied)
    mg.prune_oneshot(model, model, IDS, 0.5, "wanda", exclude="*.mlp.*")
    assert {name.split(".")[3] for name in mg.masks(model)} == {"self_attn"}
    mg.prune_oneshot(model, model, IDS, 0.5, "wanda", params="lm_head.weight")
    assert mg.trainable(model.lm_head.weight).sum() == 40 * 16 // 2


def test_a_router_a_handmade_head_and_an_idle_expert():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(8, 2)
            self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

        def forward(self, x):
            return self.experts[0](x) * self.gate(x)[..., :1]

    model = nn.Sequential(nn.Embedding(40, 8), Mixture(), nn.Linear(8, 40))
    idle = model[1].experts[1].weight.detach().clone()
    with pytest.warns(mg.MaskWarning, match=r"^1.experts.1.weight: got no input"):
        mg.prune_oneshot(model, model, IDS, 0.5)
    assert list(mg.masks(model)) == ["1.experts.0.weight", "1.experts.1.weight"]
    assert model[1].experts[1].weight.equal(idle * mg.select(idle.abs(), 0.5))


def test_a_terminal_shows_progress_and_errors(monkeypatch, capsys):
    monkeypatch.setattr("maskgrad.pruning.scores.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    layer = nn.Linear(4, 4)
    mg.prune_oneshot(layer, layer, [torch.randn(8, 4)], 0.5)
    assert "Pruning weight: error" in capsys.readouterr().err
