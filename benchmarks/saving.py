"""File sizes and times of `mg.save` and `mg.load` on distilgpt2, which is downloaded."""

import copy
import os
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModelForCausalLM

import maskgrad as mg
from benchmarks.timing import median_seconds, print_table

MODEL = "distilbert/distilgpt2"
TOKENS = torch.tensor([[464, 50254, 50255, 50256, 318]])


def pruned(base):
    model = copy.deepcopy(base)
    return mg.prune(model, {"*": lambda weight: torch.rand(weight.shape) < 0.9})


def with_three_trained_rows(base):
    model = mg.train_only(copy.deepcopy(base), {"transformer.wte.weight": mg.at[-3:]})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model


def measure(label, model, base, only, folder):
    ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
    plain = copy.deepcopy(base)

    def save_plain():
        save_model(plain, theirs)
        with theirs.open("rb+") as file:
            os.fsync(file.fileno())

    options = {"seconds": 0, "min_rounds": 3, "warm_up": 1}
    saving = median_seconds(
        {"ours": lambda: mg.save(model, ours, only), "theirs": save_plain}, **options
    )
    before = base(TOKENS).logits
    with mg.load(base, ours):
        assert base(TOKENS).logits.equal(model(TOKENS).logits)
    assert base(TOKENS).logits.equal(before)
    fresh = copy.deepcopy(base)
    loading = median_seconds(
        {"ours": lambda: mg.load(fresh, ours), "theirs": lambda: load_model(plain, theirs)},
        **options,
    )
    size = ours.stat().st_size
    times = (f"{t['ours']:.2f} s ({t['ours'] / t['theirs']:.1f}x)" for t in (saving, loading))
    return label, f"{size:,}", f"{size / theirs.stat().st_size:.3%}", *times


def main():
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    half = copy.deepcopy(base).bfloat16()
    cases = [
        ("no masks", copy.deepcopy, base, None),
        ("90% pruned, float32", pruned, base, None),
        ("90% pruned, bfloat16", pruned, half, None),
        ('three token rows, `only="trainable"`', with_three_trained_rows, base, "trainable"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(label, make(on), on, only, folder) for label, make, on, only in cases]
    print_table(["distilgpt2", "bytes", "of the dense file", "save", "load"], rows)


if __name__ == "__main__":
    main()
