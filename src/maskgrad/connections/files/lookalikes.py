"""Refuses files that would split into rows of cells, but whose rows are not edges."""

import re
from collections import Counter

from maskgrad.connections.edges import ColumnChoice
from maskgrad.connections.files.decimals import is_number, is_number_or_missing, is_truth_value
from maskgrad.connections.files.header import has_row_numbers
from maskgrad.connections.files.rows import TableRow
from maskgrad.connections.files.splitting import Line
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
# A square of numbers this wide is a matrix. A list may have 3 or 4 columns, and as many rows.
_WIDE = 5
# A sample of this many rows may be only the top of a square matrix.
_MANY_ROWS = 50
_MOST_TITLES = 10
_ONE = re.compile(r"1(?:[.,]0*)?(?:e\+?0+)?|true", re.IGNORECASE)
_NOT_ZERO = re.compile(r"[^e]*[1-9]|true", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(?:e(?:-\d+|\+?0+))?", re.IGNORECASE)


def check_is_data(head: list[Line]) -> None:
    """Refuse what a clone or a download leaves in place of a file."""
    for number, line in [line for line in head if line[1].strip()][:1]:
        for start, (kind, remedy) in _NOT_THE_DATA.items():
            if re.match(start, line.strip(), re.IGNORECASE):
                raise MaskError(f"Line {number} starts {kind}; expected a list of edges. {remedy}")


def check_not_matrix(rows: list[TableRow], choice: ColumnChoice, *, has_header: bool) -> None:
    """Refuse an adjacency matrix: nothing in it says whether its rows are inputs or outputs.

    `has_header` says that a row is known to name the columns of a list of edges.
    """
    start = len(rows)
    while start and all(map(_is_entry_or_missing, set(rows[start - 1].cells[1:]))):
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
        body, words = (
            rows[index + 1 :],
            {cell for cell in header.cells if not _is_entry_or_missing(cell)},
        )
        repeated = words.intersection(row.cells[0] for row in body)
        # The first edge of a list may repeat names too, but it holds a number or has text below.
        if 2 * len(repeated) > max(len(body), 2) and not any(map(is_number, header.cells)):
            entries = [_is_entry_or_missing(cell) for row in body for cell in row.cells[1:3]]
            if sum(entries) > 0.7 * len(entries):
                return body
    return []


def _holds_matrix(rows: list[TableRow]) -> bool:
    """Whether the numbers make a matrix, with or without a label before each row."""
    first = [row.cells[0] for row in rows]
    unlabelled = all(map(_is_entry_or_missing, first))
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
    matrix = [[row.cell(i) for i in range(first_column, width)] for row in rows]
    counts = Counter(cell for row in matrix for cell in row)
    zeros = {cell for cell in counts if not _NOT_ZERO.match(cell)}
    # In a list of edges, these would be the names of the outputs.
    second = [row.cell(1) for row in rows]
    is_binary = 0 < len(zeros) < len(counts) and all(map(_ONE.fullmatch, counts.keys() - zeros))
    is_sparse = 2 * sum(counts[cell] for cell in zeros) > side * height
    is_sparse = is_sparse and 2 * sum(cell in zeros for cell in second) > height
    is_square = height == side or _MANY_ROWS <= height < side
    # Three columns are too few to tell, since ids of papers or diagnoses have a point too.
    has_fractions = (is_square or side > 3) and any(map(_FRACTION.fullmatch, second))
    has_no_loops = is_square and all(row[i] in zeros for i, row in enumerate(matrix))
    return is_binary or is_sparse or has_fractions or has_no_loops or (is_square and side >= _WIDE)


def _is_entry_or_missing(cell: str) -> bool:
    return is_number_or_missing(cell) or is_truth_value(cell)
