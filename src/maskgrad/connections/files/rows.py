"""Rows of cells, whether they come from text or from a workbook."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa

from maskgrad.connections.edges import show
from maskgrad.connections.files.options import ReadOptions
from maskgrad.errors import MaskError

# As a separator, a space stands for any run of spaces and tabs.
WHITESPACE = " "
# The layout of a file is worked out from this many rows.
SAMPLE_ROWS = 200
_BATCH_ROWS = 10_000


class TableRow(NamedTuple):
    """The stripped cells of a row, the line on which it starts, and its text as written."""

    line: int
    cells: list[str]
    text: str = ""
    is_comment: bool = False

    @property
    def filled_width(self) -> int:
        """The width without the empty cells at the end."""
        last = next(filter(None, reversed(self.cells)), None)
        return 0 if last is None else len(self.cells) - self.cells[::-1].index(last)

    @property
    def next_line(self) -> int:
        """The line after the row, whose quoted cells may hold line breaks."""
        return self.line + self.text.count("\n") + 1

    def cell(self, column: int) -> str:
        """A cell, which is empty past the end of the row."""
        return self.cells[column] if column < len(self.cells) else ""


class Sample(NamedTuple):
    """The first rows of a file under one separator, and the comments among them."""

    separator: str
    rows: list[TableRow]
    comments: list[TableRow]

    @classmethod
    def of(cls, separator: str, rows: list[TableRow]) -> "Sample":
        """Sort the comments from the other rows."""
        comments = [row for row in rows if row.is_comment]
        return cls(separator, [row for row in rows if not row.is_comment], comments)


class RowBatch(NamedTuple):
    """Consecutive rows. If each is one plain line, `columns` holds them too, and is faster."""

    rows: Iterable[TableRow]
    columns: list[pa.Array] | None = None
    first_line: int = 0


class RowSource(Protocol):
    """A file that can be sampled, and then read once."""

    def samples(self) -> dict[str, Sample]:
        """The first rows under each separator that the file may have."""

    def batches(self, separator: str, start: int, width: int | None = None) -> Iterator[RowBatch]:
        """The rows from line `start` on, without blank ones. `width` asks for `columns`."""


class CellGrid:
    """The `RowSource` of a file that is already split into cells."""

    def __init__(self, rows: Iterable[list[str]], options: ReadOptions) -> None:
        self._unread = (
            TableRow(line, cells, text, options.is_comment(text))
            for line, cells in enumerate(rows, 1)
            if line > options.skip and any(cells)
            for text in ["\t".join(cells).replace("\n", " ")]
        )
        self._head = list(itertools.islice(self._unread, SAMPLE_ROWS))
        self._width = max((row.filled_width for row in self._head), default=0)

    def samples(self) -> dict[str, Sample]:
        """One sample, as if tabs separated the cells."""
        return {"\t": Sample.of("\t", list(map(self._padded, self._head)))}

    def batches(self, separator: str, start: int, width: int | None = None) -> Iterator[RowBatch]:
        """The rows from row `start` on."""
        rows = (row for row in itertools.chain(self._head, self._unread) if row.line >= start)
        for first in rows:
            batch = itertools.chain([first], itertools.islice(rows, _BATCH_ROWS))
            yield RowBatch(map(self._padded, batch))

    def _padded(self, row: TableRow) -> TableRow:
        """A workbook does not store the empty cells at the end of a row."""
        filled = row.cells[: row.filled_width]
        return row._replace(cells=filled + [""] * (self._width - len(filled)))


def read_rows(source: RowSource, separator: str, start: int) -> Iterator[TableRow]:
    """The rows from line `start` on, one by one."""
    for batch in source.batches(separator, start):
        yield from batch.rows


def usual_width(rows: list[TableRow]) -> int:
    """The commonest width among rows of two cells or more, or 0. Lower rows win a tie."""
    widths = Counter(row.filled_width for row in reversed(rows) if row.filled_width > 1)
    return widths.most_common(1)[0][0] if widths else 0


def check_comment(row: TableRow, options: ReadOptions) -> None:
    """Refuse a comment that is also a valid row, since `#tag` may be a name."""
    mark, after = row.text.lstrip()[0], row.text.lstrip()[1:2]
    # '# change' is surely a comment, but '% change' may be a name.
    stands_alone = after.isspace() and (mark == "#" or row.cells[0] == mark)
    if options.comment is None and after != mark and not stands_alone:
        raise MaskError(
            f"The row {show(row.cells)} on line {row.line} may be a comment or hold edges. Pass "
            f"comment={mark!r} to skip such lines, or comment=False to read them."
        )
