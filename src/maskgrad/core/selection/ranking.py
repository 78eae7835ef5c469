"""Finds exactly the highest scores. Every top-k selection of elements goes through `highest`."""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from maskgrad import _torch

# Up to this length, comparing all pairs in a row is faster than sorting it.
_SHORT_ROW = 8
# Rows are sorted this many elements at a time, which bounds the temporaries.
_CHUNK = 2**20


def highest(scores: Tensor, count: Tensor, among: Tensor | None = None) -> Tensor:
    """Return a mask of the `count` highest scores. The lower index wins a tie.

    Args:
        scores: A tensor without NaN.
        count: One number for the whole tensor, or one for each row of a matrix. It is a tensor so
            that changing it neither recompiles a graph nor waits for a device.
        among: If given, only the elements where it is True can be chosen.
    """
    scores = scores.detach()
    if count.ndim == 0:
        if among is None and _is_plain_cpu(scores):
            return _by_partition(scores, int(count))
        among = None if among is None else among.reshape(1, -1)
        return _by_sorting(scores.reshape(1, -1), count, among).view(scores.shape)
    if scores.shape[1] <= _SHORT_ROW:
        return _by_pairs(scores, count, among)
    height = max(_CHUNK // scores.shape[1], 1)
    chunks = (slice(start, start + height) for start in range(0, max(len(scores), 1), height))
    return torch.cat(
        [
            _by_sorting(scores[rows], count[rows, None], None if among is None else among[rows])
            for rows in chunks
        ]
    )


def _by_sorting(rows: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    order = rows.sort(dim=1, descending=True, stable=True).indices
    allowed = torch.ones_like(rows, dtype=torch.bool) if among is None else among.gather(1, order)
    return torch.zeros_like(allowed).scatter(1, order, allowed & (allowed.cumsum(1) <= count))


def _by_pairs(rows: Tensor, count: Tensor, among: Tensor | None) -> Tensor:
    columns = rows.T.contiguous()
    allowed = None if among is None else among.T.contiguous()
    # Each element starts behind the earlier ones, and trades places with those that it beats.
    ranks = torch.arange(len(columns), dtype=torch.int8, device=rows.device)
    ranks = ranks[:, None].repeat(1, len(rows))
    for earlier, later in combinations(range(len(columns)), 2):
        beats = columns[later] > columns[earlier]
        if allowed is not None:
            beats = allowed[later] & (beats | ~allowed[earlier])
        ranks[earlier] += beats.view(torch.int8)
        ranks[later] -= beats.view(torch.int8)
    kept = ranks < count.clamp(max=_SHORT_ROW).to(torch.int8)
    return (kept if allowed is None else kept & allowed).T.contiguous()


def _by_partition(scores: Tensor, count: int) -> Tensor:
    # NumPy's partition takes linear time, and is many times faster than `kthvalue`.
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    values = scores.flatten().to(torch.promote_types(scores.dtype, torch.float32)).numpy()
    threshold = np.partition(values, -count)[-count]
    mask = values >= threshold
    if (surplus := np.count_nonzero(mask) - count) > 0:
        mask[np.flatnonzero(values == threshold)[-surplus:]] = False
    return torch.from_numpy(mask).view(scores.shape)


def _is_plain_cpu(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _torch.is_batched(tensor):
        return False
    return type(tensor) is Tensor and tensor.is_cpu
