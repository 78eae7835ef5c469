"""Gathers the edges of a file batch by batch, and remembers the line of each."""

import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskgrad.connections.edges import Axis, EdgeList, sorted_axis
from maskgrad.connections.files.decimals import NumberParser
from maskgrad.connections.files.options import ReadOptions
from maskgrad.errors import MaskError

Cells: TypeAlias = pa.Array | list[str]


class EdgeCollector:
    """Holds each batch's distinct names once, and enforces `max_edges`."""

    def __init__(self, options: ReadOptions, separator: str) -> None:
        self._options = options
        self._numbers = NumberParser(options.decimal, separator)
        self._names: tuple[list[pa.DictionaryArray], list[pa.DictionaryArray]] = [], []
        self._values: list[np.ndarray] = []
        self._lines: list[Sequence[int]] = []
        self._count = 0

    def add(
        self, lines: Sequence[int], inputs: Cells, outputs: Cells, values: Cells | None = None
    ) -> None:
        """Append edges, given as columns of text with the line of each."""
        if not len(lines):
            return
        self._count += len(lines)
        self._options.check_edge_count(self._count)
        # A list would take five times the memory.
        self._lines.append(lines if isinstance(lines, range) else array.array("q", lines))
        for batches, names in zip(self._names, (inputs, outputs), strict=True):
            batches.append(_as_arrow(names).dictionary_encode())
        if values is not None:
            self._values.append(self._numbers.parse(_as_arrow(values), lines))

    def build(self) -> EdgeList:
        """All the edges over sorted axes, each pair once."""
        return self.without_duplicates(self.edges())

    def edges(self) -> EdgeList:
        """All the edges over sorted axes, as they were listed. Call it once."""
        if not self._count:
            raise MaskError("The file lists no edges below its header. Export it again.")
        self._numbers.check_decimal_mark()
        values = np.concatenate(self._values) if self._values else None
        self._values.clear()
        edges = EdgeList(_axis_of(self._names[0]), _axis_of(self._names[1]), values)
        for role, axis in (("input", edges.inputs), ("output", edges.outputs)):
            if (blank := axis.is_named("")).any():
                edge = int(blank.argmax())
                raise MaskError(
                    f"On line {self.line_of(edge)}, the edge {edges.describe(edge)} has no {role}; "
                    "expected a name at both ends. Fill it in, or remove the line if it holds "
                    "totals, units or a note."
                )
        return edges

    def without_duplicates(self, edges: EdgeList) -> EdgeList:
        """Apply `duplicates=` to the result of `edges`."""
        return edges.without_duplicates(self._options.duplicates, self.line_of)

    def line_of(self, edge: int) -> int:
        """The line on which an edge stood."""
        for lines in self._lines:
            if edge < len(lines):
                break
            edge -= len(lines)
        return lines[edge]


def _as_arrow(cells: Cells) -> pa.Array:
    return pa.array(cells, pa.string()) if isinstance(cells, list) else cells


def _axis_of(batches: list[pa.DictionaryArray]) -> Axis:
    """Merge the batches, and empty the list to free their memory."""
    merged = pa.chunked_array(batches).combine_chunks()
    batches.clear()
    names = pc.utf8_trim_whitespace(merged.dictionary).to_pylist()
    return sorted_axis(names, merged.indices.to_numpy())
