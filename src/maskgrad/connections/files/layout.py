"""Works out from the first rows of a table where it starts and which columns hold the edges."""

import re
from collections import Counter
from dataclasses import dataclass

from maskgrad.connections.edges import ColumnChoice, Columns, choose_columns, show
from maskgrad.connections.files.comments import commented_labels, holds_values, is_surely_labels
from maskgrad.connections.files.header import (
    check_known_header,
    find_known_header,
    has_row_numbers,
    holds_signs,
    is_numeric,
    is_unknown_header,
    names_columns,
    resembles_rows_below,
)
from maskgrad.connections.files.lookalikes import check_not_matrix
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Sample, TableRow, usual_width
from maskgrad.connections.files.separator import choose_separator
from maskgrad.errors import MaskError

# As many as a spreadsheet has.
_MOST_COLUMNS = 16_384
# The line that Markdown and database clients draw under a header.
_RULE = re.compile(r"[-=:+]{3,}")
_WEIGHT_IN_DICT = re.compile(r"""[{ ]['"]+weight['"]+:""")


@dataclass(frozen=True)
class TableLayout:
    """Where the edges of a table start, and which of their cells to read."""

    separator: str
    start: int
    # A name for each column, which is "" where the file gives none.
    header: list[str]
    columns: Columns
    # Whether the values are `+` and `-`, which stand for 1 and -1.
    has_signs: bool
    # The usual number of cells, with any empty ones at the end.
    cells_per_row: int
    # A first row that counts as an edge only if one of its names occurs again in the file.
    possible_header: TableRow | None

    @property
    def least_width(self) -> int:
        """A row may leave out unread cells at its end, if a header shows which those are."""
        if self.separator == WHITESPACE or not any(self.header):
            return len(self.header)
        return max(column or 0 for column in self.columns) + 1


def find_layout(samples: dict[str, Sample], options: ReadOptions) -> TableLayout:
    """Work out the layout, or raise if the file can be read in two ways."""
    _check_width(samples)
    sample, above, header, body = _find_header(samples, options)
    choice, possible_header = options.choice, None
    if header is None:
        names = [""] * usual_width(body)
        labels = list(commented_labels(sample, body, options))
        choice = _headerless_choice(body, len(names), choice)
        is_guess = options.choice.values is None
        if is_guess and isinstance(choice.values, int):
            choice = (
                choice
                if holds_values(choice.values, labels, body)
                else choice._replace(values=False)
            )
        if is_numeric(body, 2):
            # Words above numbers are labels, and need no check for an edge that is commented out.
            above += filter(is_surely_labels, labels)
        if options.header is None and not resembles_rows_below(body[0], body[1:], sample.separator):
            possible_header = body[0]
    else:
        above.append(header)
        if body and all(map(_RULE.fullmatch, filter(None, body[0].cells))):
            above.append(body.pop(0))
        names = _header_names(header, body, sample.separator)
        is_plain_pair = len(names) == 2 and not names_columns(header, choice)
        if options.header and is_plain_pair and choice[:2] == (None, None):
            choice = choice._replace(inputs=0, outputs=1)
    numeric = [
        i
        for i, name in enumerate(names)
        if name and (is_numeric(body, i, share=1) or holds_signs(body, i))
    ]
    try:
        columns = choose_columns(names, choice, numeric)
    except MaskError as error:
        raise MaskError(f"{error} The table starts on line {(header or body[0]).line}.") from None
    _check_not_row_numbers(names, columns, body)
    if columns.values is None and options.choice.values is None:
        _check_no_weights_in_dicts(sample.rows)
    start = max((row.next_line for row in above), default=0)
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else len(names)
    has_signs = columns.values is not None and holds_signs(body, columns.values)
    return TableLayout(sample.separator, start, names, columns, has_signs, width, possible_header)


