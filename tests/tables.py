"""The optimizers and kinds of module that the contract tests run over."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim


def _optimizer_setups():
    """Every optimizer in torch.optim, with all the decay and momentum it offers, in each form."""
    classes = [
        value
        for value in vars(optim).values()
        if inspect.isclass(value) and issubclass(value, optim.Optimizer)
    ]
    wanted = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9, "max_iter": 3}
    for cls in classes:
        if cls is optim.Optimizer:
            continue
        accepted = inspect.signature(cls).parameters
        options = {key: value for key, value in wanted.items() if key in accepted}
        yield cls.__name__, partial(cls, **options)
        for flag in ("foreach", "fused", "amsgrad", "centered", "maximize"):
            if flag in accepted:
                yield f"{cls.__name__}-{flag}", partial(cls, **options, **{flag: True})
    yield "SGD-nesterov", partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.1)
    yield "LBFGS-wolfe", partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")


OPTIMIZERS = dict(_optimizer_setups())


class Wrapped(nn.Module):
    """Gives any module one input and one output."""

    def __init__(self, inner, copies=1):
        super().__init__()
        self.inner = inner
        self.copies = copies

    def forward(self, x):
        y = self.inner(*[x] * self.copies)
        return y[0] if isinstance(y, tuple) else y


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())


class Listed(nn.Module):
    """Holds parameters in containers and in a child that it never calls."""

    def __init__(self):
        super().__init__()
        self.matrices = nn.ParameterList([torch.randn(4, 4), torch.randn(4, 4)])
        self.named = nn.ParameterDict({"shift": torch.randn(4)})
        self.uncalled = nn.Linear(4, 3)

    def forward(self, x):
        for matrix in self.matrices:
            x = (x @ matrix).tanh()
        return nn.functional.linear(
            x + self.named["shift"], self.uncalled.weight, self.uncalled.bias
        )


class ScaledSequential(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh())
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return super().forward(x) * self.scale


def _floats(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64)


def _ids():
    return torch.randint(7, (3, 5))


_MODULES = {
    "linear": (lambda: nn.Linear(4, 3), _floats(5, 4)),
    "bilinear": (lambda: Wrapped(nn.Bilinear(4, 4, 3), 2), _floats(5, 4)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, groups=2), _floats(2, 4, 5)),
    "conv2d": (
        lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        _floats(2, 2, 4, 4),
    ),
    "conv_transpose": (lambda: nn.ConvTranspose3d(2, 2, 2), _floats(1, 2, 2, 2, 2)),
    "embedding": (lambda: nn.Embedding(7, 4), _ids),
    "embedding_padded": (lambda: nn.Embedding(7, 4, padding_idx=2), _ids),
    "embedding_bag": (lambda: nn.EmbeddingBag(7, 4), _ids),
    "layer_norm": (lambda: nn.LayerNorm(4), _floats(5, 4)),
    "batch_norm": (lambda: nn.BatchNorm1d(4), _floats(5, 4)),
    "group_norm": (lambda: nn.GroupNorm(2, 4), _floats(5, 4, 3)),
    "prelu": (lambda: nn.PReLU(4), _floats(5, 4)),
    "rnn": (lambda: Wrapped(nn.RNN(4, 3)), _floats(5, 2, 4)),
    "lstm": (lambda: Wrapped(nn.LSTM(4, 3, 2, bidirectional=True)), _floats(5, 2, 4)),
    "gru": (lambda: Wrapped(nn.GRU(4, 3)), _floats(5, 2, 4)),
    "lstm_cell": (lambda: Wrapped(nn.LSTMCell(4, 3)), _floats(2, 4)),
    "attention": (lambda: Wrapped(nn.MultiheadAttention(4, 2), 3), _floats(5, 2, 4)),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
        _floats(2, 5, 4),
    ),
    "tied": (Tied, _ids),
    "listed": (Listed, _floats(5, 4)),
    "sequential": (ScaledSequential, _floats(5, 4)),
}

every_optimizer = pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
every_module = pytest.mark.parametrize("kind", _MODULES)


def build(kind):
    """A float64 module of this kind with no zero among its parameters, and an input for it."""
    make, make_input = _MODULES[kind]
    module = make().double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.5)
    return module, make_input()
