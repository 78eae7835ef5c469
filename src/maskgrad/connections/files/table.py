"""Tables with one edge a row: CSV, TSV and whitespace-separated text."""

from collections.abc import Iterable

import numpy as np

from maskgrad.connections.edges import Axis, EdgeList, show
from maskgrad.connections.files.attribute_rows import (
    has_attribute_rows,
    read_attribute_rows,
    warn_of_unread_weights,
)
from maskgrad.connections.files.blocks import Cells, split_block
from maskgrad.connections.files.collector import EdgeCollector
from maskgrad.connections.files.decimals import NumberColumn, is_number
from maskgrad.connections.files.layout import TableLayout, find_layout
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import TableRow, check_comment
from maskgrad.connections.files.text import TextFile
from maskgrad.errors import MaskError


def read_table(text: TextFile, options: ReadOptions) -> EdgeList:
    """Read regular blocks of lines a column at a time, and the others row by row."""
    head = text.head()
    if has_attribute_rows(head, options):
        return read_attribute_rows(text, options)
    layout = find_layout(text, options)
    inputs, outputs, values = layout.columns
    if values is None and options.choice.values is None:
        warn_of_unread_weights(head, options)
    collector = EdgeCollector(options)
    numbers = NumberColumn(options.decimal, layout.dialect.separator)
    for first, block in text:
        cells = split_block(block, layout.dialect)
        if cells is not None and _fit(cells, layout):
            span = range(first, first + len(cells[0]))
            collector.add(cells[inputs], cells[outputs], span)
            if values is not None:
                numbers.add(cells[values].strings(), span)
        elif rows := _checked_rows(layout.dialect.rows(first, block, text), layout, options):
            columns = [[row.cells[i] for row in rows] for i in range(layout.least_width)]
            lines = [row.line for row in rows]
            collector.add(columns[inputs], columns[outputs], lines)
            if values is not None:
                numbers.add(columns[values], lines)
    edges = collector.build(None if values is None else numbers.finish())
    _check_names(edges, layout, collector)
    return edges.without_duplicates(options.duplicates, collector.line_of)


def _fit(columns: list[Cells], layout: TableLayout) -> bool:
    beyond = columns[len(layout.header) :]
    return len(columns) >= layout.least_width and not any(cells.lengths.any() for cells in beyond)


def _checked_rows(
    rows: Iterable[tuple[TableRow, str | None]], layout: TableLayout, options: ReadOptions
) -> list[TableRow]:
    least, width, values = layout.least_width, len(layout.header), layout.columns.values
    checked = []
    for row, comment in rows:
        fits = len(row.cells) >= least and not any(row.cells[width:])
        if comment is not None:
            named = fits and all(row.cells[column] for column in layout.columns[:2])
            if named and (values is None or is_number(row.cells[values])):
                check_comment(row, comment, options)
        elif fits:
            checked.append(row)
        else:
            raise MaskError(
                f"The row {show(row.cells)} on line {row.line} has {row.filled_width} cells; "
                f"expected {width}, separated by {layout.dialect.separator!r}. Mend the line, put "
                "quotes around cells that hold the separator, or pass the right separator=."
            )
    return checked


def _check_names(edges: EdgeList, layout: TableLayout, collector: EdgeCollector) -> None:
    if not len(edges):
        raise MaskError("The file lists no edges below its header. Export it again.")
    for role, axis in (("input", edges.inputs), ("output", edges.outputs)):
        if (blank := _edges_named(axis, "")).any():
            edge = int(blank.argmax())
            raise MaskError(
                f"On line {collector.line_of(edge)}, the edge {edges.describe(edge)} has no "
                f"{role}; expected a name at both ends. Fill it in, or remove the line."
            )
    inputs, outputs = (layout.header[column] for column in layout.columns[:2])
    repeated = _edges_named(edges.inputs, inputs) & _edges_named(edges.outputs, outputs)
    if repeated.any():
        raise MaskError(
            f"The header is repeated on line {collector.line_of(int(repeated.argmax()))}, as when "
            "files are joined. Remove that line, or if it is an edge, pass skip= to leave out the "
            "header and header=False."
        )


def _edges_named(axis: Axis, name: str) -> np.ndarray:
    names = axis.names or ()
    return axis.ids == names.index(name) if name in names else np.zeros(1, bool)
