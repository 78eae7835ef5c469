"""Adjacency matrices in files, with or without labels. Only their edges are held in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskgrad.connections.edges import Axis, EdgeList, edges_of_cells, key_of, keys_of, show
from maskgrad.connections.files.decimals import NumberParser
from maskgrad.connections.files.matrix_layout import (
    MatrixFile,
    check_remark,
    find_matrix_layout,
    reorder,
)
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import RowSource, TableRow
from maskgrad.errors import MaskError

_REMEDY = (
    "Mend the cell: where there is no edge, it holds 0 or nothing. Only the first row and the "
    "first column may hold labels."
)


class _RowOutline(NamedTuple):
    """What the checks of the whole matrix need to know of a row. Its label counts as no cell."""

    line: int
    label: str
    length: int
    filled_width: int
    has_gaps: bool


def read_matrix(source: RowSource, options: ReadOptions) -> EdgeList:
    """Each cell that is neither zero nor blank is an edge, row by row."""
    layout = find_matrix_layout(source.samples(), options)
    numbers = NumberParser(options.decimal, layout.separator, _REMEDY)
    outlines: list[_RowOutline] = []
    found = []
    count, writes_zeros, has_numbers = 0, False, False
    for batch in source.batches(layout.separator, layout.start):
        rows = [row for row in batch.rows if _holds_entries(row, layout, options)]
        rows = [reorder(row, layout.order) for row in rows] if layout.order else rows
        row_ids, column_ids, cells = _filled_cells(rows, layout.indent)
        truths = pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"]))
        # Truth values alone say where the edges are, and give them no values.
        has_numbers = has_numbers or truths.null_count > 0
        lines = np.array([row.line for row in rows], np.int64)[row_ids].tolist()
        values = numbers.parse(pc.coalesce(truths.cast(pa.string()), cells), lines)
        is_edge = values != 0
        writes_zeros = writes_zeros or not is_edge.all()
        count += int(is_edge.sum())
        options.check_edge_count(count)
        found.append((row_ids[is_edge] + len(outlines), column_ids[is_edge], values[is_edge]))
        outlines += [_outline(row, layout) for row in rows]
    width = _width(outlines, layout, writes_zeros=writes_zeros)
    row_names = column_names = None
    if layout.has_row_names:
        row_names = _names([(row.line, row.label) for row in outlines], "row")
    if layout.header is not None:
        column_names = _names([(layout.header.line, c) for c in layout.header.cells], "column")
    if row_names and column_names and options.header is None:
        _check_same_case(row_names, column_names)
    numbers.check_decimal_mark()
    row_ids, column_ids, values = map(np.concatenate, zip(*found, strict=True))
    return edges_of_cells(
        Axis(row_ids, row_names, len(outlines)),
        Axis(column_ids, column_names, width),
        values if has_numbers and options.choice.values is None else None,
        options.rows,
    )


def _holds_entries(row: TableRow, layout: MatrixFile, options: ReadOptions) -> bool:
    """False for a comment. Raises for a row with text left of the matrix."""
    if row.is_comment:
        check_remark(row, options)
    elif any(margin := row.cells[: layout.indent - layout.has_row_names]):
        raise MaskError(
            f"On line {row.line}, {show(margin)} stands left of the matrix; expected those "
            "columns to be empty, as they are above. Remove it."
        )
    return not row.is_comment


def _filled_cells(rows: list[TableRow], indent: int) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """The row, the column and the text of each entry that is not blank."""
    grid = pa.array([row.cells[indent:] for row in rows], pa.list_(pa.string()))
    cells = grid.flatten()
    filled = np.flatnonzero(pc.binary_length(cells).to_numpy())
    row_ids = pc.list_parent_indices(grid).to_numpy()[filled]
    return row_ids, filled - grid.offsets.to_numpy()[row_ids], cells.take(filled)


def _outline(row: TableRow, layout: MatrixFile) -> _RowOutline:
    label = row.cell(layout.indent - 1) if layout.has_row_names else ""
    entries = row.cells[layout.indent : row.filled_width]
    return _RowOutline(row.line, label, len(row.cells) - layout.indent, len(entries), "" in entries)


def _width(rows: list[_RowOutline], layout: MatrixFile, *, writes_zeros: bool) -> int:
    """Find the number of columns, and check that every row has them."""
    if layout.header is not None:
        width, source = len(layout.header.cells), f"one for each label on line {layout.header.line}"
    else:
        # Where zeros are left blank, an empty last column is a node. Elsewhere it is padding.
        is_square = not writes_zeros and rows[0].length == len(rows)
        width = len(rows) if is_square else min(rows[0].length, max(r.filled_width for r in rows))
        source = f"as on line {rows[0].line}"
    for row in rows:
        if not row.filled_width <= width <= row.length or (writes_zeros and not row.filled_width):
            raise MaskError(
                f"The row on line {row.line} has {row.filled_width:,} entries; expected {width:,}, "
                f"{source}, separated by {layout.separator!r}. Mend or remove the line, or "
                "pass separator=, header= or row_names=."
            )
    is_labelled = layout.header is not None and layout.has_row_names
    blank = next((row for row in rows if row.has_gaps or row.filled_width < width), None)
    if blank and not is_labelled and width != len(rows):
        raise MaskError(
            f"The row on line {blank.line} has blank cells, so a wholly blank row or column may "
            f"be a node or padding, and the size of {len(rows):,} by {width:,} is in doubt. Write "
            "0 in the blank cells, or label both the rows and the columns."
        )
    return width


def _check_same_case(rows: tuple[str, ...], columns: tuple[str, ...]) -> None:
    """Refuse axes that differ only in case. They may be the same nodes, or genes of two species."""
    row_keys, column_keys = set(keys_of(rows)), set(keys_of(columns))
    is_alike = set(map(str.casefold, row_keys)) == set(map(str.casefold, column_keys))
    if is_alike and column_keys - row_keys:
        raise MaskError(
            f"The labels of the columns, such as {show(min(column_keys - row_keys))}, differ from "
            "those of the rows only in case. Spell them alike if they are the same nodes, or pass "
            "header=True to keep them as they are."
        )


def _names(labels: Sequence[tuple[int, str]], kind: str) -> tuple[str, ...]:
    """Check that labels, given with their lines, are filled in and distinct."""
    first: dict[str, int] = {}
    for position, (line, label) in enumerate(labels):
        earlier = first.setdefault(key_of(label), position)
        if not label or earlier != position:
            fault = (
                f"repeats the label {show(label)} of {kind} {earlier}" if label else "has no label"
            )
            raise MaskError(
                f"On line {line}, {kind} {position} (counted from 0) {fault}; expected one name "
                f"for each. Mend it, or pass {'row_names' if kind == 'row' else 'header'}=False if "
                f"the {kind}s have no labels."
            )
    return tuple(label for _, label in labels)
