"""Readers of edge files."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from maskgrad.connections.edges import EdgeList, show
from maskgrad.connections.files.gmt import read_gmt
from maskgrad.connections.files.lookalikes import check_is_data
from maskgrad.connections.files.matrix import read_matrix
from maskgrad.connections.files.matrix_market import BANNER, read_matrix_market
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.table import read_table
from maskgrad.connections.files.text import Line, TextFile
from maskgrad.errors import MaskError

__all__ = ["ReadOptions", "read_edges"]

_READERS: dict[str, Callable[[TextFile, ReadOptions], EdgeList]] = {
    "table": read_table,
    "gmt": read_gmt,
    "mtx": read_matrix_market,
}


def read_edges(path: str | os.PathLike[str], options: ReadOptions) -> EdgeList:
    """Read a file of any format. Every error starts with its path."""
    if not isinstance(path, (str, os.PathLike)):
        raise MaskError(f"path is {show(path)}; expected a file's path, as a string or a Path.")
    path = Path(path)
    try:
        with closing(TextFile(path, options)) as text:
            head = text.head()
            check_is_data(head)
            format = options.format or _format_of(path, head)
            is_matrix = format == "table" and options.rows is not None
            return (read_matrix if is_matrix else _READERS[format])(text, options)
    except MaskError as error:
        raise MaskError(f"{path}: {error}") from None


def _format_of(path: Path, head: list[Line]) -> str:
    if any(BANNER.match(line.lstrip()) for _, line in head[:5]):
        return "mtx"
    # Browsers and editors add endings of their own, as in sets.gmt.txt.
    endings = [ending.lower() for ending in path.suffixes if ending.lower() not in (".gz", ".txt")]
    return endings[-1][1:] if endings and endings[-1] in (".gmt", ".mtx") else "table"
