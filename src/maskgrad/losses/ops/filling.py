"""`torch.where` for large tensors on the CPU, where torch's own is not vectorised."""

from typing import Any

import torch
from torch import Tensor

from maskgrad import _torch

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Below this, the call of an `autograd.Function` costs more than it saves.
_LEAST_ELEMENTS = 1 << 15


def fill_dropped(x: Tensor, keep: Tensor, filler: Tensor | None = None) -> Tensor:
    """Return `x` where kept, and elsewhere zero or `filler`, a constant of the same dtype."""
    if (
        _torch.may_skip_dispatcher(x, keep)
        and not _torch.is_transforming()
        and x.is_cpu
        and x.element_size() in _INTEGERS
        and x.numel() >= _LEAST_ELEMENTS
    ):
        return _FillBits.apply(x, keep, filler)
    return torch.where(keep, x, 0 if filler is None else filler)


class _FillBits(torch.autograd.Function):
    """Multiplies the bits by 0 or 1 as integers, which is exact and leaves no NaN behind."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, filler: Tensor | None) -> Tensor:
        ctx.save_for_backward(keep)
        integer, result = _INTEGERS[x.element_size()], torch.empty_like(x)
        bits, factor = result.view(integer), keep.to(integer)
        if filler is None:
            torch.mul(x.view(integer), factor, out=bits)
        else:
            # The second xor undoes the first, or turns a zero into the filler.
            torch.bitwise_xor(x.view(integer), filler.view(integer), out=bits)
            bits.mul_(factor).bitwise_xor_(filler.view(integer))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return fill_dropped(gradient, *ctx.saved_tensors), None, None
