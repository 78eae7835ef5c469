"""Edges as parallel arrays, and what to do about a pair that is listed twice."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from maskgrad.connections.edges.axis import Axis, show
from maskgrad.errors import MaskError

DUPLICATES = ("error", "sum", "first")


def check_choice(argument: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse a value that is not one of `choices`. Types count, so 1 is not True."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        expected = ", ".join(map(repr, choices))
        raise MaskError(f"{argument}={show(value)} is not known; pass one of {expected}.")


@dataclass(frozen=True, eq=False)
class EdgeList:
    """The two ends and the value of each edge. Immutable, so `Connections` can share its arrays."""

    inputs: Axis
    outputs: Axis
    values: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs.ids)

    def take(self, edges: np.ndarray) -> "EdgeList":
        """Only these edges, given by index or by mask."""
        values = None if self.values is None else self.values[edges]
        return EdgeList(self.inputs.take(edges), self.outputs.take(edges), values)

    def describe(self, edge: int) -> str:
        """One edge, for a message."""
        return f"{show(self.inputs.label(edge))} -> {show(self.outputs.label(edge))}"

    def table(self) -> dict[str, np.ndarray]:
        """Copies of the columns, ready for `pandas.DataFrame`."""
        table = {"input": self.inputs.labels(), "output": self.outputs.labels()}
        return table if self.values is None else {**table, "weight": self.values.copy()}

    def without_duplicates(
        self, duplicates: str, line_of: Callable[[int], int] | None = None
    ) -> "EdgeList":
        """Keep each pair once, where it first appeared. `line_of` gives the line of an edge."""
        check_choice("duplicates", duplicates, DUPLICATES)
        # Sorting the pairs themselves is several times faster than sorting their indices.
        ordered = self.pair_codes()
        ordered.sort()
        if not (ordered[1:] == ordered[:-1]).any():
            return self
        _, first, group = np.unique(self.pair_codes(), return_index=True, return_inverse=True)
        if duplicates == "error":
            repeats = np.flatnonzero(first[group] != np.arange(len(self)))
            again = int(repeats[0])
            raise MaskError(
                f"The edge {self.describe(again)} is listed twice, "
                f"{_places(int(first[group[again]]), again, line_of)} (repeats in all: "
                f"{len(repeats):,}); expected each pair once. Pass duplicates='sum' to add the "
                "values, or duplicates='first' to keep the first."
            )
        kept = np.sort(first)
        edges = self.take(kept)
        if duplicates == "first" or self.values is None:
            return edges
        return EdgeList(edges.inputs, edges.outputs, self.sums(group)[group[kept]])

    def sums(self, group: np.ndarray) -> np.ndarray:
        """The total value of each group, given the group of each edge."""
        sums = np.bincount(group, self.values)
        if not np.isfinite(sums).all():
            overflown = self.describe(int(np.isinf(sums)[group].argmax()))
            raise MaskError(f"The values of {overflown} add up to infinity. Scale them down.")
        return sums

    def pair_codes(self) -> np.ndarray:
        """Encode the two ends of each edge as one integer."""
        rows, columns, width = self.outputs.ids, self.inputs.ids, self.inputs.extent
        if self.outputs.extent * width > np.iinfo(np.int64).max:
            rows, columns = (np.unique(ids, return_inverse=True)[1] for ids in (rows, columns))
            width = len(self)
        codes = rows * width
        codes += columns
        return codes


def _places(first: int, second: int, line_of: Callable[[int], int] | None) -> str:
    if line_of is None:
        return f"at positions {first} and {second}"
    first, second = sorted((line_of(first), line_of(second)))
    return f"on line {first}" if first == second else f"on line {first} and line {second}"
