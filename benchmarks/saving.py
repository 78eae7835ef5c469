"""Sizes, times and memory of `mg.save` and `mg.load` on distilgpt2, which is downloaded.

Name some of `files`, `memory`, `checkpoints` and `switching` to run only those. Memory needs Linux.
"""

import copy
import ctypes
import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import peft
import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import maskgrad as mg
from benchmarks.timing import median_seconds, print_table
from maskgrad.integrations.transformers import MaskCallback

MODEL = "distilbert/distilgpt2"
TOKENS = torch.tensor([[464, 50254, 50255, 50256, 318]])


def pruned(base, sparsity=0.9):
    model = copy.deepcopy(base)
    return mg.prune(model, {"*": lambda weight: torch.rand(weight.shape) < sparsity})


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


def files(base, folder):
    half = copy.deepcopy(base).bfloat16()
    cases = [
        ("no masks", copy.deepcopy, base, None),
        ("90% pruned, float32", pruned, base, None),
        ("90% pruned, bfloat16", pruned, half, None),
        ('three token rows, `only="trainable"`', with_three_trained_rows, base, "trainable"),
    ]
    rows = [measure(label, make(on), on, only, folder) for label, make, on, only in cases]
    print_table(["distilgpt2", "bytes", "of the dense file", "save", "load"], rows)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth(function, *arguments):
    """How far the resident memory, with mapped files, rises during the call."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    function(*arguments)
    return resident("VmHWM") - before


def memory(base, folder):
    """Peaks with the model itself, over the bytes of the saved model's weights and masks."""
    path, rows = Path(folder, "model"), []
    weights = sum(parameter.nbytes for parameter in base.parameters())
    for sparsity in (0, 0.1, 0.5, 0.9):
        model = pruned(base, sparsity) if sparsity else base
        size = weights + bool(sparsity) * base.num_parameters()
        peaks = [size + growth(mg.save, model, path)]
        peaks.append(weights + growth(mg.load, copy.deepcopy(base), path))
        peaks.append(size + growth(mg.load, model, path))
        rows.append((f"{sparsity:.0%}", *(f"{peak / size:.2f}x" for peak in peaks)))
    print_table(["pruned", "save", "load into a plain model", "load into itself"], rows)


def with_lora(base):
    config = peft.LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return peft.get_peft_model(copy.deepcopy(base), config)


def as_many_values(base, lora):
    """A sparse fine-tune of the same weights, with as many trainable values."""
    count = lora.get_nb_trainable_parameters()[0]
    weights = {n: p for n, p in base.named_parameters() if re.search("c_(attn|fc).weight", n)}
    density = count / sum(weight.numel() for weight in weights.values())
    where = {name: torch.rand(weight.shape) < density for name, weight in weights.items()}
    return mg.train_only(copy.deepcopy(base), where)


def checkpoints(base, folder):
    lora = with_lora(base)
    runs = {
        "LoRA": (lora, []),
        "packed": (mg.pack(as_many_values(base, lora)), [MaskCallback(only="trainable")]),
    }
    rows = []
    for name, (model, callbacks) in runs.items():
        options = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(f"{folder}/{name}", report_to="none", **options)
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
        Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()
        size = sum(file.stat().st_size for file in Path(folder, name, "checkpoint-1").iterdir())
        values = sum(p.numel() for p in model.parameters() if p.requires_grad)
        rows.append((name, f"{values:,}", f"{size:,}"))
    print_table(["Trainer with AdamW", "values", "bytes of a checkpoint"], rows)


def switching(base, folder):
    lora, adapters = with_lora(base), ["default", "other"]
    makers = {
        "as many values as LoRA, at random": lambda: as_many_values(base, lora),
        "three token rows": lambda: mg.train_only(copy.deepcopy(base), {"*.wte.*": mg.at[-3:]}),
    }

    def switcher(make):
        model, tasks = copy.deepcopy(base), []
        for name in "ab":
            mg.save(make(), Path(folder, name), only="trainable")
            with mg.load(model, Path(folder, name)) as task:
                tasks.append(task)

        def switch():
            tasks[0].undo()
            tasks.reverse()
            tasks[0].redo()

        return switch

    def set_adapter():
        adapters.reverse()
        lora.set_adapter(adapters[0])

    contenders = {name: switcher(make) for name, make in makers.items()}
    lora.add_adapter("other", lora.peft_config["default"])
    times = median_seconds({"PEFT": set_adapter, **contenders}, warm_up=4)
    rows = [(name, f"{1e3 * t:.1f} ms", f"{t / times['PEFT']:.1f}x") for name, t in times.items()]
    print_table(["tasks", "a switch", "of set_adapter"], rows)


def main():
    torch.manual_seed(0)
    # A copy, since the loaded weights are mapped from their file.
    base = copy.deepcopy(AutoModelForCausalLM.from_pretrained(MODEL).eval())
    parts = {part.__name__: part for part in (files, memory, checkpoints, switching)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](base, folder)


if __name__ == "__main__":
    main()
