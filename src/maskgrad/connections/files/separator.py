"""Which character separates the cells of a table."""

import re
from collections import Counter
from collections.abc import Iterator

from maskgrad.connections.files.decimals import is_number
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Dialect, TableRow
from maskgrad.connections.files.text import Line, TextFile
from maskgrad.errors import MaskError

SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
_EXCEL_HINT = re.compile(r'"?sep=(.)"?')


def declared_separator(text: TextFile, options: ReadOptions) -> str | None:
    """The user's separator, or that of a first line such as `sep=;`, which is then consumed."""
    for number, line in text.head()[:1]:
        if hint := _EXCEL_HINT.fullmatch(line.rstrip(" ")):
            text.skip_to(number + 1)
            return options.separator or hint[1]
    return options.separator


def sample_rows(head: list[Line], dialect: Dialect) -> list[TableRow]:
    """The rows of a file's head, without comments. Faults are left for the real pass to report."""
    rows: list[TableRow] = []
    position = 0

    def following() -> Iterator[Line]:
        nonlocal position
        while position < len(head):
            position += 1
            yield head[position - 1]

    while position < len(head):
        line = head[position]
        start = position = position + 1
        if dialect.is_comment(line[1]):
            continue
        try:
            row, _ = dialect.split(line, following())
        except MaskError:
            row, position = TableRow(line[0], [line[1].strip()]), start
        if any(row.cells):
            rows.append(row)
    return rows


def usual_width(rows: list[TableRow]) -> int:
    """The commonest width of the rows that could be edges, or 0. Titles lose a tie."""
    widths = Counter(row.filled_width for row in reversed(rows) if row.filled_width > 1)
    return widths.most_common(1)[0][0] if widths else 0


def guess_separator(samples: dict[str, list[TableRow]]) -> str:
    """The separator of a table whose header gives no clue."""
    counts = {mark: sum(len(row.cells) > 1 for row in rows) for mark, rows in samples.items()}
    likely = [mark for mark, rows in samples.items() if counts[mark] >= max(len(rows) / 2, 1)]
    likely = likely or [mark for mark in samples if counts[mark]] or [*samples]
    others = [mark for mark in likely if mark != ","]
    if "," in likely and any(_commas_are_decimal(samples[mark]) for mark in others):
        likely = others
    marks = [mark for mark in likely if mark not in ("\t", WHITESPACE)]
    if "\t" in likely and not any(_pads(samples["\t"], mark) for mark in marks):
        # Columns that are lined up by hand have tabs in some places and spaces in others.
        return WHITESPACE if _is_ragged(samples, "\t") else "\t"
    # A separator is in every row, and equally often.
    fit = {mark: (counts[mark], len(samples[mark]) - _odd_rows(samples[mark])) for mark in marks}
    best = [mark for mark in marks if counts[mark] and fit[mark] == max(fit.values())]
    if len(best) == 1 and WHITESPACE in likely and _cuts_quotes(samples, best[0]):
        best.append(WHITESPACE)
    if len(best) > 1:
        line = next(row.line for row in samples[best[0]] if len(row.cells) > 1)
        raise MaskError(
            f"From line {line} on, both {best[0]!r} and {best[1]!r} could separate the cells. "
            f"Pass separator={best[0]!r} or separator={best[1]!r}."
        )
    return best[0] if best else likely[-1]


def _cuts_quotes(samples: dict[str, list[TableRow]], mark: str) -> bool:
    """Whether `mark` splits a pair of quotes that spaces would respect, as in `A "b, c"`."""
    cut = any(sum(cell.count('"') % 2 for cell in row.cells) > 1 for row in samples[mark])
    spaced, marked = (
        sum(cell.count('"') for row in samples[reading] for cell in row.cells)
        for reading in (WHITESPACE, mark)
    )
    return cut and spaced < marked


def _commas_are_decimal(rows: list[TableRow]) -> bool:
    """Whether there are commas after the two names, and only inside numbers."""
    cells = [cell for row in rows for cell in row.cells[2:] if "," in cell]
    return bool(cells) and all(is_number(cell) and not cell.endswith(",") for cell in cells)


def _pads(rows: list[TableRow], mark: str) -> bool:
    """Whether tabs only stand beside `mark`, as in `A,<tab>B`."""
    return all(
        left.endswith(mark) or right.startswith(mark) or not (left and right)
        for row in rows
        for left, right in zip(row.cells, row.cells[1:], strict=False)
    )


def _is_ragged(samples: dict[str, list[TableRow]], mark: str) -> bool:
    if WHITESPACE not in samples or _odd_rows(samples[WHITESPACE]):
        return False
    # Tabs alone leave rows of several widths, where an empty cell would leave them of one.
    return len({len(row.cells) for row in samples[mark]}) > 1


def _odd_rows(rows: list[TableRow]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return len(rows) - max(widths.values(), default=0)
