"""What all adjacency matrices share, whether they come from a file or from memory."""

import re

import numpy as np

from maskgrad.connections.edges.axis import Axis, show
from maskgrad.connections.edges.edge_list import EdgeList
from maskgrad.errors import MaskError

# Pivot tables of spreadsheets, pandas and R end with these.
_TOTAL = re.compile(r"(?:grand )?totals?|sum|all", re.IGNORECASE)


def check_rows(rows: object) -> None:
    """Refuse a matrix whose direction is not given: a wrong guess would be silent."""
    if not (isinstance(rows, str) and rows in ("inputs", "outputs")):
        raise MaskError(
            f"rows={show(rows)} does not say which way the edges of the matrix run. Pass "
            "rows='inputs' if they run from row to column, as in NetworkX and igraph, or "
            "rows='outputs' if from column to row, as in a weight."
        )


def edges_of_cells(row: Axis, column: Axis, values: np.ndarray | None, rows: object) -> EdgeList:
    """An edge for each of these cells, where `rows` says which end its row is."""
    check_rows(rows)
    if values is not None:
        _check_no_totals(row, column, values, "row")
        _check_no_totals(column, row, values, "column")
    return EdgeList(row, column, values) if rows == "inputs" else EdgeList(column, row, values)


def _check_no_totals(axis: Axis, other: Axis, values: np.ndarray, kind: str) -> None:
    if not axis.names or not _TOTAL.fullmatch(str(axis.names[-1])):
        return
    is_last = axis.ids == len(axis.names) - 1
    last, rest = (np.bincount(other.ids, values * part) for part in (is_last, ~is_last))
    # The totals may have been rounded apart from their terms.
    if is_last.any() and np.allclose(last, rest, rtol=0.01):
        raise MaskError(
            f"The last {kind}, {show(axis.names[-1])}, adds up the others; expected a node. "
            "Remove the totals, or rename it if it is a node."
        )
