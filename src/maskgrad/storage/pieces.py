"""Reading and writing some elements of a tensor piece by piece, so that temporaries stay small."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_PIECE_ELEMENTS = 1 << 18


def split(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape, in row-major order."""
    first = tensors[0]
    if first.numel() <= _PIECE_ELEMENTS:
        yield tensors
    elif len(first) == 1:
        yield from split(*(tensor[0] for tensor in tensors))
    else:
        rows = max(1, _PIECE_ELEMENTS * len(first) // first.numel())
        for parts in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from split(*parts)


class Patch(NamedTuple):
    """Values for this rank's part of a parameter. Pickles name this class.

    Attributes:
        where: None for all elements, a bool mask, or sorted flat positions.
        is_inverted: The values are for the False elements of the mask, which spares a copy of it.
    """

    where: Tensor | None
    values: Tensor
    is_inverted: bool = False

    @classmethod
    def read(cls, tensor: Tensor, where: Tensor | None) -> "Patch":
        """A copy on the CPU of what `tensor` has there."""
        if where is None:
            return cls(None, tensor.to("cpu", copy=True))
        if where.dtype != torch.bool:
            flat, index = _indexed(tensor, where)
            return cls(where, flat[index].cpu())
        values, start = tensor.new_empty(int(where.count_nonzero()), device="cpu"), 0
        for piece, mask in split(tensor, where):
            chosen = piece.masked_select(mask.to(piece.device))
            values[start : (start := start + len(chosen))] = chosen
        return cls(where, values)

    def exchange(self, tensor: Tensor) -> "Patch":
        """Write the values, and return the patch that takes them back."""
        where = self.where
        if where is not None and where.dtype != torch.bool and tensor.is_contiguous():
            flat, where = tensor.view(-1), where.to(tensor.device)
            earlier = Patch(self.where, flat.index_select(0, where))
            flat.scatter_(0, where, self.values.to(flat))
        else:
            earlier = Patch.read(tensor, where)
            self.write(tensor)
        return earlier

    def mask(self, shape: tuple[int, ...]) -> Tensor | None:
        """The elements that it writes, as a bool tensor; None if it writes all."""
        if self.where is None or self.where.dtype == torch.bool:
            return ~self.where if self.where is not None and self.is_inverted else self.where
        mask = self.where.new_zeros(shape, dtype=torch.bool)
        mask.view(-1)[self.where] = True
        return mask

    def write(self, tensor: Tensor, after_piece: Callable[[], None] | None = None) -> None:
        """Put the values into `tensor`."""
        if self.where is not None and self.where.dtype != torch.bool:
            flat, index = _indexed(tensor, self.where)
            flat[index] = self.values.to(tensor.device, tensor.dtype)
            return
        start = 0
        for piece, other in split(tensor, self.values if self.where is None else self.where):
            if self.where is None:
                piece.copy_(other)
            else:
                mask = ~other if self.is_inverted else other
                values = self.values[start : (start := start + int(mask.count_nonzero()))]
                piece.masked_scatter_(mask.to(piece.device), values.to(piece.device, piece.dtype))
            if after_piece:
                after_piece()


def compacted(mask: Tensor) -> Tensor | None:
    """These elements as a mask or as positions, whichever is smaller."""
    count = int(mask.count_nonzero())
    if count == mask.numel():
        return None
    return mask.flatten().nonzero().flatten() if mask.ndim and 8 * count <= mask.numel() else mask


def _indexed(tensor: Tensor, positions: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    positions = positions.to(tensor.device)
    if tensor.is_contiguous():
        return tensor.view(-1), (positions,)
    return tensor, torch.unravel_index(positions, tensor.shape)
