"""A sheet of an Excel workbook as rows of text, read by openpyxl."""

import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import SAMPLE_ROWS, CellGrid
from maskgrad.errors import MaskError

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell


@contextmanager
def open_sheet(stream: io.BufferedReader, options: ReadOptions) -> Iterator[CellGrid]:
    """Open the sheet that `sheet=` names, or else the only visible one that holds a table."""
    with zipfile.ZipFile(stream) as archive:
        options.check_byte_count(sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings():
        # openpyxl warns of styles and extensions that it would lose if it saved the workbook.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        book = _load(stream, data_only=False)
        names = [sheet.title for sheet in book.worksheets]
        if options.sheet is None and len(names) > 1:
            names = [name for name in names if _holds_table(book, name)] or names
        yield CellGrid(_rows(book, options.choose_sheet(names), stream), options)


def _load(stream: io.BufferedReader, *, data_only: bool) -> "Workbook":
    try:
        import openpyxl
    except ImportError:
        raise ImportError("Workbooks need openpyxl: pip install 'maskgrad[excel]'") from None
    with _reporting_damage():
        return openpyxl.load_workbook(stream, read_only=True, data_only=data_only)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (LookupError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise MaskError(
            f"The file is no Excel workbook, or a damaged one ({error}). Save it as .xlsx or CSV."
        ) from None


def _cells(book: "Workbook", name: str) -> Iterator[tuple["ReadOnlyCell", ...]]:
    sheet = book[name]
    # Some programs declare too small a size, and openpyxl would stop there.
    sheet.reset_dimensions()
    with _reporting_damage():
        yield from sheet.iter_rows()


def _holds_table(book: "Workbook", name: str) -> bool:
    rows = itertools.islice(_cells(book, name), SAMPLE_ROWS)
    is_visible = book[name].sheet_state == "visible"
    return is_visible and any(sum(cell.value is not None for cell in row) > 1 for row in rows)


def _rows(book: "Workbook", name: str, stream: io.BufferedReader) -> Iterator[list[str]]:
    """A formula gives its saved result. One without gives its text, so as not to pass for blank."""
    results = None
    for index, cells in enumerate(_cells(book, name)):
        if results is None and any(cell.data_type == "f" for cell in cells):
            results = itertools.islice(_cells(_load(stream, data_only=True), name), index, None)
        if results is not None:
            cells = tuple(
                cell if result.value is None and result.data_type == "n" else result
                for cell, result in zip(cells, next(results), strict=True)
            )
        yield list(map(_text_of, cells))


def _text_of(cell: "ReadOnlyCell") -> str:
    value = cell.value
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 1e15):
        # The format 000 shows the number 7 as 007.
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(digits)
    return "" if value is None else str(value).strip()
