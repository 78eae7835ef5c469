"""Sorting a graph's units into groups, and saying how many of each group may stay."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import get_args

import torch
from torch import Tensor

from maskgrad.pruning.units.graph import Kind, TensorAxis, UnitGraph, components, parents_of


@dataclass(eq=False)
class Group:
    """Units that run through the same tensors, or that have to shrink in proportion.

    Attributes:
        parts: The units, in parts that all keep the same fraction.
        is_grid: Whether the parts are the query heads of each key head, so that one can go whole.
        most_steps: If not 0, the number of units kept is a multiple of `len(units) / most_steps`.
        least: How many have to stay. It is 0 for a residual branch that `shrink` can remove.
        reason: Why they are left alone, or None.
    """

    units: Tensor
    parts: list[Tensor]
    kind: Kind = "channels"
    is_grid: bool = False
    most_steps: int = 0
    least: int = 1
    reason: str | None = None

    def counts(self) -> list[int]:
        """How many units may stay, in rising order."""
        if self.is_grid:
            counts = [rows * columns for rows, columns in reversed(self._grids())]
        else:
            step = len(self.units) // math.gcd(*map(len, self.parts), self.most_steps)
            counts = list(range(step, len(self.units) + 1, step))
        return [count for count in (0, *counts) if count >= self.least]

    def allows(self, kept: Tensor) -> bool:
        """Whether the group can be cut to those of its units that `kept` says."""
        shares = {Fraction(int(kept[part].sum()), len(part)) for part in self.parts}
        is_even = len(shares - {0} if self.is_grid else shares) <= 1
        count = int(kept[self.units].sum())
        return is_even and count >= self.least and count * self.most_steps % len(self.units) == 0

    def ranked(self, scores: Tensor) -> Tensor:
        """Order the units, best first, so that the first of any of `counts()` can stay together."""
        parts = [part[scores[part].argsort(descending=True, stable=True)] for part in self.parts]
        if not self.is_grid:
            steps = math.gcd(*map(len, parts), self.most_steps)
            return torch.cat([part.view(steps, -1) for part in parts], 1).flatten()
        grid, dropped = torch.stack(parts), []
        for rows, columns in self._grids()[1:]:
            grid = grid[scores[grid].sum(1).argsort(descending=True, stable=True)]
            dropped.append(grid[rows:].flatten() if rows < len(grid) else grid[:, columns])
            grid = grid[:rows, :columns]
        return torch.cat([grid.flatten(), *reversed(dropped)])

    def _grids(self) -> list[tuple[int, int]]:
        """The numbers of key heads and of query heads under each, by the smallest steps down."""
        grids = [(len(self.parts), len(self.parts[0]))]
        while grids[-1] != (1, 1):
            rows, columns = grids[-1]
            grids.append((rows, columns - 1) if columns >= rows else (rows - 1, columns))
        return grids


class Grouping:
    """The units of a graph, in groups.

    Attributes:
        is_free: For each unit, whether it may go.
        family: For each unit, a number that it shares with those in the same tensors.
        balances: Units of shape (parts, size), of which all parts have to keep equally many.
        shared_keys: The key heads that go with their last query head, and those query heads.
    """

    def __init__(self, graph: UnitGraph, blocked: Iterable[tuple[Tensor, str]] = ()) -> None:
        self.graph = graph
        is_key = graph.among([keys for keys, _ in graph.shared_keys])
        is_made = graph.among([a.labels for a in graph.axes.values() if a.role == "makes"])
        routed = [mixer.labels for mixer in graph.mixers.values() if mixer.axis is None]
        is_read = graph.among([*(each.inputs for each in graph.connections.values()), *routed])
        reasons = [*graph.blocked, *blocked, *self._beside_unused_parameters()]
        reasons.append(((~is_read & ~is_key).nonzero(), "no layer reads them"))
        reason = graph.filled(-1)
        for number, (labels, _) in reversed(list(enumerate(reasons))):
            reason[labels] = number
        self.is_free = is_made & (reason < 0)
        # A fused projection is split by the numbers of heads, which need not be in proportion.
        self.balances = [parts for parts in graph.balances if not is_key[parts].any()]
        grids = [queries for _, queries in graph.shared_keys]
        self._block_unequal_parts([*self.balances, *grids])
        self.family = self._refined(
            self.is_free, [a.labels.view(1, -1) for a in graph.axes.values()]
        )
        cell = self._refined(self.family, [*self.balances, *grids])
        tied = [self.family[p[self.is_free[p]]].unique() for p in (*self.balances, *grids)]
        pairs = [torch.stack([families, families.roll(1)]) for families in tied]
        root = components(graph.count, pairs)[self.family]
        kind = graph.filled(0)
        for labels, name in sorted(graph.kinds, key=lambda pair: get_args(Kind).index(pair[1])):
            kind[labels] = get_args(Kind).index(name)
        self.groups = []
        for units in _split_by(root, (is_made & ~is_key).nonzero()[:, 0]):
            group = Group(units, _split_by(cell, units), get_args(Kind)[int(kind[units].max())])
            if not self.is_free[units[0]]:
                number = int(
                    reason[units].max() if reason[units].min() < 0 else reason[units].min()
                )
                group.reason = reasons[number][1] if number >= 0 else _UNEQUAL
            self.groups.append(group)
        self._sort_shared_keys()
        self._find_limits()

    def numbers(self) -> Tensor:
        """For each unit, the place of its group in `groups`, or -1. A key head has its queries'."""
        numbers = self.graph.filled(-1)
        for number, group in enumerate(self.groups):
            numbers[group.units] = number
        for keys, queries in self.graph.shared_keys:
            numbers[keys] = numbers[queries[:, 0]]
        return numbers

    def axes_of_groups(self) -> list[list[TensorAxis]]:
        """For each group, the axes on which its units lie."""
        numbers = self.numbers()
        found: list[list[TensorAxis]] = [[] for _ in self.groups]
        for axis in self.graph.axes.values():
            for number in numbers[axis.labels].unique().tolist():
                if number >= 0:
                    found[number].append(axis)
        return found

    def with_keys(self, kept: Tensor) -> Tensor:
        """Keep, in place, exactly the shared key heads that a kept query head reads."""
        for keys, queries in self.shared_keys:
            kept[keys] = kept[queries].any(1)
        return kept

    def leave_alone(self, group: Group, reason: str) -> None:
        """Keep all units of a group."""
        group.reason, self.is_free[group.units] = reason, False
        for keys, queries in self.shared_keys if group.is_grid else ():
            self.is_free[keys] = self.is_free[queries].any(1)

    def _beside_unused_parameters(self) -> list[tuple[Tensor, str]]:
        """Any part of a model may read its hidden size, such as an expert that got no token."""
        unused = {size: name for name, shape in self.graph.unused.items() for size in shape}
        return [
            (mixer.labels, f"{name} is as wide, and did not run on the example")
            for mixer in self.graph.mixers.values()
            if mixer.axis is not None and (name := unused.get(len(mixer.labels)))
        ]

    def _block_unequal_parts(self, balances: list[Tensor]) -> None:
        """Cutting in proportion keeps parts equal only if they have equally many free units."""
        while unequal := [p for p in balances if len(self.is_free[p].sum(1).unique()) > 1]:
            self.is_free &= ~self.graph.among(unequal)

    def _refined(self, classes: Tensor, matrices: list[Tensor]) -> Tensor:
        """Split the classes of units by how often a unit occurs in each row of these matrices."""
        generator = torch.Generator().manual_seed(0)
        # Sums of random numbers, which differ unless the rows are the same.
        hashes = classes.long().clone()
        for rows in matrices:
            marks = torch.randint(2**56, (len(rows), 1), generator=generator, device="cpu")
            hashes.index_add_(0, rows.flatten(), marks.expand(rows.shape).flatten())
        return hashes.unique(return_inverse=True)[1]

    def _sort_shared_keys(self) -> None:
        """Let key heads go where one attention reads them and its query heads are a group."""
        numbers, pairs = self.numbers(), self.graph.shared_keys
        readers: dict[int, set[int]] = {}
        for keys, queries in pairs:
            readers.setdefault(int(keys[0]), set()).add(int(numbers[queries[0, 0]]))
        verdicts: dict[int, bool] = {}
        for keys, queries in pairs:
            number = int(numbers[queries[0, 0]])
            group = self.groups[number]
            verdicts[number] = (
                verdicts.get(number, group.reason is None)
                and bool(self.is_free[keys].all())
                and (len(group.parts), len(group.units)) == (len(keys), queries.numel())
                and len(readers[int(keys[0])]) == 1
            )
        self.shared_keys = []
        for keys, queries in pairs:
            if verdicts[number := int(numbers[queries[0, 0]])]:
                self.groups[number].is_grid = True
                self.shared_keys.append((keys, queries))
            else:
                self.is_free[keys] = False
                self.balances.append(queries)

    def _find_limits(self) -> None:
        graph, numbers = self.graph, self.numbers()
        is_summed = graph.among(graph.summed)
        branches = {path for path, call in graph.calls.items() if not call.is_block}
        for group, axes in zip(self.groups, self.axes_of_groups(), strict=True):
            readers = [graph.connections.get(a.name) for a in axes if a.role == "reads"]
            if (
                group.kind in ("channels", "heads")
                and readers
                and all(reader and is_summed[reader.outputs].all() for reader in readers)
                and all(branches.intersection(parents_of(axis.name)) for axis in axes)
                and all(len(axis.labels) == 1 or axis.role == "carries" for axis in axes)
            ):
                group.least = 0
        for parts, multiple in graph.multiples:
            for group in (self.groups[n] for n in numbers[parts].unique().tolist() if n >= 0):
                group.most_steps = math.gcd(group.most_steps, parts.shape[1] // multiple)
        for mixer in graph.mixers.values():
            if mixer.axis is None:
                self.groups[numbers[mixer.labels[0]]].least = mixer.least


_UNEQUAL = "they have to stay as many as some channels that cannot be cut"


def _split_by(classes: Tensor, units: Tensor) -> list[Tensor]:
    """Split the units by their class, in the order of each class's first unit."""
    found, order = classes[units].sort(stable=True)
    sizes = found.unique_consecutive(return_counts=True)[1].tolist()
    return sorted(units[order].split(sizes), key=lambda part: int(part[0]))
