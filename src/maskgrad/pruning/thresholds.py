"""The highest scores of many tensors, found without joining them, and of each row of one."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from maskgrad.core.selection import highest

# Temporaries of this many elements stay in the cache, and up to this many scores are just joined.
_CHUNK = 2**20
_SAMPLES = 2**16
# Four standard deviations of a quantile's place among the samples.
_MARGIN = 2 * int(_SAMPLES**0.5)


def highest_overall(scores: Sequence[Tensor], count: int) -> list[Tensor]:
    """Masks of the `count` highest of all the flat `scores`; the earlier element wins a tie."""
    sizes = [len(part) for part in scores]
    dtype = reduce(torch.promote_types, (part.dtype for part in scores), torch.float32)
    if count in (0, sum(sizes)):
        return [torch.full_like(part, count > 0, dtype=torch.bool) for part in scores]
    if sum(sizes) <= _CHUNK:
        joined = torch.cat([part.to(scores[0].device, dtype) for part in scores])
        masks = list(highest(joined, torch.tensor(count)).split(sizes))
        return [mask.to(part.device, copy=True) for mask, part in zip(masks, scores, strict=True)]
    threshold, ties = _threshold(scores, count, dtype)
    masks = [torch.empty_like(part, dtype=torch.bool) for part in scores]
    for chunk, mask in zip(_chunks(scores, dtype), _chunks(masks, torch.bool), strict=True):
        torch.gt(chunk, threshold, out=mask)
        if ties:
            tied = (chunk == threshold).nonzero().flatten()[:ties]
            mask[tied] = True
            ties -= len(tied)
    return masks


def highest_in_rows(scores: Tensor, counts: Tensor, eligible: Tensor) -> Tensor:
    """A mask of the `counts[i]` highest eligible scores in each row `i` of a matrix."""
    kept = torch.empty(scores.shape, dtype=torch.bool, device=scores.device)
    height = max(_CHUNK // max(scores.shape[1], 1), 1)
    for start in range(0, len(scores), height):
        rows = slice(start, start + height)
        order = scores[rows].sort(dim=1, descending=True, stable=True).indices
        in_order = eligible[rows].gather(1, order)
        kept[rows].scatter_(1, order, in_order & (in_order.cumsum(1) <= counts[rows, None]))
    return kept


def _chunks(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    return (chunk.to(dtype) for tensor in tensors for chunk in tensor.split(_CHUNK))


def _threshold(scores: Sequence[Tensor], count: int, dtype: torch.dtype) -> tuple[float, int]:
    """The `count`-th highest score, and how many of the scores that equal it are to be kept.

    This is Floyd and Rivest's selection: two samples bracket the answer, and only the scores
    between them go into the next round. Chance affects the time alone.
    """
    generator = torch.Generator().manual_seed(0)
    while True:
        high, low = _bracket(scores, count, generator)
        tallies, between = torch.zeros(3, dtype=torch.int64, device="cpu"), []
        for chunk in _chunks(scores, dtype):
            below_high = chunk < high
            tests = (chunk > high, ~below_high, chunk >= low)
            tallies += torch.stack([test.count_nonzero() for test in tests]).cpu()
            between.append(chunk[below_high.logical_and_(chunk > low)])
        above_high, from_high, from_low = tallies.tolist()
        above_low = from_high + sum(map(len, between))
        if count <= above_high:
            scores = [chunk[chunk > high] for chunk in _chunks(scores, dtype)]
        elif count <= from_high:
            return high, count - above_high
        elif count <= above_low:
            scores, count = between, count - from_high
        elif count <= from_low:
            return low, count - above_low
        else:
            scores = [chunk[chunk < low] for chunk in _chunks(scores, dtype)]
            count -= from_low


def _bracket(scores: Sequence[Tensor], count: int, generator: torch.Generator) -> list[float]:
    """Two of the scores, the first probably above the `count`-th highest and the second below."""
    total = sum(map(len, scores))
    margin, drawn = 0, list(scores)
    if total > _SAMPLES:
        margin, drawn = _MARGIN, []
        for part in filter(len, scores):
            size = -(-len(part) * _SAMPLES // total)
            places = torch.randint(len(part), (size,), generator=generator, device="cpu")
            drawn.append(part[places.to(part.device)])
    samples = torch.cat([part.cpu().double() for part in drawn]).sort(descending=True).values
    middle = (count - 1) * len(samples) // total
    return samples[[max(middle - margin, 0), min(middle + margin, len(samples) - 1)]].tolist()
