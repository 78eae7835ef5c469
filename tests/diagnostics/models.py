"""A small model whose forward pass a test can spoil."""

import torch
from torch import nn

import maskgrad as mg

X = torch.linspace(-2, 2, 24).sin().view(6, 4)
Y = torch.linspace(-1, 1, 18).view(6, 3)


class Net(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.body, self.head, self.between = nn.Linear(4, 5), nn.Linear(5, 3), between

    def forward(self, x):
        return self.head(self.between(self.body(x)))


def mse(pred, target=Y):
    return (pred - target).square().mean()


def audit(model, optimizer=None):
    return mg.audit(model, lambda: mse(model(X)), optimizer)


def found(report):
    return [(finding.code, finding.name) for finding in report.findings]


def only(report, code, *names):
    """Check that these are all the findings, and return the first."""
    assert found(report) == [(code, name) for name in names], report
    return report.findings[0]


BODY, HEAD = ("body.weight", "body.bias"), ("head.weight", "head.bias")
