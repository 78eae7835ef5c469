"""LeNet-300-100 and a plain training loop, for the pruning recipes."""

import digits
import torch
from torch import nn


def make(outputs=10, bias=True):
    return nn.Sequential(
        nn.Linear(784, 300, bias),
        nn.ReLU(),
        nn.Linear(300, 100, bias),
        nn.ReLU(),
        nn.Linear(100, outputs, bias),
    )


def loss(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def train(model, data, epochs=5, lr=3e-3):
    """Nothing here knows about masks."""
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for _ in range(epochs):
        for batch in digits.batches(data):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return model
