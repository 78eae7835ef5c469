"""Which elements of a matrix may stay, and how many."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from maskgrad.core.selection import highest


@dataclass(frozen=True)
class Budget:
    """The constraints on the mask of a matrix, or of a stack of them.

    Attributes:
        frozen: The elements that stay as they are.
        pruned: The elements that go in any case. None of them is in `frozen`.
        count: How many of the other, free elements stay.
        pattern: If given, `count` is unused, and `n` stay of each `m` along the last axis.
    """

    frozen: Tensor
    pruned: Tensor
    count: int
    pattern: tuple[int, int] | None

    @cached_property
    def has_held(self) -> bool:
        """Whether any element is frozen or already pruned."""
        return bool(self.frozen.any() or self.pruned.any())

    @cached_property
    def is_decided(self) -> bool:
        """Whether all free elements stay, so that there is nothing to choose."""
        if self.pattern is None:
            return self.count == int(self._free().count_nonzero())
        n, m = self.pattern
        return self.has_held and bool((self.pruned.reshape(-1, m).sum(1) >= m - n).all())

    def split(self, size: int, axis: int) -> list["Budget"]:
        """Split into the budgets of slices of this size, whose counts add up to this one's."""
        sizes = torch.stack([free.count_nonzero() for free in self._free().split(size, axis)])
        parts = (self.frozen.split(size, axis), self.pruned.split(size, axis))
        return [
            replace(self, frozen=frozen, pruned=pruned, count=count)
            for frozen, pruned, count in zip(*parts, self._shares(sizes).tolist(), strict=True)
        ]

    def best(self, scores: Tensor) -> Tensor:
        """Return the mask that keeps the highest `scores`, which may be overwritten."""
        if self.has_held:
            scores.masked_fill_(self.pruned, -torch.inf)
            scores.masked_fill_(self.frozen, torch.inf if self.pattern else -torch.inf)
        if self.pattern:
            groups = scores.reshape(-1, self.pattern[1])
            counts = torch.full((len(groups),), self.pattern[0], device=scores.device)
            keep = highest(groups, counts).view(scores.shape)
        else:
            keep = highest(scores, torch.tensor(self.count))
        return (keep & ~self.pruned) | self.frozen if self.has_held else keep

    def best_in_rows(self, scores: Tensor) -> Tensor:
        """Like `best`, but each row keeps the same fraction of its free elements."""
        if self.pattern:
            return self.best(scores)
        free = self._free()
        counts = self._shares(free.sum(1)).to(scores.device)
        return highest(scores, counts, free) | self.frozen

    def _free(self) -> Tensor:
        return ~(self.frozen | self.pruned)

    def _shares(self, sizes: Tensor) -> Tensor:
        """Divide `count` in proportion to `sizes`. Rounding the running sum keeps the total."""
        ends = sizes.cpu().cumsum(0).double()
        ends = (ends * (self.count / ends[-1].clamp(min=1))).add_(0.5).long()
        return ends.diff(prepend=ends.new_zeros(1))
