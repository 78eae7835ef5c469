"""Edges as arrays with named axes: what the file readers make and `Connections` holds."""

from maskgrad.connections.edges.adjacency import check_rows, edges_of_cells
from maskgrad.connections.edges.axis import (
    Axis,
    Name,
    as_array,
    axis_of,
    key_of,
    keys_of,
    names_of,
    show,
    sorted_axis,
)
from maskgrad.connections.edges.columns import (
    Column,
    ColumnChoice,
    Columns,
    choose_columns,
    find_named,
    is_id_label,
    is_value_label,
    usual_pairs,
)
from maskgrad.connections.edges.edge_list import DUPLICATES, EdgeList, check_choice
from maskgrad.connections.edges.undirected import with_reverses

__all__ = [
    "DUPLICATES",
    "Axis",
    "Column",
    "ColumnChoice",
    "Columns",
    "EdgeList",
    "Name",
    "as_array",
    "axis_of",
    "check_choice",
    "check_rows",
    "choose_columns",
    "edges_of_cells",
    "find_named",
    "is_id_label",
    "is_value_label",
    "key_of",
    "keys_of",
    "names_of",
    "show",
    "sorted_axis",
    "usual_pairs",
    "with_reverses",
]
