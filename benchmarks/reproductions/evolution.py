"""The SET experiment of Mocanu et al.: 784-1000-1000-1000-10 on 2,000 images.

The figures to match are from the authors' logs, so this follows their code where that departs
from the textbook: in the output error, the dropout, the decay and the dense network's step size.
"""

import itertools

import numpy as np
import torch
from torch import nn

import maskgrad as mg
from benchmarks.reproductions import data
from examples.digits import accuracy

SIZES = (784, 1000, 1000, 1000, 10)
TRAIN_IMAGES, TEST_IMAGES, BATCH, EPOCHS = 2000, 1000, 40, 400
# The dense network levels off early, and would take a third of the time of all experiments.
DENSE_EPOCHS = 100
STEPS_PER_EPOCH = TRAIN_IMAGES // BATCH
EPSILON, WEIGHT_STD, DROPOUT, DECAY = 13, 0.1, 0.2, 2e-4
# The standard deviation of new weights under each method that rewires.
GROWTH = {"SET": WEIGHT_STD, "SET, new weights at zero": 0.0}
METHODS = (*GROWTH, "fixed sparse", "dense")


class ForwardDropout(nn.Module):
    """Rescales in evaluation instead of training, and lets the gradient pass dropped units."""

    def forward(self, x):
        if not self.training:
            return x * (1 - DROPOUT)
        return torch.addcmul(x, x.detach(), torch.rand_like(x).lt_(DROPOUT), value=-1)


def subsets(folder):
    shuffler = np.random.RandomState(0)
    for (images, labels), count in zip(data.load(folder), (TRAIN_IMAGES, TEST_IMAGES), strict=True):
        rows = shuffler.permutation(len(labels))[:count]
        yield images[rows], labels[rows]


def make_layer(inputs, outputs, is_dense):
    if is_dense:
        layer = nn.Linear(inputs, outputs)
    else:
        draws = (EPSILON * (inputs + outputs),)
        pairs = mg.at[torch.randint(outputs, draws), torch.randint(inputs, draws)]
        layer = mg.SparseLinear(inputs, outputs, pairs)
    nn.init.normal_(layer.weight if is_dense else layer.values, std=WEIGHT_STD)
    nn.init.zeros_(layer.bias)
    return layer


def make_trainer(method):
    """Return a new model, and the function that trains it on one batch."""
    is_dense = method == "dense"
    layers = [make_layer(*sizes, is_dense) for sizes in itertools.pairwise(SIZES)]
    hidden = [part for layer in layers[:-1] for part in (layer, nn.ReLU(), ForwardDropout())]
    model = nn.Sequential(*hidden, layers[-1])
    parameters = list(model.parameters())
    # The dense network's rate is 0.001, but its weights get the batch's sum and not its mean.
    rates = (0.001 * BATCH, 0.001) if is_dense else (0.05, 0.05)
    groups = [{"params": parameters[first::2], "lr": rate} for first, rate in enumerate(rates)]
    optimizer = torch.optim.SGD(groups, momentum=0.9, fused=True)
    schedule = None
    if method in GROWTH:
        schedule = mg.schedules.SET(
            model, optimizer, every=STEPS_PER_EPOCH, init_std=GROWTH[method]
        )

    def train_on(images, labels):
        # The previous step is counted only now, so that an epoch is tested before its rewiring.
        if schedule and optimizer.state:
            schedule.step()
        optimizer.zero_grad()
        logits = model(images)
        outputs = logits.detach().sigmoid()
        # The squared error's gradient, but with the sigmoid's slope taken at its output.
        slope = outputs.sigmoid() * (1 - outputs.sigmoid())
        logits.backward((outputs - nn.functional.one_hot(labels, SIZES[-1])) * slope / BATCH)
        optimizer.step()
        for parameter in parameters:
            parameter.detach().mul_(1 - DECAY)

    return model, train_on


def run(folder, method, scale):
    train, test = subsets(folder)
    epochs = max(round((DENSE_EPOCHS if method == "dense" else EPOCHS) * scale), 2)
    model, train_on = make_trainer(method)
    for epoch in range(1, epochs + 1):
        for batch in data.batches(train, BATCH, 1):
            train_on(*batch)
        if epoch % 10 == 0 or epoch == epochs:
            yield method, epoch, accuracy(model, test)
