"""The layout of a table, worked out from its first lines."""

import re
from dataclasses import dataclass

from maskgrad.connections.edges import ColumnChoice, Columns, choose_columns, show
from maskgrad.connections.files.comments import commented_header, commented_labels, holds_values
from maskgrad.connections.files.header import (
    check_known_header,
    find_known_header,
    has_row_numbers,
    is_numeric,
    is_unknown_header,
)
from maskgrad.connections.files.lookalikes import check_not_matrix
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import MOST_COLUMNS, WHITESPACE, Dialect, TableRow
from maskgrad.connections.files.separator import (
    SEPARATORS,
    declared_separator,
    guess_separator,
    sample_rows,
    usual_width,
)
from maskgrad.connections.files.text import Line, TextFile
from maskgrad.errors import MaskError

# The line that Markdown and database clients draw under a header.
_RULE = re.compile(r"[-=:+]{3,}")


@dataclass(frozen=True)
class TableLayout:
    """How to split the rows of a table, and which of their cells to read."""

    dialect: Dialect
    # A name for each column, which is "" where the file gives none.
    header: list[str]
    columns: Columns

    @property
    def least_width(self) -> int:
        """A row may leave out unread cells at its end, if a header shows which those are."""
        if self.dialect.separator == WHITESPACE or not any(self.header):
            return len(self.header)
        return max(column or 0 for column in self.columns) + 1


def find_layout(text: TextFile, options: ReadOptions) -> TableLayout:
    """Work out the layout, and advance `text` past the title and the header."""
    declared = declared_separator(text, options)
    head = text.head()
    dialects = {mark: Dialect(mark, options) for mark in ([declared] if declared else SEPARATORS)}
    samples = {mark: sample_rows(head, dialect) for mark, dialect in dialects.items()}
    known = None if options.header is False else _known_header(samples, options)
    separator = known[0] if known else guess_separator(samples)
    dialect, rows = dialects[separator], samples[separator]
    for row in rows:
        if row.filled_width > MOST_COLUMNS:
            raise MaskError(
                f"The row on line {row.line} has more than {MOST_COLUMNS:,} cells; expected a "
                "table with one edge a row. Pass format='gmt' if it has one set a row, or rows= if "
                "it is an adjacency matrix."
            )
    commented = commented_header(head, rows, dialect, options) if rows else None
    check_not_matrix(rows, options.choice, has_header=bool(known or commented))
    header: TableRow | None
    if known:
        above, header, body = rows[: known[1]], rows[known[1]], rows[known[1] + 1 :]
    else:
        above, body = _split_off_titles(rows, head, options)
        header = commented_header(head, body, dialect, options)
        if header is None and _starts_with_header(body, options):
            header, body = body[0], body[1:]
    last_skipped = header or (above[-1] if above else None)
    if header and body and all(map(_RULE.fullmatch, filter(None, body[0].cells))):
        last_skipped, body = body[0], body[1:]
    if header is None:
        names = [""] * usual_width(body)
        choice = _headerless_choice(body, len(names), options.choice)
        labels = commented_labels(head, body, dialect, options)
        by_position = choice.values if options.choice.values is None else None
        if isinstance(by_position, int) and not holds_values(
            by_position, labels, body, options.choice
        ):
            choice = choice._replace(values=False)
        if is_numeric(body, 2):
            # Words above numbers are no edge that has been commented out.
            last_skipped = max([*above, *(row for row, sure in labels if sure)], default=None)
    else:
        names = _header_names(header, body, separator)
        choice = options.choice
        if options.header and not known and choice[:2] == (None, None) and len(names) == 2:
            choice = choice._replace(inputs=0, outputs=1)
    try:
        columns = choose_columns(names, choice)
    except MaskError as error:
        raise MaskError(f"{error} The table starts on line {(header or body[0]).line}.") from None
    _check_not_row_numbers(names, columns, body)
    text.skip_to(_line_after(last_skipped))
    return TableLayout(dialect, names, columns)


