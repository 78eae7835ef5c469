"""Splits text into cells: whole blocks with PyArrow, and irregular rows with the `csv` module."""

import csv
import re
from collections import deque
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, TableRow
from maskgrad.errors import MaskError

Line = tuple[int, str]

_QUOTE_REMEDY = "Mend the quotes, or pass quote=None if they are part of the names."


class Splitter:
    """Splits the text of one file at one separator."""

    def __init__(self, separator: str, options: ReadOptions) -> None:
        self._separator, self._options = separator, options
        self._dialect = csv.reader(
            (),
            delimiter=separator,
            quotechar=options.quote,
            quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        ).dialect
        mark, quote = re.escape(separator), options.quote or '"'
        quoted = f"{quote}(?:[^{quote}\n]|{quote}{quote})*{quote}"
        padding = " *" if separator == "\t" else "[ \t]*"
        self._padded_quotes = re.compile(f"(?<![^{mark}]){padding}({quoted}){padding}(?![^{mark}])")
        self._quoted_or_tab = re.compile(f"(?<![^ \t])({quoted})|\t" if options.quote else "()\t")
        self._plainly_quoted = f"^(?:(?:{quoted}|[^{quote}{mark}\n]*)[{mark}\n])*$"

    def rows(
        self, lines: list[Line], following: Iterator[list[Line]], *, strict: bool = True
    ) -> Iterator[TableRow]:
        """The rows that are not blank. A quoted cell may run on into the `following` lines.

        Without `strict`, a line with faulty quotes becomes a row of one cell.
        """
        unread, used = deque(lines), list[Line]()

        def feed() -> Iterator[str]:
            while True:
                if not unread:
                    unread.extend(next(following, ()))
                if not unread:
                    return
                used.append(unread.popleft())
                yield self._without_padding(used[-1][1]) + "\n"

        while unread:
            number, text = unread[0]
            if not text:
                unread.popleft()
                continue
            if self._options.is_comment(text):
                yield self.split_line(unread.popleft())._replace(is_comment=True)
                continue
            used.clear()
            try:
                cells = list(map(str.strip, next(csv.reader(feed(), self._dialect))))
                if len(used) > 1:
                    self._check_no_rows_hidden(used, len(cells))
                    text = "\n".join(line for _, line in used)
            except csv.Error as error:
                if strict:
                    raise MaskError(
                        f"Cannot split the row on line {number} into cells: {error}. "
                        + _QUOTE_REMEDY
                    ) from None
                unread.extendleft(reversed(used[1:]))
                cells = [text.strip()]
            if any(cells):
                yield TableRow(number, cells, text)

    def split_line(self, line: Line) -> TableRow:
        """Split one line, such as a comment. One with faulty quotes stays a single cell."""
        number, text = line
        try:
            cells = next(csv.reader([self._without_padding(text)], self._dialect))
        except csv.Error:
            cells = [text]
        return TableRow(number, list(map(str.strip, cells)), text)

    def columns(self, data: bytes, count: int, width: int) -> list[pa.Array] | None:
        """Split `count` lines of `width` cells, unless PyArrow may read them unlike `rows`."""
        quote = self._options.quote
        has_quotes = quote is not None and quote.encode() in data
        if not self._separator.isascii() or self._has_comment(data):
            return None
        if self._separator == WHITESPACE:
            single_spaced = _single_spaced(data)
            if has_quotes and single_spaced != data:
                return None
            data = single_spaced
        # PyArrow accepts text before and after the quotes of a cell.
        if has_quotes and not pc.match_substring_regex(data, self._plainly_quoted).as_py():
            return None
        names = list(map(str, range(width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, column_names=names, block_size=len(data) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, quote_char=quote or False),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        # An empty line gives no row, and the rows below it would get the wrong line.
        return [column.combine_chunks() for column in table] if len(table) == count else None

    def _without_padding(self, text: str) -> str:
        """Remove the padding that `csv` does not know: tabs, and spaces after a closing quote."""
        if self._separator == WHITESPACE:
            return self._quoted_or_tab.sub(lambda match: match[1] or " ", text.strip(" \t"))
        has_quotes = self._options.quote and self._options.quote in text
        return self._padded_quotes.sub(r"\1", text) if has_quotes else text

    def _has_comment(self, data: bytes) -> bool:
        # Searching for one byte is far quicker than the pattern, and mostly settles it.
        marks = [mark for mark in self._options.comment_marks if mark.encode()[:1] in data]
        pattern = rf"(?m)^[\s\pZ]*(?:{'|'.join(map(re.escape, marks))})"
        return bool(marks) and pc.match_substring_regex(data.decode(), pattern).as_py()

    def _check_no_rows_hidden(self, lines: list[Line], width: int) -> None:
        """Two ditto marks pair up as quotes, which would hide the rows between them."""
        separator = None if self._separator == WHITESPACE else self._separator
        if all(len(text.split(separator)) == width for _, text in lines):
            raise csv.Error(f"a quote joins {len(lines)} lines, each of which could be a row")


def _single_spaced(data: bytes) -> bytes:
    data = data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"  ", b" ")
    return data.replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" ")
