"""The compiler's check that tensors are like earlier ones. It does not import the compiler."""

from collections.abc import Callable

import torch
from torch import Tensor

from maskgrad._torch.checks import checked_once


def make_guard(*tensors: Tensor) -> Callable[..., bool] | None:
    """A quick test of whether other tensors would be dispatched and laid out just as these.

    It compares class, device, dtype, sizes, strides, `requires_grad` and the modes in force, such
    as autocast. It is None if this release of torch has no such test.
    """
    return _guard(*tensors) if _guards_work() else None


def _guard(*tensors: Tensor) -> Callable[..., bool]:
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@checked_once("small sparse layers are somewhat slower", only_speed=True)
def _guards_work() -> bool:
    x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    fits = _guard(x)
    with torch.autocast("cpu"):
        sees_modes = not fits(x)
    others = (x.T, x[:1], x.double(), torch._neg_view(x), x.to("meta"))
    return fits(x.clone()) and sees_modes and not any(map(fits, others))
