"""The least and the greatest value of each place in a weight, in as little memory as they allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from maskgrad.core.selection import Shape, gather


class Limit(NamedTuple):
    """One side of a weight's bounds, on the CPU. Pickles name this class.

    Attributes:
        base: A number, or a tensor that has the weight's axes, each of its size or of size 1.
        positions: Sorted flat places that have `values` instead. They spare a sparse layer
            anything of its dense size.
    """

    base: float | Tensor
    positions: Tensor | None = None
    values: Tensor | None = None

    @property
    def is_open(self) -> bool:
        """Whether no element has a bound on this side."""
        return self.positions is None and isinstance(self.base, float) and math.isinf(self.base)

    def at(self, positions: Tensor, shape: Shape) -> Tensor:
        """The bound at each of these flat positions."""
        found = gather(as_limit_tensor(self.base).expand(shape), positions)
        if self.positions is None or self.values is None:
            return found
        places = torch.searchsorted(self.positions, positions).clamp_(max=len(self.positions) - 1)
        return torch.where(self.positions[places] == positions, self.values[places], found)

    def dense(self, shape: Shape) -> float | Tensor:
        """A number, or a tensor that broadcasts to the weight."""
        if self.positions is None:
            return self.base
        return self.at(torch.arange(math.prod(shape), device="cpu"), shape).view(shape)

    def set_where(self, mask: Tensor, value: Tensor, shape: Shape) -> "Limit":
        """A copy with `value` wherever `mask` is True. Both broadcast to the weight."""
        base = compact(torch.where(mask, value, as_limit_tensor(self.base)))
        limit = Limit(float(base) if base.numel() == 1 else base)
        if self.positions is None or self.values is None:
            return limit
        stays = ~gather(mask.expand(shape), self.positions)
        return limit.set_at(self.positions[stays], self.values[stays], shape)

    def set_at(self, positions: Tensor, values: Tensor, shape: Shape) -> "Limit":
        """A copy with `values` at these distinct flat positions."""
        if self.positions is not None and self.values is not None:
            stays = ~torch.isin(self.positions, positions)
            positions = torch.cat([self.positions[stays], positions])
            values = torch.cat([self.values[stays], values])
        differs = values != Limit(self.base).at(positions, shape)
        positions, order = positions[differs].sort()
        return (
            Limit(self.base, positions, values[differs][order]) if len(order) else Limit(self.base)
        )


@dataclass(frozen=True)
class Bounds:
    """Lower and upper bounds by dense position, so that rewiring keeps them. Pickles name this."""

    shape: Shape
    min: Limit = Limit(-math.inf)  # noqa: RUF009
    max: Limit = Limit(math.inf)  # noqa: RUF009

    def tensors(self) -> Sequence[Tensor]:
        """The tensors that define the bounds, for comparing them between ranks."""
        parts = (*self.min, *self.max)
        return [as_limit_tensor(part) for part in parts if part is not None]

    def is_valid(self) -> bool:
        """Whether every place has a finite value that it may take."""
        low, high = as_limit_tensor(self.min.base), as_limit_tensor(self.max.base)
        # The largest minimum meets the smallest maximum along an axis that only one of them has.
        for axis in range(min(low.ndim, high.ndim)):
            if low.shape[axis] != high.shape[axis]:
                low, high = low.amax(axis, keepdim=True), high.amin(axis, keepdim=True)
        pairs = [(low, high)] + [
            (self.min.at(positions, self.shape), self.max.at(positions, self.shape))
            for positions in (self.min.positions, self.max.positions)
            if positions is not None
        ]
        return all(((a <= b) & (a < math.inf) & (b > -math.inf)).all() for a, b in pairs)


def as_limit_tensor(limit: float | Tensor) -> Tensor:
    """A number becomes float64, which a tensor's own dtype overrules in arithmetic."""
    if isinstance(limit, Tensor):
        return limit
    return torch.tensor(limit, dtype=torch.float64, device="cpu")


def compact(tensor: Tensor) -> Tensor:
    """A copy that has size 1 along each axis along which `tensor` is constant."""
    for axis in range(tensor.ndim):
        first = tensor.narrow(axis, 0, min(tensor.shape[axis], 1))
        if tensor.stride(axis) == 0 or torch.equal(tensor, first.expand(tensor.shape)):
            tensor = first
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
