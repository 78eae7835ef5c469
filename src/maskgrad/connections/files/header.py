"""Finding a table's header, and telling it from a title or an edge."""

import re

from maskgrad.connections.edges import ColumnChoice, find_named, show, usual_pairs
from maskgrad.connections.files.decimals import is_number, is_number_or_missing
from maskgrad.connections.files.rows import MOST_COLUMNS, WHITESPACE, TableRow
from maskgrad.connections.files.separator import usual_width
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
    if not 2 <= row.filled_width <= MOST_COLUMNS:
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
    """A flow network may have an edge from a node 'source' to a node 'target'."""
    header, above, below = rows[index], rows[:index], rows[index + 1 :]
    names = {cell for row in below if row.cells != header.cells for cell in row.cells}
    names = {cell for cell in names if not is_number_or_missing(cell)}
    shape = _shape(below[0]) if below else _shape(header)
    for row in above:
        if _shape(row) == shape and (any(shape) or names.intersection(row.cells)):
            raise MaskError(
                f"The row {show(row.cells)} on line {row.line} looks like an edge, but line "
                f"{header.line} looks like the header. Pass header=False if both are edges, or "
                f"skip={header.line - 1} to start at the header."
            )
    numbered = any(map(is_number, header.cells)) and _shape(header) == shape
    recurs = header.filled_width == 2 and names.intersection(header.cells)
    if not by_name and (numbered or recurs):
        raise _header_or_edge(header)


def is_unknown_header(row: TableRow, below: list[TableRow]) -> bool:
    """Whether a first row with no usual pair is a header. Raises where it may be either."""
    if not row.cell(0) and has_row_numbers(below):
        return True
    seen = {cell for other in below for cell in other.cells[:2]}
    wordy = not any(map(is_header_word, seen))
    words = sum(map(is_header_word, row.cells)) if wordy else 0
    above_numbers = [
        column
        for column, cell in enumerate(row.cells)
        if not is_number_or_missing(cell) and is_numeric(below, column, share=1)
    ]
    if words > 1 or any(is_header_word(row.cells[column]) for column in above_numbers):
        return True
    if seen.intersection(row.cells[:2]):
        return False
    in_names = wordy and any(map(is_header_word, row.cells[:2]))
    over_values = any(column > 1 for column in above_numbers) or above_numbers[:2] == [0, 1]
    if in_names or over_values or _stands_out(row, below) or _numbers_columns(row, below):
        raise _header_or_edge(row)
    return False


def has_row_numbers(rows: list[TableRow]) -> bool:
    """Whether the first column counts the rows, from 0 as pandas does or from 1 as R does."""
    counted = [row.cell(0) for row in rows]
    return bool(rows) and any(
        counted == [str(number) for number in range(start, start + len(rows))] for start in (0, 1)
    )


def is_numeric(rows: list[TableRow], column: int, share: float = 0.5) -> bool:
    """Whether a column holds numbers, so that a cell that is none is a fault to report."""
    cells = [row.cell(column) for row in rows]
    fitting = sum(map(is_number_or_missing, cells))
    return any(map(is_number, cells)) and fitting >= share * len(cells)


def is_header_word(cell: str) -> bool:
    """Whether a cell is a word such as `gene` or `node_1`, which hardly names a node."""
    return len(cell) < 50 and bool(_HEADER_WORD.fullmatch(cell.lower()))


def _shape(row: TableRow) -> list[bool]:
    """Which of the filled cells are numbers."""
    return [is_number(cell) for cell in row.cells if cell]


def _stands_out(row: TableRow, below: list[TableRow]) -> bool:
    """Whether both names are words, above nothing but codes such as TP53 or R-HSA-73843."""

    def is_code(cell: str) -> bool:
        return cell.isupper() or any(map(str.isdigit, cell))

    codes_below = all(is_code(cell) for other in below for cell in other.cells[:2])
    return len(below) > 2 and codes_below and not any(map(is_code, row.cells[:2]))


def _numbers_columns(row: TableRow, below: list[TableRow]) -> bool:
    """Whether the row is `0,1,...` above names, as pandas writes it for unnamed columns."""
    counts = row.cells == [str(column) for column in range(len(row.cells))]
    return counts and bool(below) and not (is_numeric(below, 0) and is_numeric(below, 1))


def _header_or_edge(row: TableRow) -> MaskError:
    return MaskError(
        f"The row {show(row.cells)} on line {row.line} may be the header or an edge. Pass "
        "header=True or header=False."
    )
