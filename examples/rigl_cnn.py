"""Train a CNN on real digits twice: dense, and with RigL on packed weights that are 90% absent."""

import copy
import time

import digits
import torch
from rich import print
from rich.progress import track
from rich.table import Table
from torch import nn

import maskgrad as mg


def cnn(width):
    def block(inputs, outputs, size=3, stride=1):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *block(1, 32, size=5, stride=2),
        *block(32, width, stride=2),
        *block(width, width),
        *block(width, width),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(width * 3 * 3, 10),
    ).to(memory_format=torch.channels_last)


def make_sparse(model):
    """The first and the last layer are small, and stay dense."""
    scores = mg.scores.random(model, exclude=["1.weight", "15.weight"])
    return mg.pack(mg.prune(model, keep=mg.select(scores, sparsity=0.9, scope="layer")))


def seconds_to_train(model, data, epochs, title, rewires):
    steps = [batch for _ in range(epochs) for batch in digits.batches(data, 64)]
    # The first pass of a packed model compiles the kernels, once per machine.
    copy.deepcopy(model)(steps[0][0]).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
    start, schedules = time.perf_counter(), [rates]
    if rewires:
        end = len(steps) * 3 // 4
        schedules.append(mg.schedules.RigL(model, optimizer, end=end, every=min(20, end // 2)))
    for images, labels in track(steps, f"{title:<34}"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        for schedule in schedules:
            schedule.step()
    return time.perf_counter() - start


def race(train, held_out, epochs, width):
    """Train both from the same first weights, and print what each took and reached."""
    dense = cnn(width)
    models = {"Dense CNN": dense, "RigL on packed weights": make_sparse(copy.deepcopy(dense))}
    times = [
        seconds_to_train(model, train, epochs, title, rewires=model is not dense)
        for title, model in models.items()
    ]
    table = Table("Model", "Parameters", "Held-out", "Training", "Speed-up")
    for (title, model), seconds in zip(models.items(), times, strict=True):
        size = sum(parameter.numel() for parameter in model.parameters())
        accuracy, speed_up = digits.accuracy(model, held_out), times[0] / seconds
        table.add_row(title, f"{size:,}", f"{accuracy:.1f}%", f"{seconds:.1f} s", f"{speed_up:.1f}")
    print(table)
    return models.values()


def main(epochs=3, width=128):
    torch.manual_seed(0)
    return race(*digits.load(), epochs, width)


if __name__ == "__main__":
    main()
