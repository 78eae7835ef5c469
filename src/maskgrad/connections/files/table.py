"""Tables with one edge a row."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from maskgrad.connections.edges import EdgeList, show
from maskgrad.connections.files.collector import EdgeCollector
from maskgrad.connections.files.decimals import is_number
from maskgrad.connections.files.header import header_or_edge
from maskgrad.connections.files.layout import TableLayout, find_layout
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import RowSource, TableRow, check_comment
from maskgrad.errors import MaskError


def read_table(source: RowSource, options: ReadOptions) -> EdgeList:
    """Read regular batches a column at a time, and the others row by row."""
    layout = find_layout(source.samples(), options)
    wanted = [column for column in layout.columns if column is not None]
    collector = EdgeCollector(options, layout.separator)
    for batch in source.batches(layout.separator, layout.start, layout.cells_per_row):
        if batch.columns is not None and _columns_fit(batch.columns, layout):
            lines: Sequence[int] = range(batch.first_line, batch.first_line + len(batch.columns[0]))
            columns = [batch.columns[column] for column in wanted]
        else:
            rows = list(_edge_rows(batch.rows, layout, options))
            lines = [row.line for row in rows]
            columns = [pa.array([row.cells[c] for row in rows], pa.string()) for c in wanted]
        if layout.has_signs:
            columns[2] = pc.replace_substring_regex(columns[2], r"^\s*([-+])\s*$", r"\11")
        collector.add(lines, *columns)
    edges = collector.edges()
    _check_no_header_among(edges, layout, collector)
    return collector.without_duplicates(edges)


def _columns_fit(columns: list[pa.Array], layout: TableLayout) -> bool:
    """Whether no row is blank, too short, or filled beyond the header."""
    if len(columns) < layout.least_width:
        return False
    inputs = pc.utf8_trim_whitespace(columns[layout.columns.inputs])
    is_overfilled = any(pc.max(pc.binary_length(c)).as_py() for c in columns[len(layout.header) :])
    return pc.min(pc.binary_length(inputs)).as_py() > 0 and not is_overfilled


def _edge_rows(
    rows: Iterable[TableRow], layout: TableLayout, options: ReadOptions
) -> Iterator[TableRow]:
    least, width, values = layout.least_width, len(layout.header), layout.columns.values
    for row in rows:
        fits = len(row.cells) >= least and not any(row.cells[width:])
        if row.is_comment:
            has_names = fits and all(row.cells[column] for column in layout.columns[:2])
            if has_names and (values is None or is_number(row.cells[values])):
                check_comment(row, options)
        elif fits:
            yield row
        else:
            raise MaskError(
                f"The row {show(row.cells)} on line {row.line} has {row.filled_width} cells; "
                f"expected {width}, separated by {layout.separator!r}. Mend the line, put "
                "quotes around cells that hold the separator, or pass the right separator=."
            )


def _check_no_header_among(edges: EdgeList, layout: TableLayout, collector: EdgeCollector) -> None:
    if layout.possible_header is not None:
        names = edges.inputs.label(0), edges.outputs.label(0)
        axes = edges.inputs, edges.outputs
        if not any(axis.is_named(name)[1:].any() for axis in axes for name in names):
            raise header_or_edge(layout.possible_header)
    inputs, outputs = (layout.header[column] for column in layout.columns[:2])
    if (repeated := edges.inputs.is_named(inputs) & edges.outputs.is_named(outputs)).any():
        raise MaskError(
            f"The header is repeated on line {collector.line_of(int(repeated.argmax()))}, as when "
            "files are joined. Remove that line, or if it is an edge, pass skip= to leave out the "
            "header and header=False."
        )
