"""Lines to cells: separators, padding, quotes and comments."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from maskgrad.connections.edges import show
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.text import Line, TextFile
from maskgrad.errors import MaskError, warn

WHITESPACE = " "
# As many as a spreadsheet has.
MOST_COLUMNS = 16_384
_USUAL_COMMENT_MARKS = "#%"
_CODE_FENCE = "```"
_QUOTE_REMEDY = "Mend the quotes, or pass quote=None if they are part of the names."


class TableRow(NamedTuple):
    """The stripped cells of a row, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled_width(self) -> int:
        """The width without the empty cells at the end."""
        last = next(filter(None, reversed(self.cells)), None)
        return 0 if last is None else len(self.cells) - self.cells[::-1].index(last)

    def cell(self, column: int) -> str:
        """A cell, which is empty past the end of the row."""
        return self.cells[column] if column < len(self.cells) else ""


class Dialect:
    """Splits the lines of one file.

    The `csv` module would not do: it either refuses padding after a closing quote or accepts an
    unclosed one, and its limit on the size of a cell is global.
    """

    def __init__(self, separator: str, options: ReadOptions) -> None:
        self.separator = separator
        self.quote = options.quote
        self._limit = options.max_line_length
        self._marks = _USUAL_COMMENT_MARKS if options.comment is None else options.comment or ""
        quote = re.escape(options.quote or '"')
        if separator == WHITESPACE:
            self._padding, self._end = r"[ \t]*", re.compile(r"[ \t]*$|([ \t]+)")
            self._plain = re.compile(r"[^ \t]*")
        else:
            self._padding = " *" if separator == "\t" else r"[ \t]*"
            self._end = re.compile(f"{self._padding}(?:$|({re.escape(separator)}))")
            self._plain = re.compile(f"[^{re.escape(separator)}]*")
        self._opening = re.compile(self._padding + quote)
        self._closing = re.compile(f"[^{quote}]*(?:{quote * 2}[^{quote}]*)*{quote}(?!{quote})")
        self._doubtful_starts = f"\n \t\xa0{separator}{self._marks}{options.quote or ''}".encode()
        filler = re.escape(f" \t\xa0{separator}") + quote
        self._not_a_row = re.compile(f"\n[{filler}]*[\n{re.escape(self._marks)}]")

    def is_comment(self, line: str) -> bool:
        """Whether the line starts with a comment mark or a Markdown code fence."""
        return line.lstrip().startswith((*self._marks, _CODE_FENCE))

    def has_blank_or_comment(self, block: str, first_bytes: bytes) -> bool:
        """`first_bytes` holds the first byte of each line, which mostly spares the search."""
        if len(first_bytes.translate(None, self._doubtful_starts)) == len(first_bytes):
            return False
        return bool(self._not_a_row.search("\n" + block))

    def split(self, line: Line, following: Iterator[Line]) -> tuple[TableRow, list[str]]:
        """The stripped cells, and the lines they span: a quoted cell runs on into `following`."""
        number, text = line
        if not self.quote or self.quote not in text:
            return TableRow(number, [cell.strip() for cell in self._split_plain(text)]), [text]
        cells, spanned = [], [text]
        position = size = 0
        if self.separator == WHITESPACE:
            text = text.lstrip(" \t")
        while True:
            if opening := self._opening.match(text, position):
                pieces, position = [], opening.end()
                while not (closing := self._closing.match(text, position)):
                    pieces.append(text[position:])
                    size += len(text) + 1
                    further = next(following, None) if size <= self._limit else None
                    if further is None:
                        raise self._unclosed(number, size)
                    text, position = further[1], 0
                    spanned.append(text)
                cell = "\n".join([*pieces, closing[0][:-1]]).replace(self.quote * 2, self.quote)
                position = closing.end()
            else:
                cell = self._plain.match(text, position)[0]  # type: ignore[index]
                position += len(cell)
            cells.append(cell.strip())
            end = self._end.match(text, position)
            if end is None:
                raise MaskError(
                    f"On line {number}, the quoted cell {show(cell)} is followed by "
                    f"{show(text[position:])}; expected a separator. {_QUOTE_REMEDY}"
                )
            if end[1] is None:
                return TableRow(number, cells), spanned
            position = end.end()

    def rows(self, first: int, block: str, text: TextFile) -> Iterator[tuple[TableRow, str | None]]:
        """Each row that starts in `block` and is not blank, with its line if that is a comment."""
        lines = deque(_numbered(first, block))
        end = first + len(lines)
        following = _drained(lines, text)
        while lines and lines[0][0] < end:
            line = lines.popleft()
            if self.is_comment(line[1]):
                yield self.split_leniently(line), line[1]
                continue
            row, spanned = self.split(line, following)
            if len(spanned) > 1:
                self._warn_of_swallowed_rows(row, spanned)
            if any(row.cells):
                yield row, None
        if lines:
            # A quoted cell ran on into a later block, whose other lines are still to be read.
            text.put_back(lines[0][0], "".join(f"{line}\n" for _, line in lines))

    def split_leniently(self, line: Line) -> TableRow:
        """For comments and titles, whose quotes need not pair up."""
        try:
            return self.split(line, iter(()))[0]
        except MaskError:
            return TableRow(line[0], [line[1].strip()])

    def _split_plain(self, text: str) -> list[str]:
        if self.separator != WHITESPACE:
            return text.split(self.separator)
        return list(filter(None, text.replace("\t", " ").split(" ")))

    def _unclosed(self, number: int, size: int) -> MaskError:
        within = f" within max_line_length={self._limit:,} characters" * (size > self._limit)
        return MaskError(f"A quote on line {number} is not closed{within}. {_QUOTE_REMEDY}")

    def _warn_of_swallowed_rows(self, row: TableRow, spanned: list[str]) -> None:
        """Two ditto marks or inch signs pair up as quotes, and hide the rows between them."""
        if all(len(self._split_plain(line)) == len(row.cells) for line in spanned):
            warn(
                f"A quote on line {row.line} joins {len(spanned)} lines into one row, though each "
                f"could be a row of its own. {_QUOTE_REMEDY}"
            )


def check_comment(row: TableRow, comment: str, options: ReadOptions) -> None:
    """Refuse a comment that would also be a valid row: `#tag` may be a name."""
    mark, after = comment.lstrip()[0], comment.lstrip()[1:2]
    # '% change' is a likelier name than '# change'.
    set_off = after.isspace() and (mark == "#" or row.cells[0] == mark)
    if options.comment is None and after != mark and not set_off:
        raise MaskError(
            f"The row {show(row.cells)} on line {row.line} may be a comment or hold edges. Pass "
            f"comment={mark!r} to skip such lines, or comment=False to read them."
        )


def _numbered(first: int, block: str) -> Iterator[Line]:
    return enumerate(block.split("\n")[:-1], first)


def _drained(lines: deque[Line], text: TextFile) -> Iterator[Line]:
    """Take from `lines`, and refill them from `text` whenever they run out."""
    while True:
        if not lines:
            if (block := next(text, None)) is None:
                return
            lines.extend(_numbered(*block))
        yield lines.popleft()