def _find_header(
    samples: dict[str, Sample], options: ReadOptions
) -> tuple[Sample, list[TableRow], TableRow | None, list[TableRow]]:
    """The sample with the right separator, divided into titles, the header and the rest."""
    if options.header is not False and (known := _known_header(samples, options)):
        sample, index = known
        check_not_matrix(sample.rows, options.choice, has_header=True)
        return sample, sample.rows[:index], sample.rows[index], sample.rows[index + 1 :]
    sample = choose_separator(samples)

    def commented_header(body: list[TableRow]) -> TableRow | None:
        """A header such as `# source target`, as SNAP and `numpy.savetxt` write it."""
        rows = commented_labels(sample, body, options)
        return next((row for row in rows if names_columns(row, options.choice)), None)

    check_not_matrix(sample.rows, options.choice, has_header=bool(commented_header(sample.rows)))
    above, body = _split_off_titles(sample, options)
    header = commented_header(body)
    if header is None and _starts_with_header(body, options):
        header, body = body[0], body[1:]
    return sample, above, header, body


def _split_off_titles(
    sample: Sample, options: ReadOptions
) -> tuple[list[TableRow], list[TableRow]]:
    """The rows above a table that has no known header, and the table."""
    rows, width = sample.rows, usual_width(sample.rows)
    if not width:
        found = f"line {rows[0].line} holds {show(rows[0].cells[0])}" if rows else "it has no rows"
        raise MaskError(
            f"The file lists no edges: {found}. Expected rows of two names or more; if those are "
            "there, pass separator= or comment=False."
        )
    start = next(index for index, row in enumerate(rows) if row.filled_width == width)
    names = {cell for row in rows[start:] for cell in row.cells[:2]}
    filled_lines = {n for row in rows + sample.comments for n in range(row.line, row.next_line)}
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


def _known_header(samples: dict[str, Sample], options: ReadOptions) -> tuple[Sample, int] | None:
    """The sample in which a row names the columns, and the index of that row."""
    found = {
        mark: index
        for mark, sample in samples.items()
        if (index := find_known_header(sample.rows, options.choice, mark)) is not None
    }
    if not found:
        return None
    # Names are matched without punctuation, so tabs also find the header 'source,<tab>target'.
    tables = {mark: Sample(mark, samples[mark].rows[index:], []) for mark, index in found.items()}
    separator = choose_separator(tables).separator
    sample, index = samples[separator], found[separator]
    if not (options.header and index == 0):
        check_known_header(sample.rows, index, by_name=bool(options.choice.names))
    return sample, index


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
        has_values = is_numeric(rows, 2) or holds_signs(rows, 2)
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
    values_follow = is_numeric(rows, first + 2) or holds_signs(rows, first + 2)
    if choice.values is None and in_order and values_follow:
        return choice._replace(values=first + 2)
    return choice


def _starts_with_names(rows: list[TableRow], has_values: bool, may_be_numbered: bool) -> bool:
    """Whether the first two of several columns are the ends of the edges."""
    if has_values:
        return not may_be_numbered
    # In `A activates B` the first two columns share no name, but the first and third may.
    first, second, third = ({row.cell(column) for row in rows} for column in range(3))
    return bool(first & second) and not third & (first | second) and not has_row_numbers(rows)


def _check_not_row_numbers(header: list[str], columns: Columns, body: list[TableRow]) -> None:
    if 0 in columns and any(header) and not header[0] and has_row_numbers(body):
        raise MaskError(
            f"Column 0 has no name and counts the rows from line {body[0].line} on; expected a "
            f"column of edges. The columns are {show(header)}: choose inputs= and outputs= by name."
        )


def _check_width(samples: dict[str, Sample]) -> None:
    for row in (row for sample in samples.values() for row in sample.rows):
        if row.filled_width > _MOST_COLUMNS:
            raise MaskError(
                f"The row on line {row.line} has more than {_MOST_COLUMNS:,} cells; expected a "
                "table with one edge a row. Pass format='gmt' if it has one set a row, rows= if it "
                "is an adjacency matrix, or else its separator=."
            )


def _check_no_weights_in_dicts(rows: list[TableRow]) -> None:
    for row in rows:
        if _WEIGHT_IN_DICT.search(row.text):
            raise MaskError(
                f"On line {row.line} there is a weight inside a dict, which is read only where "
                "every row is two names and a dict. Pass skip= to start at such rows, or "
                "values=False to leave the weights out."
            )
