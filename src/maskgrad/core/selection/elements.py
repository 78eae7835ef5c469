"""The forms that say which elements of one tensor are meant."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import whole
from maskgrad.core.selection.indexing import Index, Shape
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


Elements: TypeAlias = Tensor | np.ndarray | Sequence[object] | bool | Index | PositionSelection
Selection: TypeAlias = Elements | Callable[[Tensor], Elements]
Selections: TypeAlias = Selection | Mapping[str, Selection]


def selected_mask(selection: object, shape: Shape, name: str) -> Tensor:
    """A bool tensor of `shape`. It may be a view of the user's mask: copy it before keeping it."""
    if isinstance(selection, Index):
        return selection.mask(shape, name)
    if isinstance(selection, PositionSelection):
        mask = torch.zeros(math.prod(shape), dtype=torch.bool, device="cpu")
        mask[selection.positions(shape, name)] = True
        return mask.view(shape)
    return broadcast(_selection_as_mask(selection, name), shape, name, "mask")


def selected_positions(selection: object, shape: Shape, name: str) -> Tensor:
    """Sorted, distinct, flat row-major positions on the CPU, with nothing of dense size made."""
    if isinstance(selection, Index | PositionSelection):
        return selection.positions(shape, name).flatten().unique()
    mask = selected_mask(selection, shape, name)
    if mask.ndim > 1 and mask.stride(0) == 0 and mask.numel():
        row = selected_positions(mask[0], shape[1:], name)
        starts = torch.arange(shape[0], device="cpu") * math.prod(shape[1:])
        return (starts[:, None] + row).flatten()
    return mask.flatten().nonzero().flatten().cpu()


def selected_among(selection: object, positions: Tensor, shape: Shape, name: str) -> Tensor:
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
    """Whether a tensor of `shape` can be expanded to `onto`."""
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, full) for size, full in pairs)


def broadcast(tensor: Tensor, shape: Shape, name: str, role: str) -> Tensor:
    """`tensor.expand(shape)`, or an error that calls it the `role` of the parameter `name`."""
    if not broadcasts(tensor.shape, shape):
        remedy = "Give it that shape, or axes of size 1 where it should repeat."
        if tensor.ndim == 2 and broadcasts(tensor.shape[::-1], shape):
            remedy = "Its transpose would fit: a layer's weight is (outputs, inputs)."
        raise MaskError(
            f"{name}: got a {role} of shape {tuple(tensor.shape)}, expected one that broadcasts "
            f"to {tuple(shape)}. {remedy}"
        )
    return tensor.expand(shape)


def as_tensor(given: object, name: str) -> Tensor:
    """A tensor as it is, or a copy of an array, a pandas column, a nested list or a number."""
    if isinstance(given, Tensor):
        return given
    try:
        if torch.compiler.is_compiling():
            return torch.as_tensor(given)
        # Through NumPy, so that a Python float is not rounded to float32 on the way.
        return torch.from_numpy(np.array(given, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskError(
            f"{name}: got {reprlib.repr(given)}, expected numbers or bools in a tensor, or in a "
            f"rectangular array or list ({error})."
        ) from error


def as_mask(tensor: Tensor, name: str, *, may_wait: bool = True) -> Tensor:
    """Bools, from bools or from numbers that are all 0 or 1.

    Without `may_wait`, the numbers are checked where they live, which stalls no accelerator and
    breaks no compiled graph.
    """
    if tensor.dtype == torch.bool:
        return tensor
    ones = tensor == 1
    other = ~ones & (tensor != 0)
    expected = (
        "expected bools or numbers that are all 0 or 1. Write indices as mg.at[...], and turn "
        "scores or soft weights into a mask by comparing."
    )
    if not may_wait:
        _torch.assert_on_device(~other.any(), f"{name}: has numbers other than 0 and 1, {expected}")
    elif other.any():
        raise MaskError(f"{name}: the mask holds {tensor[other][0].item()}, {expected}")
    return ones


def _selection_as_mask(mask: object, name: str) -> Tensor:
    if not isinstance(mask, Tensor | bool | list | np.ndarray | np.bool_):
        raise MaskError(
            f"{name}: got {reprlib.repr(mask)}, expected a mask, an index, True or a function "
            "that returns one of those. Write an index as mg.at[...]."
        )
    tensor = whole(as_tensor(mask, name).detach()).to_dense()
    if tensor.is_meta:
        raise MaskError(
            f"{name}: got a mask on the meta device, which has no values. Make it on a real one."
        )
    return as_mask(tensor, name)
