"""Edge lists from what is already in memory. It imports no pandas, SciPy or NetworkX."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from maskgrad.connections.edges import (
    Axis,
    ColumnChoice,
    EdgeList,
    Name,
    as_array,
    axis_of,
    check_choice,
    check_rows,
    choose_columns,
    edges_of_cells,
    names_of,
    show,
)
from maskgrad.errors import MaskError

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


def edges_of_sequences(inputs: object, outputs: object, values: object) -> EdgeList:
    """One edge for each position of `inputs` and `outputs`."""
    edges = EdgeList(axis_of(inputs, "inputs"), axis_of(outputs, "outputs"))
    if len(edges.outputs.ids) != len(edges):
        raise MaskError(
            f"inputs has {len(edges):,} entries and outputs has {len(edges.outputs.ids):,}; "
            "expected one of each per edge. Repeat a node for each of its edges."
        )
    return edges if values is None else _with_values(edges, values)


def _with_values(edges: EdgeList, values: object) -> EdgeList:
    """Attach `values`, which is one number per edge or one for all."""
    try:
        given = as_array(values) if isinstance(values, torch.Tensor) else np.asarray(values)
        # NumPy would drop an imaginary part, and count the days of a date.
        array = given.astype(np.float64) if given.dtype.kind in "biufO" else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        array = None
    if array is None or array.shape not in ((), (len(edges),)):
        raise MaskError(
            f"values is {show(values)}; expected a real number for each of the {len(edges):,} "
            "edges, or one for all."
        )
    array = np.broadcast_to(array, len(edges))
    if not (finite := np.isfinite(array)).all():
        edge = int(finite.argmin())
        raise MaskError(
            f"values[{edge}], of the edge {edges.describe(edge)}, is {array[edge]}; expected a "
            "finite number. Fill it in, or leave that edge out."
        )
    return EdgeList(edges.inputs, edges.outputs, array)


def edges_of_dataframe(frame: "pd.DataFrame", choice: ColumnChoice) -> EdgeList:
    """One edge for each row."""
    if not hasattr(frame, "columns") or not hasattr(frame, "iloc"):
        raise MaskError(
            f"frame is a {type(frame).__name__}; expected a pandas DataFrame. Pass other columns "
            "as Connections(inputs=..., outputs=...)."
        )
    choice.check()
    try:
        numeric = [i for i, dtype in enumerate(frame.dtypes) if dtype.kind in "iuf"]
        columns = choose_columns([str(label) for label in frame.columns], choice, numeric)
    except MaskError as error:
        raise MaskError(f"{error} For an adjacency matrix, use Connections.from_matrix.") from None
    return edges_of_sequences(*(None if i is None else frame.iloc[:, i] for i in columns))


def edges_of_matrix(matrix: object, rows: object, values: object) -> EdgeList:
    """One edge for each element that is not zero, row by row."""
    check_rows(rows)
    check_choice("values", values, (None, False))
    names: list[tuple[Name, ...] | None] = [None, None]
    if hasattr(matrix, "iloc") and getattr(matrix, "ndim", 0) == 2:
        names = [_labels(matrix, "index"), _labels(matrix, "columns")]
    shape, places, entries = _non_zeros(matrix)
    row, column = map(Axis, places.astype(np.int64), names, shape)
    numbers = entries.astype(np.float64)
    if not (finite := np.isfinite(numbers)).all():
        edge = int(finite.argmin())
        raise MaskError(
            f"matrix holds {numbers[edge]} in row {show(row.label(edge))} and column "
            f"{show(column.label(edge))}; expected a finite number. Put 0 where there is no edge, "
            "as frame.fillna(0) does."
        )
    has_values = values is None and entries.dtype != bool
    return edges_of_cells(row, column, numbers if has_values else None, rows)


def _labels(frame: object, axis: str) -> tuple[Name, ...] | None:
    """The names along one axis of a frame, or None if it has pandas' default labels."""
    labels = list(getattr(frame, axis))
    return None if labels == list(range(len(labels))) else names_of(labels, f"matrix.{axis}")


def _non_zeros(matrix: object) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
    """The shape, the rows and columns as one array, and the entries. Sparse stays sparse."""
    if isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided:
        stored = matrix.detach().to_sparse_coo().coalesce()
        shape, places, entries = stored.shape, as_array(stored.indices()), as_array(stored.values())
    elif hasattr(matrix, "tocoo"):
        stored = matrix.tocoo(copy=True)
        stored.sum_duplicates()
        shape, places, entries = stored.shape, np.array(stored.nonzero()), stored.data
        entries = entries[entries != 0]
    else:
        array = _as_numbers(matrix)
        shape, places, entries = array.shape, np.argwhere(array).T, array[array != 0]
    if len(shape) != 2 or entries.ndim != 1 or entries.dtype.kind not in "biuf":
        raise MaskError(
            f"matrix has the shape {tuple(shape)} and holds {entries.dtype}; expected rows and "
            "columns of real numbers."
        )
    order = np.lexsort(places[::-1])
    order = order[entries[order] != 0]
    return tuple(shape), places[:, order], entries[order]


def _as_numbers(matrix: object) -> np.ndarray:
    try:
        array = as_array(matrix) if isinstance(matrix, torch.Tensor) else np.asarray(matrix)
        if np.ma.isMaskedArray(matrix):
            array = np.where(np.ma.getmaskarray(matrix), np.zeros((), array.dtype), array)
        if array.dtype.kind != "O":
            is_numeric = array.dtype.kind in "biufc"
        else:
            # A frame with columns of several types. Text is refused, since digits may be labels.
            kinds = set(map(type, array.flat))
            is_numeric = not any(issubclass(kind, (str, bytes)) for kind in kinds)
            array = array.astype(bool if kinds <= {bool, np.bool_} else np.float64)
        if is_numeric:
            return array
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise MaskError(
        f"matrix is {show(matrix)}; expected a DataFrame, an array or a tensor that holds only "
        "numbers. Move a column of labels into the index with frame.set_index(...), fill missing "
        "values with frame.fillna(0), and read a file with Connections.read."
    )


def edges_of_graph(graph: "nx.Graph", attribute: str | bool | None) -> EdgeList:
    """The graph's edges, both ways if undirected, with `attribute` as their values."""
    if not hasattr(graph, "is_directed"):
        raise MaskError(f"graph is a {type(graph).__name__}; expected a NetworkX graph.")
    names = names_of(list(graph), "list(graph)")
    position = {node: index for index, node in enumerate(graph)}
    listed = list(graph.edges(data=True))
    if not graph.is_directed():
        listed += [(second, first, data) for first, second, data in listed if first != second]
    inputs, outputs = (
        Axis(np.array([position[edge[end]] for edge in listed], np.int64), names) for end in (0, 1)
    )
    edges = EdgeList(inputs, outputs)
    key = "weight" if attribute is None else attribute
    lacking = [index for index, edge in enumerate(listed) if key not in edge[2]]
    if attribute is False or (attribute is None and len(lacking) == len(listed)):
        return edges
    if lacking:
        raise MaskError(
            f"The edge {edges.describe(lacking[0])} has no attribute {show(key)} (edges without "
            f"it: {len(lacking):,} of {len(listed):,}). Set it on every edge, name another with "
            "values=, or pass values=False."
        )
    return _with_values(edges, [edge[2][key] for edge in listed])
