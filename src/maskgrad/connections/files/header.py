"""Finds a table's header, and tells it from a title or an edge."""

import re

from maskgrad.connections.edges import ColumnChoice, find_named, key_of, show, usual_pairs
from maskgrad.connections.files.decimals import is_number, is_number_or_missing
from maskgrad.connections.files.rows import WHITESPACE, TableRow, usual_width
from maskgrad.errors import MaskError

# Headers that do not say which way an edge runs, but that are hardly the name of a node.
_HEADER_WORD = re.compile(
    r"(?:(?:source|target|from|to|input|output|pre|post|src|dst|weight|value|score|count|type"
    r"|node|vertex|edge|gene|set|pathway|term|protein|neuron|parent|child|regulator|tf|symbol"
    r"|name|id|label|index|feature|group|layer|row|col|column|head|tail|sender|receiver|user"
    r"|item|origin|destination|start|end|ligand|receptor|unnamed)s?[\W_]*){1,4}(?:[\dab][\W_]*)?"
    r"|v\d"
)
_SEARCHED_ROWS = 50


def names_columns(row: TableRow, choice: ColumnChoice) -> bool:
    """Whether `row` holds the columns that the user named, or else a usual pair."""
    if row.filled_width < 2:
        return False
    if choice.names:
        return all(find_named(row.cells, name) for name in choice.names)
    return bool(usual_pairs(row.cells))


def find_known_header(rows: list[TableRow], choice: ColumnChoice, separator: str) -> int | None:
    """The index of the row that names the columns, if one does."""
    for index, row in enumerate(rows[:_SEARCHED_ROWS]):
        if not names_columns(row, choice):
            continue
        # Spaces also split a title such as 'Edges from genes to pathways'.
        below = rows[index + 1 :]
        is_title = below and (
            row.filled_width > usual_width(below)
            or (below[0].cells != row.cells and names_columns(below[0], choice))
        )
        if separator != WHITESPACE or not is_title:
            return index
    return None


def check_known_header(rows: list[TableRow], index: int, *, by_name: bool) -> None:
    """Refuse a header that may be an edge, as from a node 'source' to a node 'target'."""
    header, above, below = rows[index], rows[:index], rows[index + 1 :]
    names = {cell for row in below if row.cells != header.cells for cell in row.cells}
    names = {cell for cell in names if not is_number_or_missing(cell)}
    numbers = _number_cells(below[0]) if below else _number_cells(header)
    for row in above:
        if _number_cells(row) == numbers and (any(numbers) or names.intersection(row.cells)):
            raise MaskError(
                f"The row {show(row.cells)} on line {row.line} looks like an edge, but line "
                f"{header.line} looks like the header. Pass header=False if both are edges, or "
                f"skip={header.line - 1} to start at the header."
            )
    numbered = any(map(is_number, header.cells)) and _number_cells(header) == numbers
    recurs = header.filled_width == 2 and names.intersection(header.cells)
    if not by_name and (numbered or recurs):
        raise header_or_edge(header)


def is_unknown_header(row: TableRow, below: list[TableRow]) -> bool:
    """Whether a first row without a usual pair is surely a header, such as `gene,pathway`."""
    if not row.cell(0) and has_row_numbers(below):
        return True
    # If the nodes themselves are called `gene_1` and the like, such words show nothing.
    are_telling = not any(is_header_word(cell) for other in below for cell in other.cells[:2])
    words = [column for column, cell in enumerate(row.cells) if is_header_word(cell)]
    if (are_telling and len(words) > 1) or any(is_numeric(below, c, share=1) for c in words):
        return True
    names = {cell for other in below for cell in other.cells[:2]}
    over_numbers = any(
        not is_number_or_missing(cell)
        and is_numeric(below, column, share=1)
        # Beside a number, a name above `NA` and `007` is no sign of a header.
        and (not any(map(is_number, row.cells)) or all(is_number(r.cell(column)) for r in below))
        for column, cell in enumerate(row.cells)
    )
    # pandas heads unnamed columns with their numbers.
    is_count = row.cells == list(map(str, range(len(row.cells)))) and bool(below)
    is_count = is_count and not (is_numeric(below, 0) and is_numeric(below, 1))
    # The number in a title such as 'Table 1' may be a node too.
    own = [cell for cell in row.cells[:2] if is_count or not is_number(cell)]
    if names.isdisjoint(own) and (over_numbers or is_count):
        raise header_or_edge(row)
    return False


def resembles_rows_below(row: TableRow, below: list[TableRow], separator: str) -> bool:
    """Whether a cell of a first row is like one below it, so that the row is no header."""
    if not below:
        return any(map(is_number, row.cells))
    # Spaces also split a title such as 'Edges of 2020', so there only the names count.
    cells = row.cells[:2] if separator == WHITESPACE else row.cells
    return any(
        cell and name_pattern(cell) in {name_pattern(other.cell(column)) for other in below}
        for column, cell in enumerate(cells)
    )


def name_pattern(cell: str) -> str:
    """What the names of one series share: `R-HSA-17` and `R-HSA-9`, two letters, two numbers."""
    if len(cell) == 1 and cell.isalpha():
        return "A" if cell.isupper() else "a"
    return "0" if is_number(cell) else re.sub(r"\d+", "0", key_of(cell))


def has_row_numbers(rows: list[TableRow]) -> bool:
    """Whether the first column counts the rows, from 0 as pandas does or from 1 as R does."""
    counted = [row.cell(0) for row in rows]
    return bool(rows) and any(
        counted == [str(number) for number in range(start, start + len(rows))] for start in (0, 1)
    )


def is_numeric(rows: list[TableRow], column: int, share: float = 0.5) -> bool:
    """Whether at least this share of a column is numbers, or stands for missing ones."""
    cells = [row.cell(column) for row in rows]
    fitting = sum(map(is_number_or_missing, cells))
    return any(map(is_number, cells)) and fitting >= share * len(cells)


def holds_signs(rows: list[TableRow], column: int) -> bool:
    """Whether a column is all `+` and `-`. Without any `+`, dashes stand for missing values."""
    return {row.cell(column) for row in rows} - {"-"} == {"+"}


def is_header_word(cell: str) -> bool:
    """Whether a cell is a word such as `gene` or `node_1`, which hardly names a node."""
    return len(cell) < 50 and bool(_HEADER_WORD.fullmatch(cell.lower()))


def _number_cells(row: TableRow) -> list[bool]:
    """Which of the filled cells are numbers."""
    return [is_number(cell) for cell in row.cells if cell]


def header_or_edge(row: TableRow) -> MaskError:
    """The error for a first row that may be either."""
    return MaskError(
        f"The row {show(row.cells)} on line {row.line} may be the header or an edge. Pass "
        f"header=True or header=False, or skip={row.line} if it is a title. For a header, "
        "naming its columns with inputs=, outputs= and values= settles it too."
    )
