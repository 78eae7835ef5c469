"""Prune 90% of a pretrained ResNet-50, pack it, and compare time, bytes and outputs.

It downloads microsoft/resnet-50, and needs `maskgrad[examples,transformers]`.
"""

import copy
import statistics
import time

import torch
from matplotlib import cbook, image
from rich import print
from rich.table import Table
from transformers import AutoModelForImageClassification

import maskgrad as mg


def photograph():
    """The portrait that ships with matplotlib, as ImageNet's models expect an image."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.tensor(image.imread(file)) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return torch.nn.functional.interpolate(pixels.permute(2, 0, 1)[None], 224, mode="area")


def milliseconds(models, x, repeats):
    """The median time of each model, taking turns."""
    times = [[] for _ in models]
    for _ in range(repeats):
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(x)
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in times]


def megabytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def main(name="microsoft/resnet-50", repeats=20):
    dense = AutoModelForImageClassification.from_pretrained(name).eval()
    # The faster memory format for dense and packed models alike. Choose it before packing.
    dense.to(memory_format=torch.channels_last)
    keep = mg.select(mg.scores.magnitude(dense), sparsity=0.9, scope="layer")
    pruned = mg.prune(copy.deepcopy(dense), keep=keep)
    packed = mg.pack(copy.deepcopy(pruned))

    models, x = {"Dense": dense, "Pruned": pruned, "Pruned and packed": packed}, photograph()
    with torch.no_grad():
        expected, got = pruned(x).logits, packed(x).logits
        times = milliseconds(models.values(), x, repeats)
    table = Table("ResNet-50", "One image", "Speed-up", "Parameters and buffers")
    for (title, model), own in zip(models.items(), times, strict=True):
        table.add_row(title, f"{own:.0f} ms", f"{times[0] / own:.2f}", f"{megabytes(model):.1f} MB")
    print(table)
    same = got.topk(5).indices.equal(expected.topk(5).indices)
    print(
        f"Packing changes the logits by {(got - expected).norm() / expected.norm():.0e} of their "
        f"norm, and {'keeps' if same else 'changes'} the five best classes."
    )
    print("Pruning this much at once ruins the accuracy: fine-tune the packed model to regain it.")
    return pruned, packed


if __name__ == "__main__":
    main()
