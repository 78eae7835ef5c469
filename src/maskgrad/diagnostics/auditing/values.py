"""Looking into tensors of any layout, and finding them in containers."""

import enum
import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from maskgrad import _torch

_MAX_NESTING = 4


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
    """The first of "NaN", "inf" and "-inf" that the tensor holds, if any."""
    low, high = _extremes(tensor)
    if math.isnan(high):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None


def contents(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Everything inside nested lists, tuples and dicts, with the subscripts that lead to it."""
    if depth < _MAX_NESTING and isinstance(value, list | tuple | deque | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from contents(item, f"{path}[{key!r}]", depth + 1)
    else:
        yield path, value


def tensors_in(value: object) -> list[Tensor]:
    """The tensors among the `contents` of a value."""
    return [item for _, item in contents(value) if isinstance(item, Tensor)]


def address(tensor: Tensor) -> int:
    """Where the memory that a tensor shares with its views begins, or 0 if that is hidden."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse, or wrapped by `torch.func`.
        return 0


def _extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value; ordinary numbers if there are none to look at."""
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
