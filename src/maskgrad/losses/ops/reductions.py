"""Sums, moments and extremes of the kept elements."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.ops.operands import (
    Dims,
    check_input,
    count_kept,
    read_axes,
    read_keep,
    widened,
)


def sum(x: Tensor, dim: Dims = None, keepdim: bool = False, *, keep: ArrayLike | None) -> Tensor:
    """The sum of the kept elements, or 0 for none.

    Args:
        x: A tensor of real numbers.
        dim: The axis or axes to reduce; by default all.
        keepdim: Leave the reduced axes in, with size 1.
        keep: A mask with the axes of `x`; axes of size 1 broadcast. None keeps all.

    >>> import torch, maskgrad as mg
    >>> x = torch.tensor([[1.0, 2.0], [torch.nan, 4.0]])
    >>> mg.ops.sum(x, 0, keep=x.isfinite())
    tensor([1., 6.])
    """
    check_input("sum", x, floating=False)
    axes, mask = read_axes("sum", x, dim), read_keep("sum", x, keep)
    kept = torch.where(mask, x, 0)
    if not x.is_floating_point():
        return kept.sum(axes, keepdim)
    return widened(kept).sum(axes, keepdim).to(x.dtype)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, keep: ArrayLike | None) -> Tensor:
    """The mean of the kept elements, or 0 for none. The arguments are those of `sum`.

    >>> import torch, maskgrad as mg
    >>> tokens = torch.tensor([[[1.0, 2.0], [3.0, 6.0], [torch.nan, torch.nan]]])
    >>> attention_mask = torch.tensor([[1, 1, 0]])
    >>> mg.ops.mean(tokens, 1, keep=attention_mask[..., None])
    tensor([[2., 4.]])
    """
    check_input("mean", x)
    axes, mask = read_axes("mean", x, dim), read_keep("mean", x, keep)
    total = widened(torch.where(mask, x, 0)).sum(axes, keepdim)
    return (total / count_kept(x, mask, axes, keepdim).clamp(min=1)).to(x.dtype)


def var(
    x: Tensor,
    dim: Dims = None,
    *,
    keep: ArrayLike | None,
    correction: float = 1,
    keepdim: bool = False,
) -> Tensor:
    """The variance of the kept elements, or 0 for none. The other arguments are those of `sum`.

    As in `torch.var`, the divisor is their number less `correction`. So a slice that keeps one
    element gives NaN, unless `correction=0`.

    >>> import torch, maskgrad as mg
    >>> x = torch.tensor([1.0, 3.0, torch.inf])
    >>> mg.ops.var(x, keep=x.isfinite()), mg.ops.var(x, keep=x.isfinite(), correction=0)
    (tensor(2.), tensor(1.))
    """
    check_input("var", x)
    axes, mask = read_axes("var", x, dim), read_keep("var", x, keep)
    if not isinstance(correction, (int, float)):
        raise MaskError(
            f"ops.var: correction={correction!r} is no number. Pass 1 for the variance of a "
            "sample, or 0 to divide by the number kept."
        )
    kept, count = widened(torch.where(mask, x, 0)), count_kept(x, mask, axes, keepdim=True)
    centred = torch.where(mask, kept - kept.sum(axes, keepdim=True) / count.clamp(min=1), 0)
    divisor = torch.where(count > 0, (count.to(kept.dtype) - correction).clamp(min=0), 1)
    result = (centred.square().sum(axes, keepdim=True) / divisor).to(x.dtype)
    return result if keepdim else result.squeeze(axes)


def amax(x: Tensor, dim: Dims = None, keepdim: bool = False, *, keep: ArrayLike | None) -> Tensor:
    """The largest kept element, or 0 for none. The arguments are those of `sum`.

    >>> import torch, maskgrad as mg
    >>> mg.ops.amax(torch.tensor([[-3.0, 9.0], [1.0, 2.0]]), 1, keep=[[1, 0], [0, 0]])
    tensor([-3.,  0.])
    """
    return _extreme("amax", x, dim, keepdim, keep)


def amin(x: Tensor, dim: Dims = None, keepdim: bool = False, *, keep: ArrayLike | None) -> Tensor:
    """The smallest kept element, or 0 for none. The arguments are those of `sum`.

    >>> import torch, maskgrad as mg
    >>> mg.ops.amin(torch.tensor([3.0, -9.0, 5.0]), keep=[1, 0, 1])
    tensor(3.)
    """
    return _extreme("amin", x, dim, keepdim, keep)


def _extreme(name: str, x: Tensor, dim: Dims, keepdim: bool, keep: object) -> Tensor:
    check_input(name, x, floating=False)
    axes, mask = read_axes(name, x, dim), read_keep(name, x, keep)
    if not x.numel():
        return x.sum(axes, keepdim).to(x.dtype)
    lowest, highest = _limits(x.dtype)
    reduce, filler = (torch.amax, lowest) if name == "amax" else (torch.amin, highest)
    result = reduce(torch.where(mask, x, filler), axes, keepdim)
    count = count_kept(x, mask, axes, keepdim)
    if x.is_floating_point():
        # Ties share the gradient, and infinite kept elements tie with the fillers. Scaling an
        # infinite result leaves its value, and gives the kept elements the whole gradient.
        share = (x.numel() // result.numel()) / count.clamp(min=1).to(widened(result).dtype)
        result = (result * torch.where(result == filler, share, 1)).to(x.dtype)
    return result.masked_fill(count == 0, 0)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (
        (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