def _split_off_titles(
    rows: list[TableRow], head: list[Line], options: ReadOptions
) -> tuple[list[TableRow], list[TableRow]]:
    """The rows above a table that has no known header, and the table."""
    width = usual_width(rows)
    if not width:
        found = f"line {rows[0].line} holds {show(rows[0].cells[0])}" if rows else "it has no rows"
        raise MaskError(
            f"The file lists no edges: {found}. Expected rows of two names or more; if those are "
            "there, pass separator= or comment=False."
        )
    start = next(index for index, row in enumerate(rows) if row.filled_width == width)
    names = {cell for row in rows[start:] for cell in row.cells[:2]}
    filled_lines = {number for number, line in head if re.search(r"[^\s,;|]", line)}
    for index, row in enumerate(rows[:start]):
        words = {*row.cells, *re.split(r"[\s,;|]+", row.cells[0])}
        set_apart = not filled_lines.issuperset(range(row.line, rows[start].line))
        if set_apart or (row.filled_width == 1 and not names.intersection(words)):
            continue
        if options.header or options.choice.names:
            return rows[:index], rows[index:]
        raise MaskError(
            f"The row {show(row.cells)} on line {row.line} has {row.filled_width} cells, and the "
            f"table below has {width}. Mend it if it is an edge; pass header=True if it is the "
            f"header, or skip={rows[start].line - 1} if it is a title."
        )
    return rows[:start], rows[start:]


def _known_header(
    samples: dict[str, list[TableRow]], options: ReadOptions
) -> tuple[str, int] | None:
    """The separator under which a row names the columns, and the index of that row."""
    found = {
        separator: index
        for separator, rows in samples.items()
        if (index := find_known_header(rows, options.choice, separator)) is not None
    }
    if not found:
        return None
    # Names are matched without punctuation, so tabs also find the header 'source,<tab>target'.
    separator = guess_separator({mark: samples[mark][index:] for mark, index in found.items()})
    if not (options.header and found[separator] == 0):
        check_known_header(samples[separator], found[separator], by_name=bool(options.choice.names))
    return separator, found[separator]


def _starts_with_header(rows: list[TableRow], options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    return bool(options.choice.names) or is_unknown_header(rows[0], rows[1:])


def _header_names(header: TableRow, body: list[TableRow], separator: str) -> list[str]:
    names = header.cells[: header.filled_width]
    if body and all(row.filled_width == len(names) + 1 for row in body):
        # R writes no name above its row numbers. Between commas, the extra cell may instead be
        # the second half of a number, so there the rows must count up without a gap.
        first = [row.cells[0] for row in body]
        distinct_numbers = all(map(str.isdigit, first)) and len(set(first)) == len(first)
        if has_row_numbers(body) or (distinct_numbers and separator != ","):
            return ["", *names]
    return names


def _headerless_choice(rows: list[TableRow], width: int, choice: ColumnChoice) -> ColumnChoice:
    """Input, output and value come in that order, after the row numbers if there are any."""
    first = 0
    if choice[:2] == (None, None):
        has_values = is_numeric(rows, 2)
        counted = width > 2 and has_row_numbers(rows)
        # Whole numbers beside a count of the rows may be values, or the ends of the edges.
        third = {row.cell(2) for row in rows}
        may_be_ids = len(third) > 2 and all(map(str.isdigit, third))
        may_be_numbered = counted and (width > 3 or may_be_ids)
        if counted and not has_values and not is_numeric(rows, 1, share=1):
            first = 1
        elif width > 2 and not _starts_with_names(rows, has_values, may_be_numbered):
            raise MaskError(
                f"There is no header to say which cells of {show(rows[0].cells)} on line "
                f"{rows[0].line} are the input and the output. Pass inputs= and outputs=, as "
                "positions from 0."
            )
        choice = choice._replace(inputs=first, outputs=first + 1)
    elif {*choice[:2]} == {1, 2} and has_row_numbers(rows):
        first = 1
    in_order = {*choice[:2]} <= {first, first + 1, None}
    if choice.values is None and in_order and is_numeric(rows, first + 2):
        return choice._replace(values=first + 2)
    return choice


def _starts_with_names(rows: list[TableRow], has_values: bool, may_be_numbered: bool) -> bool:
    """Whether the first two of several columns are the ends of the edges."""
    if has_values:
        return not may_be_numbered
    # The middle of `A activates B` shares no name with its left.
    first, second, third = ({row.cell(column) for row in rows} for column in range(3))
    return bool(first & second) and not third & (first | second) and not has_row_numbers(rows)


def _check_not_row_numbers(header: list[str], columns: Columns, body: list[TableRow]) -> None:
    if 0 in columns and any(header) and not header[0] and has_row_numbers(body):
        raise MaskError(
            f"Column 0 has no name and counts the rows from line {body[0].line} on; expected a "
            f"column of edges. The columns are {show(header)}: choose inputs= and outputs= by name."
        )


def _line_after(row: TableRow | None) -> int:
    return 0 if row is None else row.line + 1 + sum(cell.count("\n") for cell in row.cells)
