"""Gathers the edges of a file batch by batch, and remembers the line of each."""

from collections.abc import Sequence

import numpy as np

from maskgrad.connections.edges import AxisBuilder, EdgeList
from maskgrad.connections.files.blocks import Cells
from maskgrad.connections.files.name_cache import NameCache
from maskgrad.connections.files.options import ReadOptions


class EdgeCollector:
    """Numbers the names at both ends as they arrive, and enforces `max_edges`."""

    def __init__(self, options: ReadOptions) -> None:
        self.inputs = AxisBuilder()
        self.outputs = AxisBuilder()
        self._caches = NameCache(self.inputs), NameCache(self.outputs)
        self._options = options
        self._lines: list[range | np.ndarray] = []
        self._count = 0

    def add(
        self, inputs: list[str] | Cells, outputs: list[str] | Cells, lines: Sequence[int]
    ) -> None:
        """Append edges, with the line of each."""
        if not lines:
            return
        self._count += len(lines)
        self._options.check_edge_count(self._count, lines[-1])
        builders = self.inputs, self.outputs
        for names, builder, cache in zip((inputs, outputs), builders, self._caches, strict=True):
            builder.extend(cache.codes(names) if isinstance(names, Cells) else builder.codes(names))
        self._lines.append(lines if isinstance(lines, range) else np.array(lines))

    def line_of(self, edge: int) -> int:
        """The line on which an edge stood."""
        for lines in self._lines:
            if edge < len(lines):
                break
            edge -= len(lines)
        return int(lines[edge])

    def build(self, values: np.ndarray | None = None) -> EdgeList:
        """All the edges, over sorted axes."""
        return EdgeList(self.inputs.build(strip=True), self.outputs.build(strip=True), values)
