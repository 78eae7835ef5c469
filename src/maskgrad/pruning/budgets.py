"""Sharing a number of weights among layers."""

import math
from collections.abc import Sequence

from maskgrad.core.selection import Shape


def erk_counts(shapes: Sequence[Shape], sizes: Sequence[int], density: float) -> list[int]:
    """How many of its `sizes[i]` candidates each layer keeps under the Erdős-Rényi-Kernel rule.

    Densities are proportional to `sum(shape) / prod(shape)`, and at most 1.
    """
    budget = round(density * sum(sizes))
    ratios = {
        i: max(sum(shape), 1) / math.prod(shape) for i, shape in enumerate(shapes) if sizes[i]
    }
    shares = [float(size) for size in sizes]
    left = budget
    while ratios:
        scale = left / sum(ratio * sizes[i] for i, ratio in ratios.items())
        densest = max(ratios, key=ratios.__getitem__)
        if scale * ratios[densest] <= 1:
            for i, ratio in ratios.items():
                shares[i] = scale * ratio * sizes[i]
            break
        left -= sizes[densest]
        del ratios[densest]
    # Rounding up the largest remainders meets the budget exactly.
    counts = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(counts)), key=lambda i: counts[i] - shares[i])
    for i in by_remainder[: budget - sum(counts)]:
        counts[i] += 1
    return counts


def least_count(density: float, size: float) -> int:
    """The fewest of `size` candidates that make up `density`."""
    # Rounded first, since 0.07 * 100 is a little over 7.
    return math.ceil(round(density * size, 9))
