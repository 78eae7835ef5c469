"""The units that selection ranks: single elements, or blocks and slices of them."""

import math

import torch
from torch import Tensor

from maskgrad.core.selection import Shape
from maskgrad.errors import MaskError
from maskgrad.layer_types import Axes
from maskgrad.pruning.arguments import checked_int


class Pools:
    """One tensor's scores, averaged over each block.

    Attributes:
        scores: One for each block, in a tensor with as many axes as the original.
        eligible: Which blocks have an element that may be kept; None if all do.
    """

    def __init__(
        self, name: str, scores: Tensor, among: Tensor | None, block: object, per: object
    ) -> None:
        self.name = name
        self.shape = tuple(scores.shape)
        self.scores = scores
        self.eligible = self._among = among
        self._split: list[int] | None = None
        if block is not None or per is not None:
            self._pool(self._slice_shape(per) if block is None else self._block_shape(block))

    def candidates(self) -> Tensor:
        """Return the flat scores of the eligible blocks."""
        return self.scores.flatten() if self.eligible is None else self.scores[self.eligible]

    def place(self, chosen: Tensor) -> Tensor:
        """Turn a mask over `candidates()` into one over all blocks."""
        if self.eligible is None:
            return chosen.view(self.scores.shape)
        return self.scores.new_zeros(self.scores.shape, dtype=torch.bool).masked_scatter_(
            self.eligible, chosen
        )

    def spread(self, kept: Tensor) -> Tensor:
        """Expand a mask over the blocks to one over the elements."""
        if self._split is None:
            return kept.contiguous()
        one_each = [size for count in kept.shape for size in (count, 1)]
        mask = kept.reshape(one_each).expand(self._split).contiguous().view(self.shape)
        return mask if self._among is None else mask & self._among

    def check_has_rows(self, option: str, axes: Axes | None = None) -> None:
        """Raise unless the tensor has the `axes` that `option` needs."""
        if len(self.shape) <= max(axis or 0 for axis in axes or Axes()):
            raise MaskError(
                f"{self.name}: has shape {self.shape}, but {option} needs a weight with an input "
                "and an output axis. Leave out biases, and convert a sparse layer with to_dense()."
            )

    def _slice_shape(self, per: object) -> Shape:
        self.check_has_rows("per=")
        axes = len(self.shape)
        if type(per) is not int or not -axes <= per < axes:
            raise MaskError(f"{self.name}: got per={per!r}, expected an axis of {self.shape}.")
        return tuple(1 if axis == per % axes else size for axis, size in enumerate(self.shape))

    def _block_shape(self, block: object) -> Shape:
        if not isinstance(block, tuple | list) or not block:
            raise MaskError(f"block: got {block!r}, expected sizes such as (4, 4).")
        sizes = tuple(checked_int(size, "block", 1) for size in block)
        if len(sizes) > len(self.shape) or any(map(int.__mod__, self.shape, sizes)):
            raise MaskError(
                f"{self.name}: has shape {self.shape}, which blocks of {sizes} do not tile. Choose "
                "sizes that divide it, or leave this parameter out of the scores."
            )
        return sizes + self.shape[len(sizes) :]

    def _pool(self, block: Shape) -> None:
        self._split = [
            size
            for whole, side in zip(self.shape, block, strict=True)
            for size in (whole // max(side, 1), side)
        ]
        inside = tuple(range(1, len(self._split), 2))
        scores = self.scores.reshape(self._split)
        live, sizes = scores > -math.inf, torch.tensor(math.prod(block))
        if self._among is not None:
            among = self._among.reshape(self._split)
            live, sizes = live & among, among.sum(inside)
            self.eligible = sizes > 0
        # A pruned element adds nothing to its block, and a block of only such elements ranks last.
        dtype = torch.promote_types(scores.dtype, torch.float32)
        means = torch.where(live, scores, 0).sum(inside, dtype=dtype) / sizes
        self.scores = torch.where(live.any(inside), means, -math.inf)
