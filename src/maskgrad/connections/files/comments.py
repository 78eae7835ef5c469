"""What the comments above a table say about its columns."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from maskgrad.connections.edges import ColumnChoice, show
from maskgrad.connections.files.decimals import is_number_or_missing
from maskgrad.connections.files.header import is_header_word, names_columns
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Dialect, TableRow
from maskgrad.connections.files.separator import usual_width
from maskgrad.connections.files.text import Line
from maskgrad.errors import warn

_SENTENCE = re.compile(r"\bfrom +(?!weight)\w+ +to +\w", re.IGNORECASE)
# As in '# Columns: user item timestamp'.
_CAPTION = re.compile(r"[#%\s]*(?:\w[\w ]{0,30}:\s)?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These match one word of a label, in lower case.
_ID_OR_TIMESTAMP = re.compile(r"(?:node|edge|gene|tax|pm|uu)?ids?|(?:unix)?(?:timestamp|ts)s?|date")
_TIME = re.compile(r"(?:unix|date)?time|year|epoch")
_VALUE = re.compile(
    r"w|wt|n|num|sign|(?:weight|value|val|score|count|strength|rating|cost|distance|length"
    r"|capacity|confidence|synapse)s?"
)


def commented_header(
    head: list[Line], body: list[TableRow], dialect: Dialect, options: ReadOptions
) -> TableRow | None:
    """A header such as `# source target`, as SNAP and `numpy.savetxt` write it."""
    rows = nearest_comment(head, body, dialect, options)
    return next((row for row in rows if names_columns(row, options.choice)), None)


def nearest_comment(
    head: list[Line], body: list[TableRow], dialect: Dialect, options: ReadOptions
) -> Iterator[TableRow]:
    """The ways to read the last comment above `body` as a header, with a cell for each column."""
    if options.header is not False:
        for number, line in _comments_above(head, body, dialect)[:1]:
            yield from _as_rows((number, line.lstrip()[1:]), body, dialect, options)


class CommentedLabels(NamedTuple):
    """A comment with one cell for each column. Unless `is_header`, it may be a mere remark."""

    row: TableRow
    is_header: bool


def commented_labels(
    head: list[Line], body: list[TableRow], dialect: Dialect, options: ReadOptions
) -> list[CommentedLabels]:
    """The comments that may label the columns in words that are not known, the nearest first."""
    found = []
    for number, line in [] if options.header is False else _comments_above(head, body, dialect):
        text = _CAPTION.sub("", line, count=1)
        for row in _as_rows((number, text), body, dialect, options):
            found.append(CommentedLabels(row, _is_no_prose(row, text)))
    return found


def holds_values(
    column: int, labels: list[CommentedLabels], body: list[TableRow], asked: ColumnChoice
) -> bool:
    """Check a column of numbers, which only its position marks as values, against its label.

    Ids and timestamps are no values. Whole numbers under any other label that does not speak of
    values may be either, so they are read with a warning.
    """
    is_whole = all(row.cell(column).isdigit() for row in body)
    for row, is_header in labels:
        words = [word.lower() for word in _WORD.findall(row.cell(column))]
        if any(map(_VALUE.fullmatch, words)):
            break
        is_id = any(map(_ID_OR_TIMESTAMP.fullmatch, words))
        if is_id and is_header:
            if asked[:2] == (None, None):
                _warn_of_label(row, column, "left out")
            return False
        if is_whole and (is_id or is_header or any(map(_TIME.fullmatch, words))):
            _warn_of_label(row, column, "read as the values")
            break
    return True


def _comments_above(head: list[Line], body: list[TableRow], dialect: Dialect) -> list[Line]:
    """The nearest first."""
    return [line for line in head[::-1] if line[0] < body[0].line and dialect.is_comment(line[1])]


def _as_rows(
    comment: Line, body: list[TableRow], dialect: Dialect, options: ReadOptions
) -> Iterator[TableRow]:
    """The ways to split the text of a comment into one cell for each column."""
    if not _SENTENCE.search(comment[1]):
        for splitter in (dialect, Dialect(WHITESPACE, options)):
            row = splitter.split_leniently(comment)
            if row.filled_width == usual_width(body):
                yield row


def _is_no_prose(row: TableRow, text: str) -> bool:
    """Any remark of three words fits a table of three columns."""
    if any(map(is_number_or_missing, row.cells[: row.filled_width])):
        return False
    is_delimited = "\t" in text.strip() or " " not in text.strip()
    return is_delimited or all(len(cell) == 1 or is_header_word(cell) for cell in row.cells[:2])


def _warn_of_label(row: TableRow, column: int, outcome: str) -> None:
    warn(
        f"The comment on line {row.line} may name the columns: {show(row.cells)}. They are taken "
        f"by position, and {show(row.cells[column])} is {outcome}. To say which you mean, pass "
        f"inputs=, outputs= and either values={column} or values=False."
    )
