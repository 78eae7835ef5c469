"""Adjacency matrices as text, with or without labels. Only their edges are held in memory."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from maskgrad.connections.edges import Axis, EdgeList, edges_of_cells, key_of, show
from maskgrad.connections.files.decimals import TRUTH_VALUES, NumberColumn
from maskgrad.connections.files.matrix_layout import MatrixFile, check_remark, find_matrix_layout
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import TableRow
from maskgrad.connections.files.text import CELLS, TextFile
from maskgrad.errors import MaskError

_ZERO = re.compile(r"[-+]?(?:0+[.,]?0*)(?:e[-+]?\d+)?|false", re.IGNORECASE)
_REMEDY = (
    "Mend the cell: where there is no edge, it holds 0 or nothing. Only the first row and the "
    "first column may hold labels."
)


def read_matrix(text: TextFile, options: ReadOptions) -> EdgeList:
    """Each cell that is neither zero nor blank is an edge, row by row."""
    text.counted = CELLS
    layout = find_matrix_layout(text, options)
    cells = _NonZeroCells(layout, options)
    for row in _rows(text, layout, options):
        cells.add(row)
    width = _width(cells.rows, layout, writes_zeros=len(cells.zeros) > 1)
    row_names = column_names = None
    if layout.has_row_names:
        row_names = _names([(row.line, row.label) for row in cells.rows], "row")
    if layout.header is not None:
        column_names = _names([(layout.header.line, c) for c in layout.header.cells], "column")
    values = cells.numbers.finish()
    is_edge = values != 0
    row_ids = np.repeat(np.arange(len(cells.rows)), list(map(len, cells.columns)))
    return edges_of_cells(
        Axis(row_ids[is_edge], row_names, len(cells.rows)),
        Axis(np.concatenate(cells.columns)[is_edge], column_names, width),
        values[is_edge] if cells.has_numbers and options.choice.values is None else None,
        options.rows,
    )


class _RowOutline:
    """What the checks of the whole matrix need to know of a row. Its label counts as no cell."""

    def __init__(self, row: TableRow, layout: MatrixFile) -> None:
        self.line = row.line
        self.label = row.cell(layout.indent - 1) if layout.has_row_names else ""
        self.length = len(row.cells) - layout.indent
        self.filled_width = max(row.filled_width - layout.indent, 0)
        self.has_gaps = "" in row.cells[layout.indent : row.filled_width]


class _NonZeroCells:
    """Parses the rows one by one. Each spelling of zero is parsed once, for its decimal mark."""

    def __init__(self, layout: MatrixFile, options: ReadOptions) -> None:
        self.rows: list[_RowOutline] = []
        self.columns: list[np.ndarray] = []
        self.numbers = NumberColumn(options.decimal, layout.dialect.separator, _REMEDY)
        self.zeros = {""}
        # Truth values alone say where the edges are, and give them no values.
        self.has_numbers = False
        self._layout, self._options = layout, options
        self._count = 0

    def add(self, row: TableRow) -> None:
        margin = self._layout.indent - self._layout.has_row_names
        if any(row.cells[:margin]):
            raise MaskError(
                f"On line {row.line}, {show(row.cells[:margin])} stands left of the matrix; "
                "expected those columns to be empty, as they are above. Remove it."
            )
        self.rows.append(_RowOutline(row, self._layout))
        cells, zeros = row.cells[self._layout.indent :], self.zeros
        columns = [column for column, cell in enumerate(cells) if cell not in zeros]
        found = [cells[column] for column in columns]
        spellings = set(found)
        zeros.update(filter(_ZERO.fullmatch, spellings))
        self._count += sum(cell not in zeros for cell in found)
        self._options.check_edge_count(self._count, row.line)
        truths = {c: f"{TRUTH_VALUES[c.lower()]:g}" for c in spellings if c.lower() in TRUTH_VALUES}
        self.has_numbers = self.has_numbers or len(truths) < len(spellings)
        if truths:
            found = [truths.get(cell, cell) for cell in found]
        if found:
            self.numbers.add(found, [row.line] * len(found))
        self.columns.append(np.array(columns, np.int64))


def _rows(text: TextFile, layout: MatrixFile, options: ReadOptions) -> Iterator[TableRow]:
    for first, block in text:
        for row, comment in layout.dialect.rows(first, block, text):
            if comment is None:
                yield row
            else:
                check_remark(row, comment, options)


def _width(rows: list[_RowOutline], layout: MatrixFile, *, writes_zeros: bool) -> int:
    """The number of columns, once every row is seen to have them."""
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
                f"{source}, separated by {layout.dialect.separator!r}. Mend or remove the line, or "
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


def _names(labels: Sequence[tuple[int, str]], kind: str) -> tuple[str, ...]:
    """`labels` holds the line and the text of each."""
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
