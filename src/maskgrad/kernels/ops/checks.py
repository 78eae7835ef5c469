"""The operators' own checks. A damaged exported program must not send a kernel out of bounds."""

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.formats import CompressedRows, check_shape


def check_entries(matrix: CompressedRows, entries: int) -> None:
    """Raise if the pattern has another number of entries than the operator was told."""
    if entries != matrix.entries:
        raise MaskError(
            f"The pattern's data has {matrix.entries} entries, but the call needs {entries}. "
            "Build a new pattern instead of editing one."
        )


def check_device(name: str, tensor: Tensor | None, batch: Tensor) -> None:
    """Raise if an operand is on another device than the batch."""
    if tensor is not None and tensor.device != batch.device:
        raise MaskError(
            f"{name} is on {tensor.device}, but the batch is on {batch.device}. Move the layer or "
            "the batch with .to(), so that both are on one device."
        )


def prepare(
    name: str, tensor: Tensor, shape: tuple[int, ...], batch: Tensor, channels_last: bool = False
) -> Tensor:
    """Check an operand's shape and device, and make it contiguous.

    Images that are contiguous in either format stay as they are. Others get the format asked for.
    """
    # The usual case calls no further function, which would be much of a small layer's time.
    is_plain = tensor.is_cpu and batch.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    if is_plain and tensor.shape == shape:
        return tensor
    check_shape(name, tensor, shape)
    check_device(name, tensor, batch)
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.resolve_neg()
    if channels_last and not tensor.is_contiguous():
        return tensor.contiguous(memory_format=torch.channels_last).resolve_neg()
    return tensor.contiguous().resolve_neg()
