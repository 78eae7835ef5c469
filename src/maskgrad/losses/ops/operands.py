"""Checks the arguments that the operations share, and counts what a mask keeps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.masks import fits, read_mask

Dims = int | Sequence[int] | None


def check_input(name: str, x: object, *, floating: bool = True) -> None:
    """Refuse all but a dense, real tensor, which by default must hold floating-point numbers."""
    if not isinstance(x, Tensor):
        raise MaskError(
            f"ops.{name} got a {type(x).__name__}; expected a tensor. Convert it with "
            "torch.as_tensor."
        )
    if x.layout != torch.strided or x.is_complex() or (floating and not x.is_floating_point()):
        raise MaskError(
            f"ops.{name} got a {x.layout} tensor of {x.dtype}; expected a dense one of "
            f"{'floating-point' if floating else 'real'} numbers. Convert it first."
        )


def read_keep(name: str, x: Tensor, keep: object, class_dim: int | None = None) -> Tensor:
    """Convert `keep`, which may lack `class_dim`, to a bool mask that broadcasts to `x`."""
    if keep is None:
        return x.new_ones([1] * x.ndim, dtype=torch.bool)
    mask = given = read_mask("keep", keep).to(x.device)
    if mask.ndim == 0:
        return mask.reshape([1] * x.ndim)
    if class_dim is not None and mask.ndim == x.ndim - 1:
        mask = mask.unsqueeze(class_dim)
    if not fits(mask.shape, x.shape):
        optional = "" if class_dim is None else f", with or without axis {class_dim}"
        raise MaskError(
            f"keep= has shape {tuple(given.shape)}, but ops.{name} got a tensor of shape "
            f"{tuple(x.shape)}. Expected the same axes{optional}, each of that size or of size 1. "
            "Add missing axes yourself, as in keep[None] or keep[..., None]."
        )
    return mask


def read_axis(name: str, x: Tensor, dim: object, argument: str = "dim") -> int:
    """Return `dim` as a non-negative axis. As in torch, a scalar has an axis 0."""
    rank = max(x.ndim, 1)
    if isinstance(dim, bool) or not isinstance(dim, int) or not -rank <= dim < rank:
        raise MaskError(
            f"ops.{name}: {argument}={dim!r} is no axis of a tensor of shape {tuple(x.shape)}. "
            f"Pass an integer from {-rank} to {rank - 1}."
        )
    return dim % rank


def read_axes(name: str, x: Tensor, dim: Dims) -> list[int]:
    """List the axes to reduce. As in torch, None and `()` stand for all."""
    given = [] if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    axes = [read_axis(name, x, axis) for axis in given]
    if len(set(axes)) < len(axes):
        raise MaskError(f"ops.{name}: dim={dim!r} names an axis twice. Name each once.")
    return axes or list(range(max(x.ndim, 1)))


def any_kept(keep: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """Whether each slice keeps anything."""
    if not keep.numel():
        return keep.any(axes, keepdim)
    # On the CPU this is several times faster than `any`.
    return keep.to(torch.uint8).amax(axes, keepdim).bool()


def count_kept(x: Tensor, keep: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """Count the elements that each slice of `x` keeps, without expanding the mask."""
    repeats = math.prod([x.shape[axis] for axis in axes if x.ndim and keep.shape[axis] == 1])
    # Torch copies the mask into the dtype of the sum, so the narrower the faster.
    dtype = torch.int32 if keep.numel() < 2**31 else torch.int64
    return keep.sum(axes, keepdim, dtype=dtype).long() * repeats


def widened(x: Tensor) -> Tensor:
    """Cast `x` to at least float32, so that sums do not lose precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
