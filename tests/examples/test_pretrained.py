"""The examples that download a model, each given a folder with a tiny one instead."""

import random
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

WORDS = ["The", "sweet,", "red", "grows", "on", "trees.", "coast", "busy", "harbour", "legs"]


def text_of(words):
    return " ".join(random.Random(0).choices(words, k=2500))


TEXT = text_of(WORDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A GPT-2 of characters, trained for a moment, so that it has something to lose."""
    folder = tmp_path_factory.mktemp("gpt2")
    vocabulary = {token: i for i, token in enumerate(["<end>", *sorted(set(TEXT))])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])),
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    )
    torch.manual_seed(0)
    sizes = {"n_positions": 128, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **sizes
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    rows = torch.tensor(tokenizer(TEXT)["input_ids"]).unfold(0, 128, 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in torch.randint(len(rows), (120, 4)):
        optimizer.zero_grad()
        model(rows[batch], labels=rows[batch]).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def arguments(folder, text):
    Path("text.txt").write_text(text, "utf-8")
    return ["--model", str(folder), "--text", "text.txt"]


def test_pruning_half_of_a_language_model_costs_a_little(example, folder):
    perplexities = example("prune_language_model").main(arguments(folder, TEXT))
    assert len(set(perplexities.values())) == 4
    dense, refitted = perplexities.pop("dense"), perplexities.pop("admm")
    assert refitted == pytest.approx(dense, rel=0.02)
    assert all(max(dense, refitted) < pruned < 2 * dense for pruned in perplexities.values())


def test_a_fisher_mask_learns_more_than_a_random_one(example, folder):
    new_task = arguments(folder, text_of(WORDS[:3]))
    perplexities = example("fisher_fine_tuning").main(new_task, density=0.02)
    assert perplexities["Fisher"] < min(perplexities["random"], perplexities["pretrained"])


def test_new_tokens_train_their_own_rows_alone(example, folder, capsys):
    losses = example("new_tokens").main(folder, steps=20)
    assert losses[-1] < losses[0] - 0.05
    lines = capsys.readouterr().out.splitlines()
    assert "Training 96 values" in lines
    assert "Old rows bit-identical: True" in lines
    assert "Output head still tied: True" in lines


@pytest.fixture
def resnet(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[64, 128], depths=[1, 1], num_labels=10
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    return tmp_path


def test_a_shrunk_resnet_loads_smaller_and_computes_the_same(example, resnet):
    masked, loaded = example("shrunk_resnet").main(resnet, repeats=1)
    assert loaded.num_parameters() < 0.75 * masked.num_parameters()
    with torch.no_grad():
        x = torch.randn(2, 3, 64, 64)
        torch.testing.assert_close(loaded(x).logits, masked(x).logits)


def test_a_packed_resnet_is_smaller_and_computes_the_same(example, resnet):
    packed_resnet = example("packed_resnet")
    pruned, packed = packed_resnet.main(resnet, repeats=1)
    assert packed_resnet.megabytes(packed) < packed_resnet.megabytes(pruned) / 2
    with torch.no_grad():
        x = packed_resnet.photograph()
        torch.testing.assert_close(packed(x).logits, pruned(x).logits)


def test_the_compressed_encoder_is_smaller_and_is_evaluated(example, folder, tmp_path, monkeypatch):
    def seconds_of(model, original, example):
        blocks = [sum(p.numel() for p in each.h.parameters()) for each in (model, original)]
        return blocks[0] / blocks[1], 1.0

    for module in ("targets", "compressing"):
        monkeypatch.setattr(f"maskgrad.compression.{module}.seconds_of", seconds_of)
    lines = (" ".join(random.Random(n).choices(WORDS, k=32)) for n in range(200))
    monkeypatch.setattr(example("language"), "reference", lambda: "\n".join(lines))
    transformers.AutoModel.from_pretrained(folder).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<end>").save_pretrained(tmp_path)
    report = example("compress_embeddings").main(str(tmp_path), minutes=0.01, queries=8)
    assert report.speedup >= 1.5 and report.agreement > 0.9
    assert all(0 <= accuracy <= 1 for accuracy in report.evaluation)
