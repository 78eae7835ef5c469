"""Where an adjacency matrix starts in its file, and whether its rows and columns have labels."""

from dataclasses import dataclass

from maskgrad.connections.edges import show
from maskgrad.connections.files.comments import nearest_comment
from maskgrad.connections.files.decimals import TRUTH_VALUES, is_number, is_number_or_missing
from maskgrad.connections.files.header import is_header_word
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Dialect, TableRow, check_comment
from maskgrad.connections.files.separator import (
    SEPARATORS,
    declared_separator,
    guess_separator,
    sample_rows,
)
from maskgrad.connections.files.text import TextFile
from maskgrad.errors import MaskError, warn

# Enough to see the layout, where each row may have thousands of cells.
_SAMPLED_CELLS = 50


@dataclass(frozen=True)
class MatrixFile:
    """How to split the rows of a matrix, and what surrounds its numbers."""

    dialect: Dialect
    # The labels of the columns alone, without the corner.
    header: TableRow | None
    has_row_names: bool
    # How many cells come before the numbers: empty columns, and then any label.
    indent: int


def find_matrix_layout(text: TextFile, options: ReadOptions) -> MatrixFile:
    """Work out the layout, and advance `text` past the titles and the header."""
    declared = declared_separator(text, options)
    head = text.head()
    dialects = {mark: Dialect(mark, options) for mark in ([declared] if declared else SEPARATORS)}
    samples = {mark: sample_rows(head, dialect) for mark, dialect in dialects.items()}
    separator = guess_separator(samples)
    dialect, rows = dialects[separator], samples[separator]
    for line in head:
        if dialect.is_comment(line[1]):
            check_remark(dialect.split_leniently(line), line[1], options)
    margin = _margin(rows)
    rows = _without_titles([TableRow(r.line, r.cells[margin:]) for r in rows], separator, options)
    header, body = (rows[0], rows[1:]) if _has_header(rows, options) else (None, rows)
    # Labels in a comment are what `numpy.savetxt` writes for its `header`.
    comment = next(nearest_comment(head, rows, dialect, options), None)
    if comment and options.header and not any(map(_is_text, rows[0].cells[1:])):
        header, body = comment, rows
    elif comment and header is None:
        warn(
            f"The comment on line {comment.line} may label the columns: {show(comment.cells)}. "
            "It is left out. Pass header=True to read it, or header=False if it is a remark."
        )
    if not body:
        raise MaskError(f"No rows follow the header on line {rows[0].line}. Export it again.")
    has_row_names = _has_row_names(header, body, options)
    if header is not None:
        has_corner = has_row_names and not _is_short(header, body)
        header = TableRow(header.line, header.cells[has_corner : header.filled_width])
    text.skip_to(body[0].line)
    return MatrixFile(dialect, header, has_row_names, margin + has_row_names)


def check_remark(row: TableRow, comment: str, options: ReadOptions) -> None:
    """Refuse a comment that could be a row whose label starts with the mark."""
    if row.filled_width > 1 and all(map(_is_entry, filter(None, row.cells[1:]))):
        check_comment(row, comment, options)


def _margin(rows: list[TableRow]) -> int:
    """The empty columns of a spreadsheet to the left of the labels."""
    margin = min((next(i for i, cell in enumerate(r.cells) if cell) for r in rows), default=0)
    return margin if any(_is_text(row.cell(margin)) for row in rows) else 0


