"""Which dtype a product is computed in."""

from typing import overload

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision is widened: sums lose less, and the float32 kernels serve it."""
    return dtype if dtype.itemsize >= 4 else torch.float32


@overload
def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def as_dtype(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None: ...
def as_dtype(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """`tensor.to(dtype)`, without the cost of a call when there is nothing to do."""
    return tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast would lower the precision of a dense product with `x`."""
    device = "cpu" if x.is_cpu else x.device.type
    return (
        (device == "cpu" or torch.amp.is_autocast_available(device))
        and torch.is_autocast_enabled(device)
        and x.is_floating_point()
        and x.dtype != torch.float64
    )
