"""Reads and checks `keep`, `weight` and `groups`, without synchronizing an accelerator."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from maskgrad._torch import assert_on_device
from maskgrad.errors import MaskError


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without stalling a device or breaking a graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def require(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds everywhere. Off the CPU, assert on the device instead."""
    if not is_free_to_read(condition):
        assert_on_device(condition.all(), message)
    elif not condition.all():
        raise MaskError(message)


def read_tensor(argument: str, value: object) -> Tensor:
    """Read a tensor, an array, a pandas column or a nested list of real numbers."""
    if not isinstance(value, Tensor) and hasattr(value, "__array__"):
        # A copy, since torch takes neither read-only arrays nor negative strides.
        value = np.asarray(value).copy()
    try:
        tensor = value if isinstance(value, Tensor) else torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskError(
            f"{argument}= got a {type(value).__name__} that is no array of numbers ({error}). "
            "Pass a mask or weights as a tensor, a NumPy array or a nested list."
        ) from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise MaskError(
            f"{argument}= got a {tensor.layout} tensor of {tensor.dtype}; expected a dense, real "
            "one. Convert it first."
        )
    return tensor


def read_mask(argument: str, value: object) -> Tensor:
    """Read booleans, or numbers that are all 0 or 1 as in an attention mask."""
    mask = read_tensor(argument, value)
    if mask.dtype == torch.bool:
        return mask
    require(
        (mask == 0) | (mask == 1),
        f"{argument}= got numbers other than 0 and 1; expected a mask. Indices are never read "
        "as one: build it with a comparison, and pass soft weights of a loss as weight=.",
    )
    return mask != 0


def fits(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether `shape` has the rank of `full`, and each axis its size or size 1."""
    return len(shape) == len(full) and all(
        size == whole or size == 1 for size, whole in zip(shape, full, strict=True)
    )


def check_shapes(masks: Mapping[str, Tensor], shape: Sequence[int], name: str) -> None:
    """Refuse any of `{argument: tensor}` that does not fit losses of this shape."""
    for argument, mask in masks.items():
        if not fits(mask.shape, shape):
            raise MaskError(
                f"{argument}= has shape {tuple(mask.shape)}, but {name} gives losses of shape "
                f"{tuple(shape)}. Expected the same number of axes, each of that size or of size "
                f"1. Add missing axes yourself, as in {argument}[:, None] for rows or "
                f"{argument}[None] for columns, or say with "
                "class_dim= which axis of the prediction holds the classes."
            )


def align(mask: Tensor, tensor: Tensor) -> Tensor:
    """Shape a mask over the losses for a tensor whose leading axes are those of the losses.

    An element that several losses share, by broadcasting, is selected if any of them is.
    """
    for axis in range(mask.ndim):
        if tensor.shape[axis] == 1 and mask.shape[axis] != 1:
            mask = mask.any(axis, keepdim=True)
    return mask.reshape((*mask.shape, *[1] * (tensor.ndim - mask.ndim))).to(tensor.device)