def _without_titles(rows: list[TableRow], separator: str, options: ReadOptions) -> list[TableRow]:
    """From the header on, or else from the first row of numbers."""
    numeric = [index for index, row in enumerate(rows) if _holds_numbers(row)]
    if not numeric:
        found = f"line {rows[-1].line} holds {show(rows[-1].cells)}" if rows else "it has no rows"
        raise MaskError(
            f"The file holds no matrix: {found}. Expected rows of two cells or more, with a number "
            "in each but the first. Pass separator=, or leave rows= out if it has one edge a row."
        )
    widths = sorted(len(rows[index].cells) for index in numeric)
    width = widths[len(widths) // 2]
    start = next(index for index in numeric if len(rows[index].cells) >= width)
    # A header is one cell short if it has no corner. Titles may be padded with separators.
    filled = max(row.filled_width for row in rows[start:])
    fitting = [
        index
        for index, row in enumerate(rows[:start])
        if filled - 1 <= row.filled_width <= width
        and all(row.cells[1 : row.filled_width])
        and (row.filled_width > 1 or (options.header and width == 2))
    ]
    if options.header is not False and fitting:
        # Below a row of words, one that holds a number is damaged and no header.
        first = max(fitting, key=lambda i: (not any(map(_is_entry, rows[i].cells[1:])), i))
        lacks_corner = _is_short(rows[first], rows[start:])
        is_plain = not _may_be_labels([row.cells[0] for row in rows[start:]])
        is_title = lacks_corner and is_plain and any(map(_is_text, rows[first].cells))
        if not is_title or options.header or options.row_names:
            return rows[first:]
    if _is_text(rows[start].cells[0]) and not all(cell for r in rows[start:] for cell in r.cells):
        # Where zeros are left blank, a label alone is a node without edges.
        while start and rows[start - 1].filled_width == 1 and len(rows[start - 1].cells) == width:
            start -= 1
    for row in rows[:start]:
        _check_title(row, rows[start], separator)
    return rows[start:]


def _check_title(row: TableRow, below: TableRow, separator: str) -> None:
    """Refuse a row above the matrix that may be a damaged part of it."""
    has_labels = _is_text(below.cells[0])
    words = sum(map(_is_text, row.cells))
    # Spaces split any title into cells, and a comma may split one in two.
    filled = 0 if separator == WHITESPACE else sum(map(bool, row.cells))
    is_wide = filled > 1 and 2 * len(row.cells) > len(below.cells) + 1
    if is_wide or (row.filled_width > 1 and words <= has_labels and _holds_numbers(row)):
        raise MaskError(
            f"The row {show(row.cells)} on line {row.line} does not fit the matrix below it, whose "
            f"rows have {len(below.cells):,} cells separated by {separator!r}. Mend it, or pass "
            f"skip={below.line - 1} to leave it out."
        )


def _has_header(rows: list[TableRow], options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    first, below = rows[0], rows[1:]
    corner, *labels = cells = first.cells[: first.filled_width]
    # pandas and R number the rows and columns of a matrix that has no names.
    if _is_short(first, below) and _are_numbered_alike(cells, below):
        return True
    if corner and not _is_text(corner) and not any(map(_is_text, labels)):
        is_in_doubt = _may_be_ids(cells, is_square=len(rows) == len(cells))
    elif _are_same_labels(labels, below):
        return True
    elif any(map(_is_text, labels)):
        # A title that is set apart may split into as many cells as a row by chance.
        is_apart = len(below) > 1 and below[0].line - first.line > below[1].line - below[0].line
        is_apart = is_apart and not _are_same_labels(cells, below)
        if not corner or not (is_apart or any(map(_is_entry, labels))):
            return True
        is_in_doubt = True
    elif not corner and _may_be_labels(labels) and _are_numbered_alike(labels, below):
        return True
    else:
        is_corner = not corner or is_header_word(corner)
        are_labels = _may_be_labels(labels) and _may_be_labels([row.cells[0] for row in below])
        is_in_doubt = is_corner and are_labels
    if is_in_doubt:
        raise MaskError(
            f"The row {show(cells)} on line {first.line} may be the labels of the columns, or "
            f"part of the matrix. Pass header=True or header=False, or skip={first.line} if it is "
            "a title."
        )
    return False


def _has_row_names(header: TableRow | None, body: list[TableRow], options: ReadOptions) -> bool:
    if options.row_names is not None:
        return options.row_names
    cells = [row.cells[0] for row in body]
    corner = "" if header is None else header.cells[0]
    if header and (not corner or _are_same_labels(header.cells[1 : header.filled_width], body)):
        return True
    if header and _is_short(header, body):
        if _are_numbered_alike(header.cells, body) or any(map(_is_text, cells)):
            return True
    elif any(map(_is_text, cells)):
        if not any(map(_is_entry, cells)):
            return True
    else:
        is_square = len(body) == max(row.filled_width for row in body)
        if not _may_be_ids(cells, is_square=is_square and not is_header_word(corner)):
            return False
    raise MaskError(
        f"From line {body[0].line} on, the first column {show(cells)} may be the labels of the "
        "rows, or part of the matrix. Pass row_names=True or row_names=False"
        + (f", or skip={header.line} if line {header.line} is a title." if header else ".")
    )


def _holds_numbers(row: TableRow) -> bool:
    cells = list(filter(None, row.cells[1:]))[:_SAMPLED_CELLS]
    return sum(map(_is_entry, cells)) > sum(map(_is_text, cells))


def _is_short(header: TableRow, body: list[TableRow]) -> bool:
    """Whether the header lacks a cell above the labels of the rows, as R writes it."""
    return bool(body) and 2 * sum(len(r.cells) == len(header.cells) + 1 for r in body) > len(body)


def _may_be_labels(cells: list[str]) -> bool:
    """Labels are distinct, and names or whole numbers."""
    is_distinct = len(set(cells)) == len(cells)
    return is_distinct and all(cell.isdigit() or (cell and not _is_entry(cell)) for cell in cells)


def _may_be_ids(cells: list[str], *, is_square: bool) -> bool:
    """Whether the outer numbers could be labels, which a matrix that is square with them lacks."""
    if len(cells) < 2 or not _may_be_labels(cells) or "0" in cells[1:]:
        return False
    return not is_square or (len(cells) > 2 and _count_up(cells))


def _are_numbered_alike(labels: list[str], body: list[TableRow]) -> bool:
    """Whether rows or columns are counted, or the first column repeats the columns' labels."""
    first = [row.cells[0] for row in body]
    is_named = bool(first) and all(map(_is_text, first))
    is_uniform = len(set(map(_is_entry, labels))) == 1
    is_counted = (is_uniform and _count_up(first)) or (is_named and _count_up(labels))
    return is_counted or _are_same_labels(labels, body)


def _are_same_labels(labels: list[str], body: list[TableRow]) -> bool:
    """The body may be only the top of the matrix."""
    first = [row.cells[0] for row in body]
    return len(first) > 1 and _may_be_labels(first) and set(labels).issuperset(first)


def _count_up(cells: list[str]) -> bool:
    counts = ([str(start + step) for step in range(len(cells))] for start in (0, 1))
    return len(cells) > 1 and cells in counts


def _is_entry(cell: str) -> bool:
    return is_number(cell) or cell.lower() in TRUTH_VALUES


def _is_text(cell: str) -> bool:
    return not is_number_or_missing(cell) and cell.lower() not in TRUTH_VALUES
