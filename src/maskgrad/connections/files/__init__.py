"""Readers of edge files.

Libraries unpack a file, split it into cells and convert its numbers. The code here decides what
the cells mean: where the table starts, which columns hold the edges, and list or matrix. It loads
PyArrow, so it is imported only when a file is read.
"""

import os
from pathlib import Path, PurePath

from maskgrad.connections.edges import EdgeList, show
from maskgrad.connections.files.containers import FileContent, open_content
from maskgrad.connections.files.gmt import count_members, read_gmt
from maskgrad.connections.files.lookalikes import check_is_data
from maskgrad.connections.files.matrix import read_matrix
from maskgrad.connections.files.matrix_market import has_banner, read_matrix_market
from maskgrad.connections.files.networkx_rows import has_networkx_rows, read_networkx_rows
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.parquet import read_parquet
from maskgrad.connections.files.rows import RowSource
from maskgrad.connections.files.table import read_table
from maskgrad.connections.files.text import TextFile, count_lines
from maskgrad.connections.files.workbook import open_sheet
from maskgrad.errors import MaskError

__all__ = ["ReadOptions", "read_edges"]


def read_edges(path: str | os.PathLike[str], options: ReadOptions) -> EdgeList:
    """Read a file of any format. Every error starts with its path."""
    if not isinstance(path, (str, os.PathLike)):
        raise MaskError(f"path is {show(path)}; expected a file's path, as a string or a Path.")
    try:
        with open_content(Path(path), options) as content:
            if content.kind == "text":
                return _read_text(content, options)
            if options.format == "mtx":
                raise MaskError("format='mtx' reads text, which this is not. Leave format= out.")
            if content.kind == "parquet":
                return read_parquet(content.stream, options)
            with open_sheet(content.stream, options) as sheet:
                return _read_rows(sheet, options.format, options)
    except MaskError as error:
        raise MaskError(f"{path}: {error}") from None


def _read_text(content: FileContent, options: ReadOptions) -> EdgeList:
    text = TextFile(content.stream, options)
    check_is_data(text.head)
    format = options.format or ("mtx" if has_banner(text.head) else _format_of(content.name))
    # Only reading a matrix tells its edges from its zeros.
    counter = {"gmt": count_members, "table": None if options.rows else count_lines}.get(format)
    content.check_limits(counter, options)
    if format == "mtx":
        return read_matrix_market(text, options)
    if format == "table" and not options.rows and has_networkx_rows(text.head, options):
        return read_networkx_rows(text, options)
    return _read_rows(text, format, options)


def _read_rows(source: RowSource, format: str | None, options: ReadOptions) -> EdgeList:
    reader = read_gmt if format == "gmt" else read_matrix if options.rows else read_table
    return reader(source, options)


def _format_of(name: str) -> str:
    # Browsers and editors add endings of their own, as in sets.gmt.txt.
    added = (".gz", ".bz2", ".xz", ".txt")
    endings = [ending for ending in PurePath(name.lower()).suffixes if ending not in added]
    return endings[-1][1:] if endings and endings[-1] in (".gmt", ".mtx") else "table"
