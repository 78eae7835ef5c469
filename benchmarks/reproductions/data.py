"""Fashion-MNIST (Xiao, Rasul and Vollgraf of Zalando Research, MIT licence), from its IDX files."""

import functools
import gzip
import math
from pathlib import Path

import numpy as np
import torch

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


@functools.cache
def load(folder):
    """Return `(train, test)`, each a pair of flat images from 0 to 1 and their labels."""
    return tuple(
        (
            _read(folder, f"{part}-images-idx3-ubyte", (count, 28, 28)).flatten(1) / 255,
            _read(folder, f"{part}-labels-idx1-ubyte", (count,)).long(),
        )
        for part, count in (("train", 60_000), ("t10k", 10_000))
    )


@functools.cache
def load_standardised(folder):
    train, test = load(folder)
    std, mean = torch.std_mean(train[0])
    return tuple(((images - mean) / std, labels) for images, labels in (train, test))


def batches(data, size, epochs):
    """Yield shuffled batches, all of the full size."""
    images, labels = data
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(size)[: len(labels) // size]:
            yield images.index_select(0, rows), labels[rows]


def _read(folder, name, shape):
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise SystemExit(
            f"{folder} has no {name}.gz. Install Debian's dataset-fashion-mnist, or pass --data "
            "with the folder of the four Fashion-MNIST files."
        )
    header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
    size = len(header) + math.prod(shape)
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            content = file.read(size + 1)
    except (OSError, EOFError) as error:
        raise SystemExit(f"{path} cannot be read: {error}") from error
    if not content.startswith(header) or len(content) != size:
        raise SystemExit(f"{path} is not Fashion-MNIST's {name}, of {shape} bytes.")
    return torch.frombuffer(bytearray(content[len(header) :]), dtype=torch.uint8).view(shape)
