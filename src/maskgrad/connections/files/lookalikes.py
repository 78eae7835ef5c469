"""Files that would split into rows of cells, but whose rows are not edges."""

import re

from maskgrad.connections.edges import ColumnChoice
from maskgrad.connections.files.decimals import (
    TRUTH_VALUES,
    is_number,
    is_number_or_missing,
    readings,
)
from maskgrad.connections.files.header import has_row_numbers
from maskgrad.connections.files.rows import TableRow
from maskgrad.connections.files.text import Line
from maskgrad.errors import MaskError

# By how the first line starts: what the file is, and the remedy.
_NOT_THE_DATA = {
    r"version https://(?:git-lfs|hawser)\.github\.com/spec/": (
        "a Git LFS pointer",
        "Fetch the data with `git lfs pull`.",
    ),
    r"(?:/|(?:\.\./)*\.git/)annex/objects/\S+$": (
        "a git-annex pointer",
        "Fetch the data with `git annex get`.",
    ),
    r"<!doctype html|<html(?:>$|><head| lang=| xmlns=)": (
        "a web page",
        "Download the raw file, not the page that shows it.",
    ),
    r"<\?xml ": (
        "XML",
        "Load GraphML or GEXF with NetworkX, and use Connections.from_networkx.",
    ),
}
# A list of edges may well have 3 or 4 columns of numbers, and by chance as many rows.
_WIDE = 5
# So many rows may be only the top of the matrix.
_MANY_ROWS = 50
_MOST_TITLES = 10


def check_is_data(head: list[Line]) -> None:
    """Refuse what a clone or a download leaves in place of a file."""
    for number, line in head[:1]:
        for start, (kind, remedy) in _NOT_THE_DATA.items():
            if re.match(start, line.strip(), re.IGNORECASE):
                raise MaskError(f"Line {number} starts {kind}; expected a list of edges. {remedy}")


def check_not_matrix(rows: list[TableRow], choice: ColumnChoice, *, has_header: bool) -> None:
    """Refuse an adjacency matrix: nothing in it says whether its rows are inputs or outputs.

    `has_header` says that a row is known to name the columns of a list of edges.
    """
    start = len(rows)
    while start and all(map(_is_entry, set(rows[start - 1].cells[1:]))):
        start -= 1
    body = rows[start:]
    unasked = choice[:2] == (None, None) and not has_header
    if labelled := _below_own_labels(rows):
        body, escape = labelled, ""
    elif unasked and len(body) > start and _holds_matrix(body):
        escape = " If it does list edges, pass inputs= and outputs=."
    else:
        return
    raise MaskError(
        f"From line {body[0].line} on, the file looks like an adjacency matrix; expected one edge "
        "a row. To read it as a matrix, pass rows='inputs' if its edges run from row to column, or "
        f"rows='outputs' if from column to row.{escape}"
    )


def _below_own_labels(rows: list[TableRow]) -> list[TableRow]:
    """The rows of numbers below a header that repeats most of their labels, if there is one."""
    for index, header in enumerate(rows[:_MOST_TITLES]):
        body, words = rows[index + 1 :], {cell for cell in header.cells if not _is_entry(cell)}
        repeated = words.intersection(row.cells[0] for row in body)
        # The first row of a list of edges has two names, but also a value or no numbers below.
        if 2 * len(repeated) > max(len(body), 2) and not any(map(is_number, header.cells)):
            entries = [_is_entry(cell) for row in body for cell in row.cells[1:3]]
            if sum(entries) > 0.7 * len(entries):
                return body
    return []


def _holds_matrix(rows: list[TableRow]) -> bool:
    """Whether the numbers make a matrix, with or without a label before each row."""
    first = [row.cells[0] for row in rows]
    unlabelled = all(map(_is_entry, first))
    if unlabelled and _is_matrix(rows, 0):
        return True
    # pandas writes the numbers of unnamed columns above those of the rows.
    if not first[0] and has_row_numbers(rows[1:]):
        return _is_matrix(rows[1:], 1)
    labelled = has_row_numbers(rows) if unlabelled else len(set(first)) == len(first)
    return labelled and _is_matrix(rows, 1)


def _is_matrix(rows: list[TableRow], first_column: int) -> bool:
    width = max(row.filled_width for row in rows)
    side, height = width - first_column, len(rows)
    if side < 3 or height < 3:
        return False
    numbers = {cell: _entry(cell) for cell in {"", *(c for row in rows for c in row.cells)}}
    matrix = [[numbers[row.cell(i)] for i in range(first_column, width)] for row in rows]
    entries = [entry for row in matrix for entry in row]
    # As a list of edges, these would be the names of the outputs.
    second = [numbers[row.cell(1)] for row in rows]
    is_binary = set(entries) == {0, 1}
    is_sparse = 2 * entries.count(0) > len(entries) and 2 * second.count(0) > height
    is_square = height == side or _MANY_ROWS <= height < side
    # Names may have a point too, as the numbers of papers and of diagnoses do.
    has_fractions = (is_square or side > 3) and any(entry % 1 > 0 for entry in second)
    has_no_loops = is_square and not any(row[i] for i, row in enumerate(matrix))
    return is_binary or is_sparse or has_fractions or has_no_loops or (is_square and side >= _WIDE)


def _is_entry(cell: str) -> bool:
    return is_number_or_missing(cell) or cell.lower() in TRUTH_VALUES


def _entry(cell: str) -> float:
    """The number in a cell, where a blank is 0."""
    return next(iter(readings(cell).values()), TRUTH_VALUES.get(cell.lower(), 0.0))
