"""Dropping and growing connections, as sorted flat positions in dense and sparse weights alike.

For a sparse layer, nothing here allocates a tensor of the dense weight's size.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from maskgrad.core.distributed import whole
from maskgrad.core.masks import MaskChange, mask_state
from maskgrad.core.selection import ParamRef, highest
from maskgrad.errors import MaskError


class Occupancy:
    """One weight's connections before an update.

    Attributes:
        size: The number of elements in the dense weight.
        taken: The positions where nothing can grow.
        active: How many of those train, and so may be dropped.
    """

    def __init__(self, ref: ParamRef) -> None:
        self.ref, self.state = ref, mask_state(ref)
        self.size = torch.Size(ref.shape).numel()
        trainable, values = self.state.trainable.flatten(), whole(ref.parameter.detach()).flatten()
        if ref.sparse:
            self.taken = ref.sparse.pattern.positions.to(values.device)
        else:
            self.taken = (self.state.frozen | ~self.state.pruned).flatten().nonzero().flatten()
            values = ref.storage.to_dense(values).flatten() if ref.storage else values
            trainable, values = trainable[self.taken], values[self.taken]
        self._trainable, self._magnitudes = trainable, values[trainable].abs()
        self.active = len(self._magnitudes)

    def survivors(self, count: int) -> Tensor:
        """Return the positions that stay taken when the `count` smallest weights are dropped."""
        if self._magnitudes.isnan().any():
            raise MaskError(
                f"{self.ref.name}: has NaN weights, so they cannot be ranked. Training has "
                "diverged: go back to a checkpoint."
            )
        kept = highest(self._magnitudes, torch.tensor(self.active - count))
        return self.taken[(~self._trainable).masked_scatter_(self._trainable, kept)]

    def stored_among(self, positions: Tensor) -> Tensor:
        """Sort `positions` into a pattern, without the frozen ones that a packed weight omits."""
        if self.ref.has_fixed_masks:
            positions = positions[~self.state.frozen.flatten()[positions]]
        return positions.sort().values

    def mask_change(self, positions: Tensor) -> MaskChange:
        """Build the change that prunes a dense weight to `positions`, which include frozen ones."""
        pruned = torch.ones(self.size, dtype=torch.bool, device=positions.device)
        pruned = pruned.index_fill_(0, positions, False).view(self.ref.shape)
        held = self.state.pruned & self.state.frozen
        return MaskChange(self.ref, replace(self.state, pruned=pruned | held))


def random_free(size: int, taken: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw `count` distinct positions below `size` that are not taken, uniformly."""
    free = size - len(taken)
    if free <= 4 * count:
        picks = torch.randperm(free, generator=generator, device="cpu")[:count]
    else:
        picks = torch.empty(0, dtype=torch.int64, device="cpu")
        while missing := count - len(picks):
            drawn = torch.randint(free, (missing,), generator=generator, device="cpu")
            picks = torch.cat([picks, drawn]).unique()
    # The n-th free position is n plus the number of taken ones before it.
    picks = picks.to(taken.device)
    free_before = taken - torch.arange(len(taken), device=taken.device)
    return picks + torch.searchsorted(free_before, picks, right=True)


def largest_free(tiles: Iterable[Tensor], taken: Tensor, count: int) -> Tensor:
    """Find the `count` free positions where the consecutive flat `tiles` are largest in size."""
    scores, positions = [], [taken[:0]]
    start, pending, threshold = 0, 0, -1.0
    for tile in tiles:
        tile = tile.abs().nan_to_num_()
        bounds = torch.tensor([start, start + len(tile)], device=taken.device)
        first, last = torch.searchsorted(taken, bounds).tolist()
        tile[taken[first:last] - start] = -1
        # Strictly above, since an earlier position wins a tie.
        places = (tile > threshold).nonzero().flatten()
        scores.append(tile[places])
        positions.append(places + start)
        start, pending = start + len(tile), pending + len(places)
        if pending >= 2 * count:
            scores, positions = _best(scores, positions, count)
            pending, threshold = count, float(scores[0].min())
    return _best(scores, positions, count)[1][0]


def _best(
    scores: list[Tensor], positions: list[Tensor], count: int
) -> tuple[list[Tensor], list[Tensor]]:
    joined = torch.cat(scores)
    kept = highest(joined, torch.tensor(count))
    return [joined[kept]], [torch.cat(positions)[kept]]
