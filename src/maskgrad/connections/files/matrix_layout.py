"""Works out where an adjacency matrix starts, and whether its rows and columns have labels."""

from dataclasses import dataclass

from maskgrad.connections.edges import show
from maskgrad.connections.files.comments import commented_labels
from maskgrad.connections.files.decimals import is_number, is_number_or_missing, is_truth_value
from maskgrad.connections.files.header import is_header_word, name_pattern
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Sample, TableRow, check_comment
from maskgrad.connections.files.separator import choose_separator
from maskgrad.errors import MaskError

# Enough to see the layout, where each row may have thousands of cells.
_SAMPLED_CELLS = 50


@dataclass(frozen=True)
class MatrixFile:
    """How to split the rows of a matrix, and what surrounds its numbers."""

    separator: str
    # The line of the first row of numbers.
    start: int
    # The labels of the columns alone, without the corner.
    header: TableRow | None
    has_row_names: bool
    # How many cells come before the numbers: empty columns, and then any label.
    indent: int
    # The column of the file for each cell, where labels must move to the front or notes must go.
    order: list[int] | None


def find_matrix_layout(samples: dict[str, Sample], options: ReadOptions) -> MatrixFile:
    """Work out the layout, or raise if the file can be read in two ways."""
    separator, rows, comments = sample = choose_separator(samples)
    for row in comments:
        check_remark(row, options)
    margin = _margin(rows)
    rows = _without_titles([r._replace(cells=r.cells[margin:]) for r in rows], separator, options)
    if order := _column_order(rows, options):
        rows = [reorder(row, order) for row in rows]
        order = [*range(margin), *(margin + column for column in order)]
    header, body = (rows[0], rows[1:]) if _has_header(rows, separator, options) else (None, rows)
    # `numpy.savetxt` writes its `header` as a comment.
    comment = next(commented_labels(sample, rows, options), None)
    if comment and options.header and not any(map(_is_text, rows[0].cells[1:])):
        header, body = comment, rows
    elif comment and header is None:
        raise MaskError(
            f"The comment on line {comment.line} may label the columns: {show(comment.cells)}. "
            "Pass header=True to read it, or header=False if it is a remark."
        )
    if not body:
        raise MaskError(f"No rows follow the header on line {rows[0].line}. Export it again.")
    has_row_names = _has_row_names(header, body, options)
    if header is not None:
        has_corner = has_row_names and not _lacks_corner(header, body)
        header = TableRow(header.line, header.cells[has_corner : header.filled_width])
    return MatrixFile(separator, body[0].line, header, has_row_names, margin + has_row_names, order)


def reorder(row: TableRow, order: list[int]) -> TableRow:
    """Apply `MatrixFile.order`. A row that is too short stays as it is, and is refused later."""
    if len(row.cells) <= max(order):
        return row
    return row._replace(cells=[row.cells[column] for column in order])


def check_remark(row: TableRow, options: ReadOptions) -> None:
    """Refuse a comment that could be a row whose label starts with the mark."""
    if row.filled_width > 1 and all(map(_is_entry, filter(None, row.cells[1:]))):
        check_comment(row, options)


def _column_order(rows: list[TableRow], options: ReadOptions) -> list[int] | None:
    """Find labels in the last column, or a column of notes beside a square matrix."""
    header, *body = rows
    last = max(row.filled_width for row in rows) - 1
    ends = [row.cell(last) for row in body]
    if options.header is False or any(map(_is_entry, ends)) or not any(map(_is_text, ends)):
        return None
    if not any(_is_text(row.cells[0]) for row in body):
        is_labels = not header.cell(last) or set(header.cells[:last]).issuperset(ends)
        is_labels = is_labels and options.row_names is not False and _may_be_labels(ends)
        return [last, *range(last)] if is_labels else None
    # In any other matrix the text may mark edges, as `x` does.
    is_square = set(header.cells[1:last]) == {row.cells[0] for row in body}
    return list(range(last)) if is_square else None


def _margin(rows: list[TableRow]) -> int:
    """Count the empty columns of a spreadsheet to the left of the labels."""
    margin = min((next(i for i, cell in enumerate(r.cells) if cell) for r in rows), default=0)
    return margin if any(_is_text(row.cell(margin)) for row in rows) else 0


