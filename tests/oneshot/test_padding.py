"""What stands at padded places, and what a loss or a loader does to a batch, changes nothing."""

import copy

import pytest
import torch
import transformers
from torch import nn

import maskgrad as mg
from tests.oneshot.models import assert_same_weights


def real_tokens(samples, length, shift=0):
    return torch.arange(length) < (torch.arange(samples)[:, None] * 2 + shift) % length + 1


def assert_padding_is_ignored(model, make_batch, **options):
    found = []
    for filler in (1, 7):
        twin, batches = copy.deepcopy(model), [make_batch(filler)]

        def run(batch, twin=twin):
            return twin(**batch)

        scores = mg.scores.wanda(twin, run, batches, **options)
        found.append((scores, mg.prune_oneshot(twin, run, batches, 0.5, **options)))
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-5)
    assert_same_weights(found[0][1], found[1][1], 1e-3)


def filled(real, filler, *features):
    x = torch.randn(*real.shape, *features, generator=torch.Generator().manual_seed(1))
    x[~real] = filler * torch.arange(features[-1], dtype=x.dtype)
    return x


class Rearranged(nn.Module):
    def __init__(self, layer, rearrange):
        super().__init__()
        self.layer, self.rearrange = layer, rearrange

    def forward(self, x, attention_mask):
        return self.layer(self.rearrange(x))


LAYOUTS = {
    "batch first": lambda: Rearranged(nn.Linear(8, 8), lambda x: x),
    "sequence first": lambda: Rearranged(nn.Linear(8, 8), lambda x: x.transpose(0, 1)),
    "flat": lambda: Rearranged(nn.Linear(8, 8), lambda x: x.flatten(0, 1)),
    "heads": lambda: Rearranged(nn.Linear(4, 8), lambda x: x.unflatten(2, (2, 4))),
    "channels first": lambda: Rearranged(nn.Conv1d(8, 8, 1), lambda x: x.mT),
}


@pytest.mark.parametrize("length", [6, 7], ids=["square", "oblong"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_additive", [False, True])
def test_any_layout(layout, length, is_additive):
    real = real_tokens(6, length)
    mask = ~real * -1e9 if is_additive else real.long()
    assert_padding_is_ignored(
        LAYOUTS[layout](), lambda filler: {"x": filled(real, filler, 8), "attention_mask": mask}
    )


@pytest.mark.parametrize("lengths", [(6, 6), (7, 5)], ids=str)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_both_sides_of_torchs_transformer(batch_first, lengths):
    source, target = real_tokens(6, lengths[0]), real_tokens(6, lengths[1], 3)

    def make_batch(filler):
        src, tgt = (filled(real, filler, 8) for real in (source, target))
        return {
            "src": src if batch_first else src.transpose(0, 1).contiguous(),
            "tgt": tgt if batch_first else tgt.transpose(0, 1).contiguous(),
            "src_key_padding_mask": ~source,
            "memory_key_padding_mask": ~source,
            "tgt_key_padding_mask": ~target,
        }

    assert_padding_is_ignored(nn.Transformer(8, 2, 2, 2, 8, batch_first=batch_first), make_batch)


SEQ2SEQ = {
    "t5": {"d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2},
    "bart": {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 8}.items()
    },
}


@pytest.mark.parametrize("lengths", [(6, 6), (7, 5)], ids=str)
@pytest.mark.parametrize("kind", SEQ2SEQ)
@pytest.mark.parametrize("marked_by", ["decoder_attention_mask", "labels"])
def test_both_sides_of_an_encoder_decoder(kind, lengths, marked_by):
    config = transformers.AutoConfig.for_model(kind, vocab_size=40, d_model=8, **SEQ2SEQ[kind])
    source, target = real_tokens(6, lengths[0]), real_tokens(6, lengths[1], 3)
    ids = [torch.randint(8, 40, real.shape) for real in (source, target)]

    def make_batch(filler):
        return {
            "input_ids": ids[0].where(source, filler),
            "attention_mask": source.long(),
            "decoder_input_ids": ids[1].where(target, filler),
            marked_by: ids[1].where(target, -100) if marked_by == "labels" else target.long(),
        }

    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    assert_padding_is_ignored(model, make_batch, params=weights_of_blocks(model))


def weights_of_blocks(model):
    layers = {name: m for name, m in model.named_modules() if name != "lm_head"}
    return [f"{name}.weight" for name, m in layers.items() if isinstance(m, nn.Linear)]


CALLS = {
    "grasp": mg.scores.grasp,
    "wanda": mg.scores.wanda,
    "oneshot": lambda *arguments: mg.prune_oneshot(*arguments, 0.5).state_dict(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("reuses_memory", [False, True])
def test_a_loss_and_a_loader_may_change_their_batches(call, reuses_memory):
    model, data = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(3, 16, 8)
    twin, slot = copy.deepcopy(model), torch.empty(16, 8)
    expected = CALLS[call](twin, lambda x: twin(x - 1).square().sum(), data)
    batches = ({"x": slot.copy_(x)} for x in data) if reuses_memory else [{"x": x} for x in data]
    found = CALLS[call](model, lambda b: model(b.pop("x").sub_(1)).square().sum(), batches)
    torch.testing.assert_close(found, expected)
