"""The activation functions that a fused product can apply to its output."""

from math import inf
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

Kind = Literal["clamp", "gelu", "gelu_tanh", "silu", "hardswish"]


class Activation(NamedTuple):
    """An activation function. With its bounds, `clamp` is ReLU, ReLU6, Hardtanh or the identity."""

    kind: Kind = "clamp"
    low: float = -inf
    high: float = inf

    def apply(self, x: Tensor) -> Tensor:
        """Apply it with torch, in place where torch can."""
        if self.kind == "clamp":
            return x if self == Activation() else x.clamp_(self.low, self.high)
        if self.kind in ("gelu", "gelu_tanh"):
            return F.gelu(x, approximate="none" if self.kind == "gelu" else "tanh")
        return F.silu(x, inplace=True) if self.kind == "silu" else F.hardswish(x, inplace=True)
