"""Segment drawn shapes whose labels have an ignore region, and watch the loss of each class.

The dots cover few pixels, so a mean over pixels is slow to notice them. A mean over the classes'
own losses gives them the same say as the background, and so does a Dice loss.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import nn

import maskgrad as mg

CLASSES = ["background", "disc", "square", "dot"]
COLOURS = ["#9aa0a6", "#1f77b4", "#2ca02c", "#d62728"]
IGNORE = 255
SIZE = 32


def draw(count):
    """Noisy images, their labels with a band left unlabelled, and the complete labels."""
    pixels = torch.stack(torch.meshgrid(*[torch.arange(SIZE)] * 2, indexing="ij"))
    truth = torch.zeros(count, SIZE, SIZE, dtype=torch.int64)
    for label, (norm, radius) in enumerate([(2, 6.5), (torch.inf, 5), (2, 1.5)], start=1):
        centres = torch.randint(3, SIZE - 3, (count, 2, 1, 1))
        truth[(pixels - centres).float().norm(norm, dim=1) <= radius] = label
    tints = torch.tensor([[0.3, 0.3, 0.3], [0.3, 0.4, 0.7], [0.3, 0.7, 0.4], [0.7, 0.4, 0.4]])
    images = tints[truth].movedim(-1, 1) + 0.15 * torch.randn(count, 3, SIZE, SIZE)
    band = (pixels[1] - torch.randint(SIZE, (count, 1, 1))).abs() < 5
    return images, truth.masked_fill(band, IGNORE), truth


def build():
    return nn.Sequential(
        *(nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU()),
        nn.Conv2d(12, len(CLASSES), 1),
    )


def class_losses(logits, labels):
    return mg.group_loss(
        F.cross_entropy,
        logits,
        labels,
        keep=labels != IGNORE,
        groups=labels,
        num_groups=len(CLASSES),
        return_counts=True,
    )


def mean_over_pixels(logits, labels):
    return mg.masked_loss(F.cross_entropy, logits, labels, keep=labels != IGNORE)


def mean_over_classes(logits, labels):
    losses, counts = class_losses(logits, labels)
    return losses.sum() / counts.count_nonzero().clamp(min=1)


def cross_entropy_and_dice(logits, labels):
    scores = mg.ops.dice(logits.softmax(1), labels, keep=labels != IGNORE)
    return mean_over_pixels(logits, labels) + 1 - scores.mean()


def train(criterion, steps):
    """Return the trained model and the loss of each class at each step."""
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def audited_step():
        images, labels, _ = draw(8)
        logits = model(images)
        return criterion(logits, labels), logits, labels != IGNORE

    print(mg.audit(model, audited_step, optimizer))
    history = []
    for _ in range(steps):
        images, labels, _ = draw(8)
        logits = model(images)
        optimizer.zero_grad()
        criterion(logits, labels).backward()
        optimizer.step()
        history.append(class_losses(logits.detach(), labels)[0])
    return model.eval(), torch.stack(history)


def show_labels(axis, labels, title):
    palette = ListedColormap(COLOURS).with_extremes(over="white")
    last = len(CLASSES) - 1
    axis.imshow(labels.numpy(), cmap=palette, vmin=0, vmax=last, interpolation="nearest")
    axis.set(title=title, xticks=[], yticks=[])


def main(steps=300, held_out=200):
    torch.manual_seed(1)
    images, labels, truth = draw(held_out)
    criteria = [mean_over_pixels, mean_over_classes, cross_entropy_and_dice]
    figure = Figure(figsize=(14, 7), layout="constrained")
    axes = figure.subplots(2, 1 + len(criteria))
    axes[0, 0].imshow(images[0].movedim(0, -1).clamp(0, 1).numpy())
    axes[0, 0].set(title="A held-out image", xticks=[], yticks=[])
    show_labels(axes[1, 0], labels[0], "Its labels (white: ignored)")
    recalls = {}
    for column, criterion in enumerate(criteria, start=1):
        title = criterion.__name__.replace("_", " ").capitalize()
        print(f"\n{title}")
        model, history = train(criterion, steps)
        with torch.no_grad():
            predicted = model(images).argmax(1)
        for label, name in enumerate(CLASSES):
            said, real = predicted == label, truth == label
            hits = (said & real).sum()
            recall, precision = hits / real.sum(), hits / said.sum().clamp(min=1)
            print(f"  {name:<10}  recall {recall:6.1%}  precision {precision:6.1%}")
            recalls[criterion.__name__, name] = recall.item()
            axes[0, column].plot(history[:, label], color=COLOURS[label], label=name, linewidth=1)
        axes[0, column].set(title=title, xlabel="step", ylabel="loss of the class", ylim=(0, 3))
        axes[0, column].legend()
        show_labels(axes[1, column], predicted[0], "Its prediction")
    path = Path("outputs/segmentation.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nWrote {path}")
    return recalls


if __name__ == "__main__":
    main()
