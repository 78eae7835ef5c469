"""Splits a regular block of lines into columns with NumPy, making no string for each cell.

`Dialect.split` defines how a line is read. A block that this module cannot read in just that way
is left to it.
"""

import functools
from dataclasses import dataclass

import numpy as np

from maskgrad.connections.files.rows import MOST_COLUMNS, WHITESPACE, Dialect

WORD_BYTES = 8
_MOST_WORDS = 32
_NEWLINE, _TAB = ord("\n"), ord("\t")


@dataclass(frozen=True)
class Cells:
    """One column of a block, as spans of its UTF-8 bytes, with their padding and quotes."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    quote: str | None

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: np.ndarray) -> "Cells":
        """Only these rows."""
        return Cells(self.data, self.starts[rows], self.lengths[rows], self.quote)

    def words(self) -> np.ndarray | None:
        """Each cell as a row of uint64, filled up with zeros; None if one is very long."""
        count = int(self.lengths.max()) // WORD_BYTES + 1
        if count > _MOST_WORDS:
            return None
        size = count * WORD_BYTES
        windows = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))
        words = windows[self.starts].view(np.uint64).reshape(-1, count)
        words &= _leading_bytes(size).take(self.lengths, axis=0)
        return words

    def strings(self) -> list[str]:
        """The cells without their quotes."""
        if (words := self.words()) is None:
            spans = zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True)
            joined = b"".join(self.data[start:end].tobytes() + b"\n" for start, end in spans)
        else:
            characters = words.view(np.uint8)
            characters[:, -1] = _NEWLINE
            joined = characters.tobytes().translate(None, b"\0")
        text = joined.decode("utf-8", "surrogatepass")
        cells = text.split("\n")
        cells.pop()
        if (quote := self.quote) and quote in text:
            return [c[1:-1].replace(quote * 2, quote) if quote in c else c for c in cells]
        return cells


def split_block(block: str, dialect: Dialect) -> list[Cells] | None:
    """The columns of a block whose every line is a row of the same width, and otherwise None."""
    if not dialect.separator.isascii():
        return None
    # The zeros let a window of words start at any cell.
    data = np.frombuffer(
        block.encode("utf-8", "surrogatepass") + bytes(_MOST_WORDS * WORD_BYTES), np.uint8
    )
    is_boundary = (data == ord(dialect.separator)) | (data == _NEWLINE)
    if dialect.separator == WHITESPACE:
        is_boundary |= data == _TAB
    quote = dialect.quote if dialect.quote and dialect.quote in block else None
    ends = _outside_quotes(data, is_boundary, ord(quote)) if quote else is_boundary.nonzero()[0]
    if ends is None:
        return None
    line_ends = ends[data[ends] == _NEWLINE]
    first_bytes = data[np.concatenate([[0], line_ends[:-1] + 1])].tobytes()
    if dialect.has_blank_or_comment(block, first_bytes):
        return None
    starts = np.concatenate([[0], ends[:-1] + 1])
    if dialect.separator == WHITESPACE and not (filled := starts < ends).all():
        starts, ends = starts[filled], ends[filled]
    width, extra = divmod(len(ends), len(line_ends))
    if extra or width > MOST_COLUMNS or (ends[width - 1 :: width] > line_ends).any():
        return None
    if (starts[width::width] <= line_ends[:-1]).any():
        return None
    lengths = ends - starts
    return [Cells(data, starts[i::width], lengths[i::width], quote) for i in range(width)]


def _outside_quotes(data: np.ndarray, is_boundary: np.ndarray, quote: int) -> np.ndarray | None:
    """The boundaries that end cells, if quotes only enclose whole cells within a line."""
    is_mark = is_boundary | (data == quote)
    marks = is_mark.nonzero()[0]
    characters = data[marks]
    is_quote = characters == quote
    inside = np.logical_xor.accumulate(is_quote)
    if (inside & (characters == _NEWLINE)).any():
        return None
    # A doubled quote counts as closing the cell and opening it again.
    quotes = marks[is_quote]
    opening, closing = quotes[::2], quotes[1::2]
    if not ((is_mark[opening - 1] | (opening == 0)).all() and is_mark[closing + 1].all()):
        return None
    return marks[~(inside | is_quote)]


@functools.cache
def _leading_bytes(size: int) -> np.ndarray:
    """Row `n` is a mask of words that keeps the first `n` of `size` bytes."""
    return (np.tri(size, k=-1, dtype=np.uint8) * np.uint8(0xFF)).view(np.uint64)
