"""A text file as blocks of whole lines, each of which knows its number."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import SAMPLE_ROWS, WHITESPACE, RowBatch, Sample, TableRow
from maskgrad.connections.files.splitting import Line, Splitter
from maskgrad.errors import MaskError

BLOCK_CHARACTERS = 1 << 20
_HEAD_BYTES = 1 << 21
_SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
_EXCEL_HINT = re.compile(r'"?sep=(.)"? *')


class TextBlock(NamedTuple):
    """`line_count` lines in UTF-8, each with its `\\n`."""

    first_line: int
    line_count: int
    data: bytes

    def lines(self) -> list[Line]:
        """Each line with its number."""
        return list(enumerate(self.data.decode().split("\n")[:-1], self.first_line))


class TextFile:
    """The `RowSource` of a text file. `head` holds its first lines, to work out the layout."""

    def __init__(self, stream: io.BufferedReader, options: ReadOptions) -> None:
        self._options = options
        self._separator = options.separator
        self._start = options.skip + 1
        self._unread = _read_blocks(stream, options)
        self.head: list[Line] = []
        self._read_head()
        filled = next((line for line in self.head if line[1].strip()), (0, ""))
        if hint := _EXCEL_HINT.fullmatch(filled[1]):
            self._separator, self._start = options.separator or hint[1], filled[0] + 1
            self.head = [line for line in self.head if line[0] >= self._start]

    def blocks(self, start: int = 0) -> Iterator[TextBlock]:
        """The text from line `start` on. It can be read once."""
        start = max(start, self._start)
        for block in self._unread:
            if (dropped := start - block.first_line) <= 0:
                yield block
            elif dropped < block.line_count:
                data = block.data.split(b"\n", dropped)[-1]
                yield TextBlock(start, block.line_count - dropped, data)

    def samples(self) -> dict[str, Sample]:
        """The head under each usual separator, or under the one that is known."""
        samples = {}
        for separator in [self._separator] if self._separator else _SEPARATORS:
            rows = Splitter(separator, self._options).rows(self.head, iter(()), strict=False)
            samples[separator] = Sample.of(separator, list(rows))
        return samples

    def batches(self, separator: str, start: int, width: int | None = None) -> Iterator[RowBatch]:
        """A batch for each block."""
        splitter, blocks = Splitter(separator, self._options), self.blocks(start)

        def rows(block: TextBlock) -> Iterator[TableRow]:
            yield from splitter.rows(block.lines(), map(TextBlock.lines, blocks))

        for block in blocks:
            columns = splitter.columns(block.data, block.line_count, width) if width else None
            yield RowBatch(rows(block), columns, block.first_line)

    def _read_head(self) -> None:
        held: list[TextBlock] = []
        rows = size = 0
        for block in self.blocks():
            held.append(block)
            size += len(block.data)
            for number, text in block.lines():
                # A blank line matters only inside quotes, so one of a run is enough.
                if text.strip() or (self.head and self.head[-1][1].strip()):
                    self.head.append((number, text))
                    rows += bool(text.strip()) and not self._options.is_comment(text)
                if rows == SAMPLE_ROWS:
                    break
            if rows == SAMPLE_ROWS or size > _HEAD_BYTES:
                break
        self._unread = itertools.chain(held, self._unread)


def count_lines(data: bytes) -> int:
    """Count line ends. NumPy does so several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) or data.count(b"\r")


def _read_blocks(stream: io.BufferedReader, options: ReadOptions) -> Iterator[TextBlock]:
    encoding, limit = options.encoding or "utf-8", options.max_line_length
    number, size = 1, 0
    # Invalid bytes become surrogates, which `encode` refuses below, where their line is known.
    with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
        try:
            while text := file.read(min(BLOCK_CHARACTERS, limit + 1)):
                last_line = text.rfind("\n") + 1
                if last_line < len(text):
                    text += file.readline(limit + 1)
                if len(text) - last_line - text.endswith("\n") > limit:
                    line = number + text.count("\n", 0, last_line)
                    raise MaskError(
                        f"There are more than max_line_length={limit:,} characters on line {line}. "
                        "Raise max_line_length to read the file."
                    )
                # Files that were joined end to end have byte-order marks in the middle too.
                data = text.replace("\ufeff", "").encode()
                size += len(data)
                options.check_byte_count(size)
                if (nul := data.find(b"\0")) >= 0:
                    raise _not_text(number + data.count(b"\n", 0, nul), "a NUL character", encoding)
                data += b"" if data.endswith(b"\n") else b"\n"
                yield (block := TextBlock(number, count_lines(data), data))
                number += block.line_count
        except UnicodeEncodeError as error:
            line = number + error.object.count("\n", 0, error.start)
            raise _not_text(line, "an invalid byte", encoding) from None
        except UnicodeError as error:
            raise _not_text(number, f"or further down, a fault ({error})", encoding) from None


def _not_text(line: int, found: str, encoding: str) -> MaskError:
    return MaskError(
        f"On line {line}, {found} shows that the file is damaged or not {encoding} text. Pass its "
        "encoding, such as encoding='cp1252' (Western Windows), 'cp1250' (Central European) or "
        "'utf-16' (Excel's Unicode Text), or save it as UTF-8."
    )
