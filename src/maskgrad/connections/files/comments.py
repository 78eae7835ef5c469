"""Reads the comments above a table as labels of its columns."""

import re
from collections.abc import Iterator

from maskgrad.connections.edges import is_id_label, is_value_label, show
from maskgrad.connections.files.decimals import is_number_or_missing
from maskgrad.connections.files.header import is_header_word
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Sample, TableRow, usual_width
from maskgrad.connections.files.splitting import Splitter
from maskgrad.errors import MaskError

_SENTENCE = re.compile(r"\bfrom +(?!weight)\w+ +to +\w", re.IGNORECASE)
# The comment marks, and a caption as in '# Columns: user item timestamp'.
_PREFIX = re.compile(r"\s*(.)\1*\s*(?:\w[\w ]{0,30}:\s)?")


def commented_labels(
    sample: Sample, body: list[TableRow], options: ReadOptions
) -> Iterator[TableRow]:
    """The comments above `body` that split into a label for each column, the nearest first."""
    if options.header is False or not body:
        return
    width = usual_width(body)
    splitters = [Splitter(mark, options) for mark in (sample.separator, WHITESPACE)]
    for comment in reversed(sample.comments):
        if comment.line < body[0].line and not _SENTENCE.search(comment.text):
            line = comment.line, _PREFIX.sub("", comment.text, count=1)
            rows = (splitter.split_line(line) for splitter in splitters)
            yield from (row for row in rows if row.filled_width == width)


def is_surely_labels(row: TableRow) -> bool:
    """Tell labels from a remark that happens to have as many words as the table has columns."""
    if any(map(is_number_or_missing, row.cells[: row.filled_width])):
        return False
    is_delimited = "\t" in row.text.strip() or " " not in row.text.strip()
    return is_delimited or all(len(cell) == 1 or is_header_word(cell) for cell in row.cells[:2])


def holds_values(column: int, labels: list[TableRow], body: list[TableRow]) -> bool:
    """Check a column of numbers against its label in a comment. Ids and times are no values."""
    is_whole = all(row.cell(column).isdigit() for row in body)
    for row in labels:
        if is_value_label(row.cell(column)):
            break
        is_id, is_sure = is_id_label(row.cell(column)), is_surely_labels(row)
        if is_id and is_sure and is_whole:
            return False
        if is_id or (is_sure and is_whole):
            raise MaskError(
                f"The comment on line {row.line} may name the columns, {show(row.cells)}, so "
                f"column {column} may not hold values. Pass values={column} to read it, or "
                "values=False to leave it out."
            )
    return True
