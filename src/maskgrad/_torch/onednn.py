"""oneDNN's dense product, which eager torch uses for half precision only."""

import torch
from torch import Tensor


def has_onednn_linear() -> bool:
    """Whether `onednn_linear` exists in this build, and the user has not turned oneDNN off."""
    backend = torch.backends.mkldnn
    is_on = backend.is_available() and backend.enabled
    return bool(is_on) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` on the CPU. It has no derivative."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
