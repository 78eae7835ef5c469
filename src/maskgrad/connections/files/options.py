"""The arguments of `Connections.read`, checked before the file is opened."""

import functools
import numbers
from dataclasses import dataclass
from typing import Literal

from maskgrad.connections.edges import DUPLICATES, ColumnChoice, check_choice, check_rows, show
from maskgrad.errors import MaskError


@dataclass(frozen=True)
class ReadOptions:
    """See `Connections.read`. `choice` holds its `inputs`, `outputs` and `values`."""

    choice: ColumnChoice
    header: bool | None
    rows: str | None
    row_names: bool | None
    duplicates: str
    sheet: str | int | None
    format: str | None
    separator: str | None
    decimal: str | None
    encoding: str | None
    quote: str | None
    comment: str | Literal[False] | None
    skip: int
    max_edges: int
    max_bytes: int
    max_line_length: int

    def __post_init__(self) -> None:
        self.choice.check()
        check_choice("header", self.header, (None, True, False))
        check_choice("row_names", self.row_names, (None, True, False))
        if self.rows is not None or self.row_names is not None:
            self._check_matrix()
        check_choice("duplicates", self.duplicates, DUPLICATES)
        check_choice("format", self.format, (None, "table", "gmt", "mtx"))
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("quote", self.quote, ('"', "'", None))
        for argument in ("skip", "max_edges", "max_bytes", "max_line_length"):
            count = getattr(self, argument)
            if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 0:
                raise MaskError(f"{argument}={show(count)} is no count; pass an integer from 0.")
        if isinstance(self.sheet, bool) or not isinstance(self.sheet, (str, int, type(None))):
            raise MaskError(
                f"sheet={show(self.sheet)} is no sheet; pass a name, or a position counted from 0."
            )
        if self.separator is not None and not self._is_mark(self.separator, " \t"):
            raise MaskError(
                f"separator={show(self.separator)} is no separator; pass one character, such as "
                "',' or '\\t', or ' ' for any run of spaces and tabs."
            )
        if not (self.comment is None or self.comment is False or self._is_mark(self.comment)):
            raise MaskError(
                f"comment={show(self.comment)} is no comment mark; pass one character, such as "
                "'#', or False if the file has no comments."
            )
        if self.encoding is not None:
            self._check_encoding(self.encoding)

    @functools.cached_property
    def comment_marks(self) -> tuple[str, ...]:
        """What starts a comment line. A table that was copied from Markdown keeps its fences."""
        return (*("#%" if self.comment is None else self.comment or ""), "```")

    def is_comment(self, line: str) -> bool:
        """Whether a line starts with one of the `comment_marks`."""
        return line.lstrip().startswith(self.comment_marks)

    def choose_sheet(self, names: list[str]) -> str:
        """The table that `sheet` picks from those of a workbook or archive, or the only one."""
        if self.sheet is None and len(names) == 1:
            return names[0]
        for position, name in enumerate(names):
            if self.sheet in (name, position, position - len(names)):
                return name
        if not names:
            raise MaskError("The file holds no table. Export it again.")
        given = "" if self.sheet is None else f", but not sheet={show(self.sheet)}"
        raise MaskError(
            f"The file holds the tables {show(names)}{given}. Name the one to read, as in "
            f"sheet={show(names[0])}."
        )

    def check_edge_count(self, count: int) -> None:
        """Refuse more than `max_edges` edges."""
        if count > self.max_edges:
            raise MaskError(
                f"There are more than max_edges={self.max_edges:,} edges. Raise max_edges to read "
                "the file."
            )

    def check_byte_count(self, count: int) -> None:
        """Refuse more than `max_bytes` bytes."""
        if count > self.max_bytes:
            raise MaskError(
                f"The data takes more than max_bytes={self.max_bytes:,} bytes. Raise max_bytes to "
                "read the file."
            )

    def _check_matrix(self) -> None:
        check_rows(self.rows)
        inputs, outputs, values = self.choice
        if (inputs, outputs) != (None, None) or not (values is None or values is False):
            raise MaskError(
                f"rows={self.rows!r} reads a matrix, which has no columns to choose, but got "
                f"inputs={show(inputs)}, outputs={show(outputs)} and values={show(values)}. Leave "
                "them out, or leave rows= out if the file has one edge a row."
            )

    def _is_mark(self, mark: object, spaces: str = "") -> bool:
        if not isinstance(mark, str) or len(mark) != 1 or mark == self.quote:
            return False
        return mark in spaces or not mark.isspace()

    @staticmethod
    def _check_encoding(encoding: str) -> None:
        try:
            # Unlike `codecs.lookup`, this refuses codecs that are no text encodings, such as zlib.
            "a".encode(encoding)
        except (LookupError, TypeError, ValueError):
            raise MaskError(
                f"encoding={show(encoding)} is no text encoding; pass one such as 'utf-8', "
                "'cp1252' or 'mac-roman'."
            ) from None
