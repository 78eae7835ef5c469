"""A small CNN on Fashion-MNIST at half its multiply-adds, with the units chosen in three ways.

Run as `python -m benchmarks.reproductions.channels`.
"""

import argparse
import copy
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch import nn

import maskgrad as mg
from benchmarks.reproductions import data
from benchmarks.timing import print_table

EPOCHS, TUNING_EPOCHS, BATCH = 3, 2, 128
EXAMPLE = torch.zeros(1, 1, 28, 28)


def make_cnn():
    layers = []
    for inputs, outputs, stride in ((1, 16, 2), (16, 32, 2), (32, 32, 1)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(32 * 49, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def train(model, train_set, epochs):
    steps = epochs * (len(train_set[1]) // BATCH)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train().to(memory_format=torch.channels_last)
    for images, labels in data.batches(train_set, BATCH, epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model, test_set):
    guesses = torch.cat([model.eval()(images).argmax(1) for images in test_set[0].split(500)])
    return 100 * float((guesses == test_set[1]).double().mean())


def by_scores(model, score):
    keep = mg.Units(model, EXAMPLE).select(score(model), keep_macs=0.5)
    return mg.shrink(mg.prune(model, keep=keep), EXAMPLE)


def by_torch_pruning(dense):
    """At the least ratio, in hundredths, that halves the multiply-adds."""
    for percent in range(25, 100):
        model = copy.deepcopy(dense).to(memory_format=torch.contiguous_format)
        importance = tp.importance.GroupMagnitudeImportance()
        options = {"pruning_ratio": percent / 100, "ignored_layers": [model[-1]]}
        tp.pruner.BasePruner(model, EXAMPLE, importance, **options).step()
        if mg.summary(model, EXAMPLE).macs <= mg.summary(dense, EXAMPLE).macs / 2:
            break
    return model


METHODS = {
    "dense, trained on as long": lambda model: model,
    "magnitude": lambda model: by_scores(model, mg.scores.magnitude),
    "random units": lambda model: by_scores(model, mg.scores.random),
    "Torch-Pruning": by_torch_pruning,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data.DEBIAN_FOLDER)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    train_set, test_set = (
        (images.view(-1, 1, 28, 28), labels)
        for images, labels in data.load_standardised(options.data)
    )
    macs, before, after = {}, {}, {}
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        dense = train(make_cnn(), train_set, EPOCHS)
        for name, method in METHODS.items():
            model = method(copy.deepcopy(dense).eval())
            macs[name] = mg.summary(model, EXAMPLE).macs
            before.setdefault(name, []).append(accuracy(model, test_set))
            # Each method is tuned on the same batches.
            torch.manual_seed(1000 + seed)
            train(model, train_set, TUNING_EPOCHS)
            after.setdefault(name, []).append(accuracy(model, test_set))

    def spread(values):
        return f"{statistics.mean(values):.2f} ({min(values):.2f}-{max(values):.2f})"

    rows = [(name, f"{macs[name]:,}", spread(before[name]), spread(after[name])) for name in macs]
    print_table(["Units", "Multiply-adds", "Before fine-tuning", "After"], rows)


if __name__ == "__main__":
    main()
