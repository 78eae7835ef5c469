"""Ranks the scores of many tensors together, without joining them all."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from maskgrad.core.selection import highest

# Temporaries of this many elements stay in the cache.
_CHUNK = 2**20
_SAMPLES = 2**16
# Four standard deviations of a quantile's place among the samples.
_MARGIN = 2 * int(_SAMPLES**0.5)


def highest_overall(scores: Sequence[Tensor], count: int) -> list[Tensor]:
    """Return masks of the `count` highest of all the flat `scores`. The earlier one wins a tie.

    Two sampled scores bracket the threshold, as in Floyd and Rivest's selection, and only the
    scores between them are joined and ranked. A bracket that misses is widened, so chance affects
    the time alone.
    """
    if count in (0, sum(map(len, scores))):
        return [torch.full_like(part, count > 0, dtype=torch.bool) for part in scores]
    dtype = reduce(torch.promote_types, (part.dtype for part in scores), torch.float32)
    masks = [torch.empty_like(part, dtype=torch.bool) for part in scores]
    for high, low in _brackets(scores, count):
        left, undecided, values = count, [], []
        for chunk, mask in zip(_chunks(scores, dtype), _chunks(masks, torch.bool), strict=True):
            left -= int(torch.gt(chunk, high, out=mask).count_nonzero())
            places = (chunk >= low).logical_xor_(mask).nonzero().flatten()
            undecided.append((mask, places.int()))
            values.append(chunk[places].to(scores[0].device))
        if 0 <= left <= sum(map(len, values)):
            break
    chosen = highest(torch.cat(values), torch.tensor(left)).split([len(part) for part in values])
    for (mask, places), part in zip(undecided, chosen, strict=True):
        mask[places] = part.to(mask.device)
    return masks


def _chunks(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    return (chunk.to(dtype) for tensor in tensors for chunk in tensor.split(_CHUNK))


def _brackets(scores: Sequence[Tensor], count: int) -> Iterator[tuple[float, float]]:
    """Yield ever wider bounds for the `count`-th highest score. The last ones are infinite."""
    total = sum(map(len, scores))
    if total > _CHUNK:
        generator, drawn = torch.Generator().manual_seed(0), []
        for part in filter(len, scores):
            size = math.ceil(len(part) * _SAMPLES / total)
            places = torch.randint(len(part), (size,), generator=generator, device="cpu")
            drawn.append(part[places.to(part.device)].cpu().double())
        samples = torch.cat(drawn).sort(descending=True).values
        middle, margin = (count - 1) * len(samples) // total, _MARGIN
        while margin < len(samples):
            above, below = middle - margin, middle + margin
            yield (
                float(samples[above]) if above >= 0 else math.inf,
                float(samples[below]) if below < len(samples) else -math.inf,
            )
            margin = 4 * margin + 1
    yield math.inf, -math.inf
