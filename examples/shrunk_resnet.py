"""Cut a pretrained ResNet-50 to half its multiply-adds, and load the result into a fresh one.

It downloads microsoft/resnet-50, and needs `maskgrad[examples,transformers]`.
"""

import copy
from pathlib import Path

import torch
from packed_resnet import megabytes, milliseconds, photograph
from transformers import AutoModelForImageClassification

import maskgrad as mg


def main(name="microsoft/resnet-50", repeats=20):
    dense, x = AutoModelForImageClassification.from_pretrained(name).eval(), photograph()
    units = mg.Units(dense, x)
    print(units)
    keep = units.select(mg.scores.magnitude(dense), keep_macs=0.5, multiple=8)
    masked = mg.prune(copy.deepcopy(dense), keep=keep)
    shrunk = mg.shrink(copy.deepcopy(masked), x)

    Path("outputs").mkdir(exist_ok=True)
    mg.save(shrunk, "outputs/shrunk.safetensors")
    loaded = AutoModelForImageClassification.from_config(dense.config).eval()
    mg.load(loaded, "outputs/shrunk.safetensors")

    models = {"Dense": dense, "Masked": masked, "Shrunk and loaded": loaded}
    with torch.no_grad():
        expected, got = masked(x).logits, loaded(x).logits
        times = milliseconds(models.values(), x, repeats)
    for (title, model), own in zip(models.items(), times, strict=True):
        print(f"{title:18} {own:4.0f} ms {megabytes(model):6.1f} MB")
    print(f"Shrinking changes the logits by {(got - expected).norm() / expected.norm():.0e}.")
    print("Dropping the channels costs accuracy: fine-tune the small model to regain it.")
    return masked, loaded


if __name__ == "__main__":
    main()
