"""Inspects the values and the memory of tensors of any layout."""

import enum
import math

import torch
from torch import Tensor, nn

from maskgrad import _torch


class GradLevel(enum.IntEnum):
    """How much of a gradient there is."""

    ABSENT = 0
    ZERO = 1
    FINITE = 2
    NON_FINITE = 3


def level(gradient: Tensor | None) -> GradLevel:
    """Classify a gradient."""
    if gradient is None:
        return GradLevel.ABSENT
    low, high = _extremes(gradient)
    if not (math.isfinite(low) and math.isfinite(high)):
        return GradLevel.NON_FINITE
    return GradLevel.ZERO if low == high == 0 else GradLevel.FINITE


def worst_value(tensor: Tensor) -> str | None:
    """Return the first of "NaN", "inf" and "-inf" that the tensor holds, if any."""
    low, high = _extremes(tensor)
    if math.isnan(high):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None


def address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which its views share, or 0 if it has none."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse, or wrapped by `torch.func`.
        return 0


def _extremes(tensor: Tensor) -> tuple[float, float]:
    """Return the minimum and the maximum, or ones if the values are integers or cannot be read."""
    real = tensor.is_floating_point() or tensor.is_complex()
    if not real or _torch.is_batched(tensor) or not _torch.has_values(tensor):
        return 1.0, 1.0
    values = tensor.detach()
    if values.is_mkldnn:
        values = values.to_dense()
    elif values.is_nested or values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.numel():
        return 0.0, 0.0
    low, high = torch.aminmax(values.float() if values.element_size() == 1 else values)
    return low.item(), high.item()
