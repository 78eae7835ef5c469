"""The forms that say which elements of one tensor are meant."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from maskgrad.core.distributed import whole
from maskgrad.core.indexing import Index, Shape
from maskgrad.errors import MaskError

AxisNames: TypeAlias = tuple[Sequence[str | int] | None, ...]


class PositionSelection(ABC):
    """A selection that lists its elements, such as a set of connections."""

    @abstractmethod
    def positions(self, shape: Shape, name: str) -> Tensor:
        """Flat row-major int64 positions within `shape`, checked, in the selection's own order.

        A `value=` with one entry per element follows that order. `name` is for error messages.
        """

    def aligned_to(self, axis_names: AxisNames, name: str) -> "PositionSelection":
        """This selection in the order of a layer whose axes (outputs, inputs) have names."""
        return self


Elements: TypeAlias = Tensor | np.ndarray | list[Any] | bool | Index | PositionSelection
Selection: TypeAlias = Elements | Callable[[Tensor], Elements]
Selections: TypeAlias = Selection | Mapping[str, Selection]


def selected_mask(selection: Any, shape: Shape, name: str) -> Tensor:
    """A bool tensor of `shape`. It may be a view of the user's mask: copy it before keeping it."""
    if isinstance(selection, Index):
        return selection.mask(shape, name)
    if isinstance(selection, PositionSelection):
        mask = torch.zeros(math.prod(shape), dtype=torch.bool, device="cpu")
        mask[selection.positions(shape, name)] = True
        return mask.view(shape)
    return broadcast(_as_bool_tensor(selection, name), shape, name, "mask")


def selected_positions(selection: Any, shape: Shape, name: str) -> Tensor:
    """Sorted, distinct, flat row-major positions on the CPU, with nothing of dense size made."""
    if isinstance(selection, Index | PositionSelection):
        return selection.positions(shape, name).flatten().unique()
    mask = selected_mask(selection, shape, name)
    if mask.ndim > 1 and mask.stride(0) == 0 and mask.numel():
        row = selected_positions(mask[0], shape[1:], name)
        starts = torch.arange(shape[0], device="cpu") * math.prod(shape[1:])
        return (starts[:, None] + row).flatten()
    return mask.flatten().nonzero().flatten().cpu()


def selected_among(selection: Any, positions: Tensor, shape: Shape, name: str) -> Tensor:
    """For each of the flat `positions`, whether it is selected."""
    if isinstance(selection, Index):
        return selection.covers(positions.cpu(), shape, name)
    if isinstance(selection, PositionSelection):
        return torch.isin(positions.cpu(), selection.positions(shape, name))
    return gather(selected_mask(selection, shape, name), positions)


def gather(tensor: Tensor, positions: Tensor) -> Tensor:
    """The elements at flat row-major `positions`; an expanded tensor is not materialised."""
    return tensor.take(positions.to(tensor.device))


def broadcasts(shape: Sequence[int], onto: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, full) for size, full in pairs)


def broadcast(tensor: Tensor, shape: Shape, name: str, role: str) -> Tensor:
    if not broadcasts(tensor.shape, shape):
        remedy = "Give it that shape, or axes of size 1 where it should repeat."
        if tensor.ndim == 2 and broadcasts(tensor.shape[::-1], shape):
            remedy = "Its transpose would fit: a layer's weight is (outputs, inputs)."
        raise MaskError(
            f"{name}: got a {role} of shape {tuple(tensor.shape)}, expected one that broadcasts "
            f"to {tuple(shape)}. {remedy}"
        )
    return tensor.expand(shape)


def _as_bool_tensor(mask: Any, name: str) -> Tensor:
    if isinstance(mask, Tensor):
        tensor = whole(mask.detach()).to_dense()
    elif isinstance(mask, bool | list | np.ndarray | np.bool_):
        try:
            tensor = torch.from_numpy(np.array(mask, order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise MaskError(
                f"{name}: got {reprlib.repr(mask)}, expected a rectangular mask of bools or "
                f"numbers ({error})."
            ) from error
    else:
        raise MaskError(
            f"{name}: got {reprlib.repr(mask)}, expected a mask, an index, True or a function "
            "that returns one of those. Write an index as mg.at[...]."
        )
    if tensor.is_meta:
        raise MaskError(
            f"{name}: got a mask on the meta device, which has no values. Make it on a real one."
        )
    if tensor.dtype == torch.bool:
        return tensor
    ones = tensor == 1
    other = ~ones & (tensor != 0)
    if other.any():
        raise MaskError(
            f"{name}: the mask holds {tensor[other][0].item()}, expected bools or numbers that "
            "are all 0 or 1. Write indices as mg.at[...], and turn scores into a mask by comparing."
        )
    return ones
