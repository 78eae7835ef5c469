"""Chooses the character that separates the cells of a table."""

from collections import Counter

from maskgrad.connections.files.decimals import is_number
from maskgrad.connections.files.rows import WHITESPACE, Sample, TableRow
from maskgrad.errors import MaskError


def choose_separator(samples: dict[str, Sample]) -> Sample:
    """Choose the separator that splits the most rows, and most evenly. Raise at a tie.

    Names often hold spaces, so those are chosen only if no other separator splits half the rows.
    """
    rows = {mark: sample.rows for mark, sample in samples.items()}
    split = {mark: sum(len(row.cells) > 1 for row in rows[mark]) for mark in rows}
    likely = [mark for mark in rows if split[mark] >= max(len(rows[mark]) / 2, 1)]
    likely = likely or [mark for mark in rows if split[mark]]
    if any(_commas_are_decimal(rows[mark]) for mark in likely if mark != ","):
        likely = [mark for mark in likely if mark != ","]
    marks = [mark for mark in likely if mark != WHITESPACE]
    if "\t" in marks and any(_tabs_pad(rows["\t"], mark) for mark in marks if mark != "\t"):
        marks.remove("\t")
    if not marks:
        return samples[likely[0] if likely else next(iter(samples))]
    fit = {mark: (split[mark], _count_even(rows[mark])) for mark in marks}
    best = [mark for mark in marks if fit[mark] == max(fit.values())]
    spaced = rows.get(WHITESPACE, [])
    spaces_are_even = bool(spaced) and _count_even(spaced) == len(spaced)
    if best[0] == "\t":
        # Columns that are lined up by hand have tabs in some places and spaces in others.
        is_mixed = spaces_are_even and _count_even(rows["\t"]) < len(rows["\t"])
        return samples[WHITESPACE if is_mixed else "\t"]
    if spaces_are_even and _spaces_compete(spaced, rows[best[0]]):
        best.append(WHITESPACE)
    if len(best) > 1:
        line = next(row.line for row in rows[best[0]] if len(row.cells) > 1)
        raise MaskError(
            f"From line {line} on, both {best[0]!r} and {best[1]!r} could separate the cells. "
            f"Pass separator={best[0]!r} or separator={best[1]!r}."
        )
    return samples[best[0]]


def _count_even(rows: list[TableRow]) -> int:
    """Count the rows that have the commonest number of cells."""
    return max(Counter(len(row.cells) for row in rows).values(), default=0)


def _spaces_compete(spaced: list[TableRow], marked: list[TableRow]) -> bool:
    """Whether spaces also give a list of edges, as in `a,b c` or `a b,c 0.5`."""

    def has_values(rows: list[TableRow]) -> bool:
        return all(is_number(row.cell(2)) for row in rows)

    is_list = len(spaced[0].cells) == 2 or has_values(spaced)
    are_padding = not any(len(cell.split()) > 1 for row in marked for cell in row.cells)
    return is_list and not are_padding and not has_values(marked)


def _commas_are_decimal(rows: list[TableRow]) -> bool:
    """Whether there are commas after the two names, and only inside numbers."""
    cells = [cell for row in rows for cell in row.cells[2:] if "," in cell]
    return bool(cells) and all(is_number(cell) and not cell.endswith(",") for cell in cells)


def _tabs_pad(rows: list[TableRow], mark: str) -> bool:
    """Whether tabs only stand beside `mark`, as in `A,<tab>B`."""
    return all(
        left.endswith(mark) or right.startswith(mark) or not (left and right)
        for row in rows
        for left, right in zip(row.cells, row.cells[1:], strict=False)
    )
