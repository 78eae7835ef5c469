"""LeNet-300-100 on all of Fashion-MNIST, under each way of choosing a mask."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import maskgrad as mg
from benchmarks.reproductions import data
from examples.digits import accuracy

SPARSITIES = (0.9, 0.95, 0.98, 0.99)
METHODS = (
    "random",
    "random ERK",
    "magnitude",
    "SNIP",
    "GraSP",
    "SynFlow",
    "gradual",
    "SET",
    "RigL",
)
EPOCHS, BATCH = 10, 128
SCORING_BATCHES, GRASP_TEMPERATURE, SYNFLOW_ROUNDS = 8, 200, 100


def make_lenet():
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise((784, 300, 100, 10))]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def as_sparse(model):
    """A copy of a pruned model that computes only what is left, and so trains much faster."""
    convert = mg.SparseLinear.from_dense
    return nn.Sequential(*(convert(m) if isinstance(m, nn.Linear) else m for m in model))


def train(model, train_set, epochs, make_schedule=None):
    steps = epochs * (len(train_set[1]) // BATCH)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4, fused=True)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]
    if make_schedule:
        schedules.append(make_schedule(model, optimizer, steps))
    for images, labels in data.batches(train_set, BATCH, epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        for schedule in schedules:
            schedule.step()
    return model


def prune_once(model, method, sparsity, train_set):
    def batch_loss(batch):
        temperature = GRASP_TEMPERATURE if method == "GraSP" else 1
        return F.cross_entropy(model(batch[0]) / temperature, batch[1])

    if method == "SynFlow":
        for k in range(1, SYNFLOW_ROUNDS + 1):
            scores = mg.scores.synflow(model, train_set[0][:1])
            mg.prune(model, keep=mg.select(scores, density=(1 - sparsity) ** (k / SYNFLOW_ROUNDS)))
        return model
    if method in ("SNIP", "GraSP"):
        sample = itertools.islice(data.batches(train_set, BATCH, 1), SCORING_BATCHES)
        scores = getattr(mg.scores, method.lower())(model, batch_loss, sample)
    else:
        scores = (mg.scores.magnitude if method == "magnitude" else mg.scores.random)(model)
    scope = "erk" if method in ("random ERK", "SET", "RigL") else "global"
    return mg.prune(model, keep=mg.select(scores, sparsity, scope=scope))


def train_sparse(model, method, sparsity, train_set, epochs):
    def make_schedule(model, optimizer, steps):
        end = steps * 3 // 4
        if method == "gradual":
            return mg.schedules.Gradual(model, optimizer, sparsity, end=end, start=steps // 10)
        if method == "SET":
            return mg.schedules.SET(model, optimizer, end=end, every=steps // max(epochs, 2))
        return mg.schedules.RigL(model, optimizer, end=end)

    if method != "gradual":
        model = as_sparse(prune_once(model, method, sparsity, train_set))
    is_scheduled = method in ("gradual", "SET", "RigL")
    return train(model, train_set, epochs, make_schedule if is_scheduled else None)


def run(folder, method, scale):
    train_set, test_set = data.load_standardised(folder)
    epochs = max(round(EPOCHS * scale), 1)
    start = make_lenet()
    if method == "magnitude":
        yield "dense", 0.0, accuracy(train(start, train_set, epochs), test_set)
    for sparsity in SPARSITIES:
        model = train_sparse(copy.deepcopy(start), method, sparsity, train_set, epochs)
        yield method, sparsity, accuracy(model, test_set)
