"""Softmax and its logarithms, to which an element of -inf adds nothing."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskgrad.losses.ops.filling import fill_dropped
from maskgrad.losses.ops.operands import (
    Dims,
    any_kept,
    check_input,
    read_axes,
    read_axis,
    read_keep,
    widened,
)


def softmax(x: Tensor, dim: int, *, keep: ArrayLike | None) -> Tensor:
    """The softmax of the kept elements along `dim`, and 0 in the dropped places.

    Args:
        x: The scores.
        dim: The axis along which the result adds up to 1, unless nothing is kept there.
        keep: A mask with the axes of `x`; axes of size 1 broadcast. None keeps all.

    >>> import torch, maskgrad as mg
    >>> x = torch.tensor([[1.0, torch.nan, 1.0], [5.0, 6.0, 7.0]])
    >>> mg.ops.softmax(x, -1, keep=[[1, 0, 1], [0, 0, 0]])
    tensor([[0.5000, 0.0000, 0.5000],
            [0.0000, 0.0000, 0.0000]])
    """
    check_input("softmax", x)
    axis, mask = read_axis("softmax", x, dim), read_keep("softmax", x, keep)
    scores = _without_dropped(x, mask, any_kept(mask, [axis], keepdim=True))
    # Also stops what comes back to a dropped place, such as the NaN of `p * p.log()`.
    return fill_dropped(scores.softmax(axis), mask)


def log_softmax(x: Tensor, dim: int, *, keep: ArrayLike | None) -> Tensor:
    """The logarithm of `softmax`, with the same arguments: -inf in the dropped places.

    >>> import torch, maskgrad as mg
    >>> mg.ops.log_softmax(torch.tensor([1.0, torch.inf, 1.0]), 0, keep=[1, 0, 1])
    tensor([-0.6931,    -inf, -0.6931])
    """
    check_input("log_softmax", x)
    axis, mask = read_axis("log_softmax", x, dim), read_keep("log_softmax", x, keep)
    scores = _without_dropped(x, mask, any_kept(mask, [axis], keepdim=True))
    # Unlike its softmax, torch's log_softmax on the CPU rounds the sum to half precision.
    return fill_dropped(
        widened(scores).log_softmax(axis).to(x.dtype), mask, x.new_full((), -torch.inf)
    )


def logsumexp(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, keep: ArrayLike | None
) -> Tensor:
    """`torch.logsumexp` of the kept elements, or -inf for none. The arguments are those of `sum`.

    >>> import torch, maskgrad as mg
    >>> mg.ops.logsumexp(torch.zeros(2, 3), 1, keep=[[1, 1, 0], [0, 0, 0]])
    tensor([0.6931,   -inf])
    """
    check_input("logsumexp", x)
    axes, mask = read_axes("logsumexp", x, dim), read_keep("logsumexp", x, keep)
    filled = any_kept(mask, axes, keepdim=True)
    result = widened(_without_dropped(x, mask, filled)).logsumexp(axes, keepdim=True)
    result = torch.where(filled, result, -torch.inf).to(x.dtype)
    return result if keepdim else result.squeeze(axes)


def _without_dropped(x: Tensor, keep: Tensor, filled: Tensor) -> Tensor:
    """Put -inf at dropped places, but zeros in an empty slice, whose softmax would be NaN."""
    return fill_dropped(x, keep, torch.where(filled, x.new_full((), -torch.inf), 0))