def _without_titles(rows: list[TableRow], separator: str, options: ReadOptions) -> list[TableRow]:
    """Drop the rows above the header, or above the first row of numbers if there is none."""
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
        # Prefer a row of words alone: one that also holds numbers may be a damaged row.
        first = max(fitting, key=lambda i: (not any(map(_is_entry, rows[i].cells[1:])), i))
        is_short = _lacks_corner(rows[first], rows[start:])
        is_plain = not _may_be_labels([row.cells[0] for row in rows[start:]])
        is_title = is_short and is_plain and any(map(_is_text, rows[first].cells))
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


def _has_header(rows: list[TableRow], separator: str, options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    first, below = rows[0], rows[1:]
    corner, *labels = cells = first.cells[: first.filled_width]
    # pandas and R number the rows and columns of a matrix that has no names.
    if _lacks_corner(first, below) and _are_numbered_alike(cells, below):
        return True
    if corner and not _is_text(corner) and not any(map(_is_text, labels)):
        is_in_doubt = _may_be_ids(cells, is_square=len(rows) == len(cells))
    elif _are_same_labels(labels, below):
        return True
    elif any(map(_is_text, labels)):
        # A title that is set apart may split into as many cells as a row by chance.
        is_apart = len(below) > 1 and below[0].line - first.line > below[1].line - below[0].line
        is_apart = is_apart and not _are_same_labels(cells, below)
        may_be_title = is_apart or _reads_as_prose(first, below, separator)
        if not corner or not (may_be_title or any(map(_is_entry, labels))):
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


def _reads_as_prose(row: TableRow, below: list[TableRow], separator: str) -> bool:
    """Whether a title could have split into these cells, at its spaces or after its commas."""
    if separator == WHITESPACE:
        is_spaced = '"' not in row.text
    else:
        is_spaced = f"{separator} " in row.text and all(
            f"{separator} " not in r.text for r in below
        )
    labels = row.cells[1 : row.filled_width]
    # The first cell may be the corner, or the first label.
    series = labels if len(labels) > 1 else row.cells[: row.filled_width]
    is_series = len(set(map(name_pattern, series))) == 1
    return is_spaced and not is_series and {r.cells[0] for r in below}.isdisjoint(labels)


def _has_row_names(header: TableRow | None, body: list[TableRow], options: ReadOptions) -> bool:
    if options.row_names is not None:
        return options.row_names
    cells = [row.cells[0] for row in body]
    corner = "" if header is None else header.cells[0]
    if header and (not corner or _are_same_labels(header.cells[1 : header.filled_width], body)):
        return True
    if header and _lacks_corner(header, body):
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


def _lacks_corner(header: TableRow, body: list[TableRow]) -> bool:
    """Whether the header lacks a cell above the labels of the rows, as R writes it."""
    return bool(body) and 2 * sum(len(r.cells) == len(header.cells) + 1 for r in body) > len(body)


def _may_be_labels(cells: list[str]) -> bool:
    """Whether the cells are distinct, and names or whole numbers."""
    is_distinct = len(set(cells)) == len(cells)
    return is_distinct and all(cell.isdigit() or (cell and not _is_entry(cell)) for cell in cells)


def _may_be_ids(cells: list[str], *, is_square: bool) -> bool:
    """Whether the numbers in the first row or column could be labels."""
    if len(cells) < 2 or not _may_be_labels(cells) or "0" in cells[1:]:
        return False
    # Taking labels off a square of two would leave a single number.
    return not is_square or len(cells) > 2


def _are_numbered_alike(labels: list[str], body: list[TableRow]) -> bool:
    """Whether rows or columns are counted, or the first column repeats the columns' labels."""
    first = [row.cells[0] for row in body]
    is_named = bool(first) and all(map(_is_text, first))
    is_uniform = len(set(map(_is_entry, labels))) == 1
    is_counted = (is_uniform and _count_up(first)) or (is_named and _count_up(labels))
    return is_counted or _are_same_labels(labels, body)


def _are_same_labels(labels: list[str], body: list[TableRow]) -> bool:
    """Whether each row's label is also a column's. The sample may lack the lower rows."""
    first = [row.cells[0] for row in body]
    return len(first) > 1 and _may_be_labels(first) and set(labels).issuperset(first)


def _count_up(cells: list[str]) -> bool:
    counts = ([str(start + step) for step in range(len(cells))] for start in (0, 1))
    return len(cells) > 1 and cells in counts


def _is_entry(cell: str) -> bool:
    return is_number(cell) or is_truth_value(cell)


def _is_text(cell: str) -> bool:
    return not is_number_or_missing(cell) and not is_truth_value(cell)
