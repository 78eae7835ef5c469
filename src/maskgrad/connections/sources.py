"""Edge lists from what is already in memory. Neither pandas nor NetworkX is imported."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from maskgrad.connections.edges import (
    Axis,
    ColumnChoice,
    EdgeList,
    as_array,
    axis_of,
    choose_columns,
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
    """`values` is one number per edge, or one for all."""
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
    columns = choose_columns([str(label) for label in frame.columns], choice)
    return edges_of_sequences(*(None if i is None else frame.iloc[:, i] for i in columns))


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
