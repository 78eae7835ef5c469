"""Spends a budget where it hurts least."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

Plan: TypeAlias = dict[str, float]
"""The fraction that each group of units or each weight keeps."""

# The search aims this far above a speed-up, so that timing it again does not fall short.
_MARGIN, _TOLERANCE, _TRIALS = 1.05, 0.025, 5


class Choices(NamedTuple):
    """The fractions that one part can keep, in falling order, with the error and cost of each."""

    fractions: list[float]
    errors: list[float]
    costs: list[float]


class Cuts:
    """All the cuts that can be made, in the order of least added error for the cost saved.

    The first `n` of them are the best plan for their cost, if errors and costs add up over parts.
    """

    def __init__(self, choices: Mapping[str, Choices]) -> None:
        self._whole = {name: part.fractions[0] for name, part in choices.items()}
        self._cuts = sorted(
            (cut for name, part in choices.items() for cut in _convex_cuts(name, part)),
            key=lambda cut: cut[0],
        )
        self._saved = [0.0]
        for *_, saved in self._cuts:
            self._saved.append(self._saved[-1] + saved)

    def plan(self, count: int) -> Plan:
        """Return the plan after the first `count` cuts."""
        return self._whole | {name: fraction for _, name, fraction, _ in self._cuts[:count]}

    def first_plan(self, is_enough: Callable[[Plan], bool]) -> Plan:
        """Return the plan with the fewest cuts that is enough, or else the one with all."""
        counts = range(len(self._cuts))
        return self.plan(bisect.bisect_left(counts, True, key=lambda n: is_enough(self.plan(n))))

    def plan_for_speedup(
        self, wanted: float, best: float, measure: Callable[[Plan], float]
    ) -> Plan:
        """Time a few plans, and return the mildest that is fast enough.

        `best` is the speed-up after all cuts. Time is taken to be linear in the saved cost between
        the nearest trials on either side.
        """
        aim = wanted * _MARGIN
        slow, fast = (0, 1.0), (len(self._cuts), best)
        for trial in itertools.count():
            if fast[0] - slow[0] <= 1 or fast[1] <= aim:
                break
            share = (1 / slow[1] - 1 / aim) / (1 / slow[1] - 1 / fast[1])
            saved = self._saved[slow[0]] + share * (self._saved[fast[0]] - self._saved[slow[0]])
            count = min(max(bisect.bisect_left(self._saved, saved), slow[0] + 1), fast[0])
            if trial == _TRIALS or count == fast[0]:
                return self.plan(count)
            found = measure(self.plan(count))
            if abs(found / aim - 1) <= _TOLERANCE:
                return self.plan(count)
            slow, fast = (slow, (count, found)) if found > aim else ((count, found), fast)
        return self.plan(fast[0])


def _convex_cuts(name: str, part: Choices) -> list[tuple[float, str, float, float]]:
    """List the steps along the lower convex hull: error per cost, name, fraction, saved cost."""

    def slope(start: int, end: int) -> float:
        saved = part.costs[start] - part.costs[end]
        return (part.errors[end] - part.errors[start]) / max(saved, 1e-30)

    hull = [0]
    for end in range(1, len(part.fractions)):
        while len(hull) > 1 and slope(hull[-1], end) < slope(hull[-2], hull[-1]):
            hull.pop()
        hull.append(end)
    # A long step is taken one choice at a time, so that a plan can stop within it.
    return [
        (slope(start, end), name, part.fractions[at], part.costs[at - 1] - part.costs[at])
        for start, end in itertools.pairwise(hull)
        for at in range(start + 1, end + 1)
    ]
