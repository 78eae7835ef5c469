"""The lottery ticket of Frankle and Carbin, against the same mask with new weights."""

import copy

import torch
import torch.nn.functional as F

import maskgrad as mg
from benchmarks.reproductions import data
from benchmarks.reproductions.lenet import as_sparse, make_lenet
from examples.digits import accuracy

METHODS = ("ticket",)
EPOCHS, BATCH, ROUNDS = 3, 60, 15
CONTROL_ROUNDS = (3, 7, 11, 15)
# As in the paper, the small output layer is pruned at half the rate.
RATES = {"0": 0.2, "2": 0.2, "4": 0.1}


def train(model, train_set, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 1.2e-3, fused=True)
    for images, labels in data.batches(train_set, BATCH, epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


def run(folder, method, scale):
    train_set, test_set = data.load_standardised(folder)
    epochs = max(round(EPOCHS * scale), 1)
    ticket = make_lenet()
    trained = train(copy.deepcopy(ticket), train_set, epochs)
    yield method, 1.0, accuracy(trained, test_set)
    for round_number in range(1, ROUNDS + 1):
        # `ticket` itself is never trained, so it needs no rewinding.
        for name, rate in RATES.items():
            layer = trained.get_submodule(name)
            layer = layer.to_dense(prune=True) if round_number > 1 else layer
            keep = mg.select(mg.scores.magnitude(layer), rate, among=mg.trainable(layer.weight))
            mg.prune(ticket.get_submodule(name), keep=keep)
        alive = torch.cat([~masks.pruned.flatten() for masks in mg.masks(ticket).values()])
        density = round(alive.double().mean().item(), 4)
        trained = train(as_sparse(ticket), train_set, epochs)
        yield method, density, accuracy(trained, test_set)
        if round_number in CONTROL_ROUNDS:
            control = as_sparse(mg.set_masks(make_lenet(), mg.masks(ticket)))
            yield "control", density, accuracy(train(control, train_set, epochs), test_set)
