"""The activation functions that a fused product can apply to its output."""

from math import inf
from typing import Literal, NamedTuple

Kind = Literal["clamp", "gelu", "gelu_tanh", "silu", "hardswish"]


class Activation(NamedTuple):
    """An activation function. With its bounds, `clamp` is ReLU, ReLU6, Hardtanh or the identity."""

    kind: Kind = "clamp"
    low: float = -inf
    high: float = inf
