"""A small network generates masks for all of another's parameters, and the two train jointly.

One classifier serves four tasks: digits turned by 0, 90, 180 and 270 degrees, with the labels
shifted by the task's number. Only the masks tell it which task it is doing.
"""

import digits
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy

import maskgrad as mg

TASKS = 4


class MaskGenerator(nn.Module):
    """From a task's number to one factor per axis of each parameter; a mask is their product."""

    def __init__(self, model):
        super().__init__()
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self.sizes = [size for shape in self.shapes.values() for size in shape]
        self.network = nn.Sequential(nn.Embedding(TASKS, 8), nn.Linear(8, sum(self.sizes)))

    def forward(self, task):
        factors = iter(self.network(torch.tensor(task)).mul(3).sigmoid().split(self.sizes))
        return {
            name: next(factors) if len(shape) == 1 else torch.outer(next(factors), next(factors))
            for name, shape in self.shapes.items()
        }


def as_task(task, images, labels):
    return images.view(-1, 28, 28).rot90(task, (1, 2)).flatten(1), (labels + task) % 10


def main(epochs=12):
    torch.manual_seed(0)
    train, held_out = digits.load()
    model = digits.lenet()
    generator = MaskGenerator(model)
    optimizer = torch.optim.Adam([*model.parameters(), *generator.parameters()], lr=2e-3)

    def task_loss(task, *batch):
        images, labels = as_task(task, *batch)
        with mg.masked(model, generator(task)):
            return cross_entropy(model(images), labels)

    def loss(*batch):
        return sum(task_loss(task, *batch) for task in range(TASKS))

    digits.train(model, optimizer, train, epochs, "Train both networks", loss)

    table = torch.zeros(TASKS, TASKS)
    for mask in range(TASKS):
        with mg.masked(model, generator(mask)):
            for task in range(TASKS):
                table[mask, task] = digits.accuracy(model, as_task(task, *held_out))
    sizes = [sum(p.numel() for p in network.parameters()) for network in (generator, model)]
    print("A generator of {:,} parameters masks a classifier of {:,}".format(*sizes))
    print(f"Held-out accuracy under the task's own mask: {table.diagonal().mean():.1f}%")
    print(f"Under another task's mask: {table[torch.eye(TASKS) == 0].mean():.1f}%")

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    grid, units = figure.subplots(1, 2, width_ratios=(1, 2))
    figure.colorbar(grid.imshow(table.numpy(), vmin=0, vmax=100))
    ticks = range(TASKS)
    grid.set(
        xlabel="task", ylabel="mask", xticks=ticks, yticks=ticks, title="Held-out accuracy (%)"
    )
    rows = torch.stack([generator(task)["2.weight"].detach().mean(1) for task in ticks])
    figure.colorbar(units.imshow(rows.numpy(), aspect="auto", interpolation="nearest"))
    units.set(xlabel="unit of the second layer", ylabel="mask", yticks=ticks, title="Mean mask")
    digits.save_plot(figure, "mask_generator")
    return table


if __name__ == "__main__":
    main()
