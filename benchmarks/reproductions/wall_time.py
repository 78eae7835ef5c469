"""The time of an epoch in the SET experiment, rewiring included, against the dense network."""

import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.reproductions import data, evolution
from benchmarks.timing import median_seconds, print_table


def train_epoch(train_on, train_set):
    for batch in data.batches(train_set, evolution.BATCH, 1):
        train_on(*batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=data.DEBIAN_FOLDER)
    train_set, _ = evolution.subsets(parser.parse_args().data)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    epochs, sizes = {}, {}
    for method in ("dense", "fixed sparse", "SET"):
        model, train_on = evolution.make_trainer(method)
        epochs[method] = partial(train_epoch, train_on, train_set)
        sizes[method] = sum(parameter.numel() for parameter in model.parameters())
    seconds = median_seconds(epochs, warm_up=1)
    rows = [
        [method, f"{sizes[method]:,}", f"{1e3 * time:.0f} ms", f"{seconds['dense'] / time:.1f}"]
        for method, time in seconds.items()
    ]
    print_table(["Network", "Parameters", "Epoch", "Speed-up"], rows)


if __name__ == "__main__":
    main()
