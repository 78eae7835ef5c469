"""Which inputs feed which outputs."""

import os
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskgrad.connections.alignment import Alignment, on_layer
from maskgrad.connections.edges import (
    DUPLICATES,
    Column,
    ColumnChoice,
    EdgeList,
    Name,
    check_choice,
    key_of,
    names_of,
    with_reverses,
)
from maskgrad.connections.placement import flat_positions
from maskgrad.connections.sources import (
    edges_of_dataframe,
    edges_of_graph,
    edges_of_matrix,
    edges_of_sequences,
)
from maskgrad.core.selection import AxisNames, PositionSelection, Shape
from maskgrad.errors import MaskError, warn

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

Duplicates = Literal["error", "sum", "first"]
Rows = Literal["inputs", "outputs"]


class Connections(PositionSelection):
    """Edges from inputs to outputs, by id or by name: a selection over `(outputs, inputs)`.

    It never changes once made. Edges keep the order given, and each axis lists its names in
    sorted order until `align` gives it another.

    Args:
        inputs: Where each edge starts. Integers are positions, and strings are names.
        outputs: Where each edge ends.
        values: A number for each edge, or one for all.
        duplicates: For a pair that is listed twice: raise, add its values, or keep the first.
        undirected: Add the reverse of each edge after the edges given, so that both axes hold all
            the nodes. An edge given both ways counts once if its values agree; otherwise
            `duplicates` decides, and `"sum"` adds the two in any case.

    >>> import maskgrad as mg
    >>> c = mg.Connections(inputs=["TP53", "BAX", "TP53"], outputs=["death", "death", "repair"])
    >>> len(c), c.input_names, c.output_names
    (3, ['BAX', 'TP53'], ['death', 'repair'])
    """

    def __init__(
        self,
        *,
        inputs: Iterable[Hashable],
        outputs: Iterable[Hashable],
        values: ArrayLike | None = None,
        duplicates: Duplicates = "error",
        undirected: bool = False,
    ) -> None:
        edges = edges_of_sequences(inputs, outputs, values).without_duplicates(duplicates)
        self._edges = _directed(edges, undirected, duplicates)

    @classmethod
    def _of(cls, edges: EdgeList) -> "Connections":
        connections = cls.__new__(cls)
        connections._edges = edges
        return connections

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        inputs: Column | None = None,
        outputs: Column | None = None,
        values: Column | Literal[False] | None = None,
        header: bool | None = None,
        duplicates: Duplicates = "error",
        *,
        rows: Rows | None = None,
        row_names: bool | None = None,
        undirected: bool = False,
        sheet: str | int | None = None,
        format: Literal["table", "gmt", "mtx"] | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        quote: Literal['"', "'"] | None = '"',
        comment: str | Literal[False] | None = None,
        skip: int = 0,
        max_edges: int = 100_000_000,
        max_bytes: int = 2**32,
        max_line_length: int = 4_000_000,
    ) -> "Connections":
        """Read a table from text, an Excel workbook or Parquet, or read GMT or Matrix Market.

        What is left at None is worked out from the file. Where that is ambiguous, the error gives
        the line and the argument that settles it. Names are always text, even `7157` and `NA`.
        A table has one edge a row, unless `rows` says that it is an adjacency matrix. The file
        may be packed with gzip, bzip2, xz or zip.

        The layout comes from the first 200 rows. A first row without a known header is an edge if
        one of its names occurs again, or if a cell is of one series with a cell below it (two
        numbers, two single letters, or `R-17` and `R-9`). Otherwise `header` must be given.

        Args:
            path: The file.
            inputs: The column where edges start, by name or by position from 0. In GMT, the
                position of the first member.
            outputs: The column where edges end. In GMT, 0 labels the sets by name and 1 by id.
            values: The column of values, or False to read none. By default it is the one headed
                weight, sign, score, value or strength. If another column may hold them, as one
                headed `p_value` may, this must be given.
            header: Whether the first row names the columns.
            duplicates: For a pair that is listed twice: raise, add its values, or keep the first.
            rows: Read a matrix, whose rows are the `"inputs"` or the `"outputs"`. In Matrix
                Market they are the outputs by default.
            row_names: Whether the first column of a matrix labels its rows.
            undirected: Add the reverse of each edge, so that both axes hold all the nodes.
            sheet: The name or position of a workbook's sheet, or of a zip archive's file. It is
                needed only where there are several tables.
            format: By default Matrix Market is known by its banner and GMT by its ending.
            separator: One character; a space stands for any run of spaces and tabs.
            decimal: The decimal mark. The other mark may then group thousands.
            encoding: The encoding of a text file, if it is not UTF-8.
            quote: The mark around quoted cells, or None if quotes are part of the names.
            comment: The mark that starts a comment line, or False for none. By default `#` and `%`.
            skip: How many lines to leave out at the top.
            max_edges: Refuse a file with more edges.
            max_bytes: Refuse a file that unpacks to more bytes.
            max_line_length: Refuse a file with more characters in one line.
        """
        # Imported here, since the readers load PyArrow.
        from maskgrad.connections.files import ReadOptions, read_edges

        options = ReadOptions(
            ColumnChoice(inputs, outputs, values),
            header=header,
            rows=rows,
            row_names=row_names,
            duplicates=duplicates,
            sheet=sheet,
            format=format,
            separator=separator,
            decimal=decimal,
            encoding=encoding,
            quote=quote,
            comment=comment,
            skip=skip,
            max_edges=max_edges,
            max_bytes=max_bytes,
            max_line_length=max_line_length,
        )
        return cls._of(_directed(read_edges(path, options), undirected, duplicates))

    @classmethod
    def from_dataframe(
        cls,
        frame: "pd.DataFrame",
        inputs: Column | None = None,
        outputs: Column | None = None,
        values: Column | Literal[False] | None = None,
        duplicates: Duplicates = "error",
        *,
        undirected: bool = False,
    ) -> "Connections":
        """One edge for each row of a pandas DataFrame. The arguments are those of `read`."""
        edges = edges_of_dataframe(frame, ColumnChoice(inputs, outputs, values))
        return cls._of(_directed(edges.without_duplicates(duplicates), undirected, duplicates))

    @classmethod
    def from_matrix(
        cls,
        matrix: "ArrayLike | pd.DataFrame",
        *,
        rows: Rows | None = None,
        values: Literal[False] | None = None,
        duplicates: Duplicates = "error",
        undirected: bool = False,
    ) -> "Connections":
        """One edge for each element of an adjacency matrix that is not zero.

        Args:
            matrix: A DataFrame, whose labels become the names in their order. Or an array, a
                tensor or a nested list, dense or sparse, which gives ids, as pandas' default
                labels do. NaN is an error.
            rows: Whether its rows are the `"inputs"` or the `"outputs"`. It must be given.
            values: False to leave its numbers out. A matrix of bools has none.
            duplicates: With `undirected`, for mirrored elements: raise if they differ and neither
                is zero, add them, or keep the first.
            undirected: Add the reverse of each edge, so that both axes hold all the nodes.

        >>> import maskgrad as mg
        >>> mg.Connections.from_matrix([[0, 2, 0], [0, 0, 0]], rows="inputs")
        Connections(1 edges from 2 inputs to 3 outputs)
        """
        check_choice("duplicates", duplicates, DUPLICATES)
        return cls._of(_directed(edges_of_matrix(matrix, rows, values), undirected, duplicates))

    @classmethod
    def from_networkx(
        cls,
        graph: "nx.Graph",
        values: str | Literal[False] | None = None,
        duplicates: Duplicates = "error",
    ) -> "Connections":
        """The edges of a NetworkX graph, with all its nodes in their order on both axes.

        An undirected edge runs both ways. `values` names an attribute of the edges: by default
        `"weight"`, if they have it.
        """
        return cls._of(edges_of_graph(graph, values).without_duplicates(duplicates))

    def __len__(self) -> int:
        return len(self._edges)

    def __repr__(self) -> str:
        outputs, inputs = self.shape
        return f"Connections({len(self):,} edges from {inputs:,} inputs to {outputs:,} outputs)"

    @property
    def shape(self) -> tuple[int, int]:
        """`(outputs, inputs)`. An axis of bare ids ends at the largest."""
        return self._edges.outputs.extent, self._edges.inputs.extent

    @property
    def input_names(self) -> list[Name] | None:
        """The name of each input, or None for bare ids."""
        return None if self._edges.inputs.names is None else list(self._edges.inputs.names)

    @property
    def output_names(self) -> list[Name] | None:
        """The name of each output, or None for bare ids."""
        return None if self._edges.outputs.names is None else list(self._edges.outputs.names)

    @property
    def nodes(self) -> list[Name]:
        """The inputs, then the other outputs. Align both axes to these for a recurrent net."""
        nodes: dict[str, Name] = {}
        for axis in (self._edges.inputs, self._edges.outputs):
            for name in range(axis.extent) if axis.names is None else axis.names:
                nodes.setdefault(key_of(name), name)
        return list(nodes.values())

    @property
    def values(self) -> Tensor | None:
        """The value of each edge in float64, or None."""
        return None if self._edges.values is None else torch.from_numpy(self._edges.values.copy())

    def edges(self) -> dict[str, np.ndarray]:
        """The columns `input`, `output` and, if there are values, `weight`, ready for pandas."""
        return self._edges.table()

    def align(
        self,
        inputs: Iterable[Hashable] | None = None,
        outputs: Iterable[Hashable] | None = None,
        missing: Literal["error", "drop"] = "error",
    ) -> "Connections":
        """The same edges over axes that have exactly these names, in this order.

        Args:
            inputs: The name of each input, such as a DataFrame's columns. One that no edge
                mentions stays unconnected. None leaves the axis as it is.
            outputs: The name of each output.
            missing: For edges with an end that is not named here: raise, or drop them with a
                `MaskWarning` that says how many went.

        >>> import maskgrad as mg
        >>> c = mg.Connections(inputs=["a", "b"], outputs=["x", "x"]).align(inputs=["c", "b", "a"])
        >>> c.input_names, c.shape
        (['c', 'b', 'a'], (1, 3))
        """
        check_choice("missing", missing, ("error", "drop"))
        alignment = Alignment(
            self._edges,
            None if inputs is None else names_of(inputs, "inputs"),
            None if outputs is None else names_of(outputs, "outputs"),
        )
        if alignment.lost and not len(alignment.edges):
            raise MaskError(
                f"Aligning would lose {alignment.describe_loss()}. Check that both sides use the "
                "same kind of name, and that inputs and outputs are not swapped."
            )
        if alignment.lost and missing == "error":
            raise MaskError(
                f"Aligning would lose {alignment.describe_loss()}. Add those names, or pass "
                "missing='drop'."
            )
        if alignment.lost:
            warn(f"Dropped {alignment.describe_loss()}.{alignment.describe_isolated()}")
        return self._of(alignment.edges)

    def positions(self, shape: Shape, name: str) -> Tensor:
        """The index of each edge in a flattened weight of `shape`, in the order of the edges."""
        return torch.from_numpy(flat_positions(self._edges, shape, name))

    def aligned_to(self, axis_names: AxisNames, name: str) -> "Connections":
        """The same edges over the axes of a layer that has these names."""
        outputs, inputs = (None if names is None else tuple(names) for names in axis_names)
        return self._of(on_layer(self._edges, inputs, outputs, name))


def _directed(edges: EdgeList, undirected: bool, duplicates: Duplicates) -> EdgeList:
    check_choice("undirected", undirected, (True, False))
    return with_reverses(edges, duplicates) if undirected else edges
