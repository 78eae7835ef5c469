"""Readers of edge files."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from maskgrad.errors import MaskError
from maskgrad.layers.connections.axis import show
from maskgrad.layers.connections.edge_list import EdgeList
from maskgrad.layers.connections.files.gmt import read_gmt
from maskgrad.layers.connections.files.matrix_market import BANNER, read_matrix_market
from maskgrad.layers.connections.files.options import Options
from maskgrad.layers.connections.files.table import read_table
from maskgrad.layers.connections.files.text import Text

__all__ = ["Options", "read_edges"]

_READERS: dict[str, Callable[[Text, Options], EdgeList]] = {
    "table": read_table,
    "gmt": read_gmt,
    "mtx": read_matrix_market,
}


def read_edges(path: str | os.PathLike[str], options: Options) -> EdgeList:
    if not isinstance(path, (str, os.PathLike)):
        raise MaskError(f"path is {show(path)}; expected a file's path, as a string or a Path.")
    path = Path(path)
    try:
        with closing(Text(path, options)) as text:
            return _READERS[options.format or _format_of(path, text)](text, options)
    except MaskError as error:
        raise MaskError(f"{path}: {error}") from None


def _format_of(path: Path, text: Text) -> str:
    if any(line.lstrip().lower().startswith(BANNER) for _, line in text.head()[:5]):
        return "mtx"
    # Browsers and editors add endings of their own, as in sets.gmt.txt.
    endings = [ending.lower() for ending in path.suffixes if ending.lower() not in (".gz", ".txt")]
    return endings[-1][1:] if endings and endings[-1] in (".gmt", ".mtx") else "table"
