"""A plain or gzipped file as blocks of whole lines, within the limits on its size."""

import gzip
import io
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from maskgrad.connections.files.decoding import Decoder
from maskgrad.connections.files.options import ReadOptions
from maskgrad.errors import MaskError

# Large enough to spread the cost of NumPy's calls, and small enough to stay in the cache.
CHUNK_BYTES = 1 << 18
HEAD_LINES = 200
_HEAD_CHARACTERS = 1 << 20
# A file that runs past this is measured before more of it is held in memory.
SURVEY_AFTER_BYTES = 1 << 23
# Room for titles, comments and blank lines, when lines are counted in place of edges.
_SPARE_LINES = 100_000
LINES, MEMBERS, CELLS = "lines", "members of sets", "cells"

_GZIP = b"\x1f\x8b"
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"PAR1\x15": "a Parquet file",
    _GZIP: "gzipped twice",
}

Line = tuple[int, str]


class TextFile:
    """Iterates over `(number of the first line, block)`. Each line of a block ends in `\\n`."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._options = options
        self._unread = self._read_blocks()
        self._held: deque[Line] = deque()
        # What the survey counts in place of edges. A reader may set it to another kind.
        self.counted = LINES
        self.skip_to(options.skip + 1)

    def __iter__(self) -> Iterator[Line]:
        return self

    def __next__(self) -> Line:
        return self._held.popleft() if self._held else next(self._unread)

    def close(self) -> None:
        """Close the file."""
        self._unread.close()

    def put_back(self, number: int, block: str) -> None:
        """Have `block`, which starts on line `number`, be read next."""
        if block:
            self._held.appendleft((number, block))

    def head(self) -> list[Line]:
        """The next lines that are not blank, without consuming them: enough to see the layout."""
        blocks, lines = [], []
        rows = size = 0
        for first, block in self:
            blocks.append((first, block))
            size += len(block)
            for number, line in enumerate(block.split("\n"), first):
                if rows == HEAD_LINES:
                    break
                if line.strip():
                    lines.append((number, line))
                    rows += line[0] not in ("#", "%", self._options.comment)
            if rows == HEAD_LINES or size > _HEAD_CHARACTERS:
                break
        self._held.extendleft(reversed(blocks))
        return lines

    def skip_to(self, number: int) -> None:
        """Drop the lines above line `number`."""
        for first, block in self:
            if first + block.count("\n") > number:
                dropped = max(number - first, 0)
                self.put_back(first + dropped, block.split("\n", dropped)[-1])
                return

    def _read_blocks(self) -> Generator[Line, None, None]:
        limit = self._options.max_line_length
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        decoder = None
        number, size = 1, 0
        # The pieces of the line that no chunk has finished yet.
        pieces: list[str] = []
        length = 0
        with closing(self._read_chunks()) as chunks:
            for chunk in chunks:
                if size <= SURVEY_AFTER_BYTES < size + len(chunk):
                    self._survey()
                size += len(chunk)
                decoder = decoder or Decoder(_checked_start(chunk), self._options.encoding)
                text = line_ends.decode(decoder.decode(chunk, number), not chunk)
                # Files that were joined end to end have byte-order marks in the middle too.
                text = text.replace("\ufeff", "")
                if not chunk and (length or text) and not text.endswith("\n"):
                    text += "\n"
                if length + len(text) > limit:
                    _check_lengths(text, length, number, limit)
                whole, line_end, rest = text.rpartition("\n")
                if line_end:
                    block = "".join([*pieces, whole, line_end])
                    pieces, length = [], 0
                    if not block.isspace():
                        yield number, block
                    number += _count_bytes(block.encode("utf-8", "replace"), "\n")
                pieces.append(rest)
                length += len(rest)

    def _read_chunks(self) -> Generator[bytes, None, None]:
        """The unpacked bytes, and then `b""`."""
        with open(self._path, "rb") as file:
            packed = file.peek(2).startswith(_GZIP)
            if not packed:
                self._check_size(self._path.stat().st_size)
            size = 0
            try:
                with gzip.GzipFile(fileobj=file) if packed else file as stream:
                    while chunk := stream.read(CHUNK_BYTES):
                        size += len(chunk)
                        self._check_size(size)
                        yield chunk
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise MaskError(
                    f"The gzip data is damaged or cut short ({error}). Download or pack the "
                    "file again."
                ) from None
        yield b""

    def _survey(self) -> None:
        """Run through the whole file without parsing it, to refuse a huge one at little cost."""
        if not self._path.is_file():
            return  # A pipe can be read only once.
        count, limit = 0, self._options.max_edges
        with closing(self._read_chunks()) as chunks:
            for chunk in chunks:
                if self.counted == CELLS:
                    continue  # Only parsing tells the edges of a matrix from its zeros.
                lines = _count_bytes(chunk, "\n") or _count_bytes(chunk, "\r")
                count += lines if self.counted == LINES else _count_filled_tabs(chunk) - 2 * lines
                if count > limit + _SPARE_LINES + self._options.skip:
                    raise MaskError(
                        f"There are more {self.counted} than max_edges={limit:,}. Raise max_edges "
                        "to read the file."
                    )

    def _check_size(self, size: int) -> None:
        if size > self._options.max_bytes:
            raise MaskError(
                f"The text takes more than max_bytes={self._options.max_bytes:,} bytes. Raise "
                "max_bytes to read the file."
            )


def _count_bytes(data: bytes, character: str) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _count_filled_tabs(data: bytes) -> int:
    """The tabs that text follows. On a line of GMT, all but two at most start a member."""
    array = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero((array[:-1] == ord("\t")) & (array[1:] > ord(" "))))


def _checked_start(start: bytes) -> bytes:
    for magic, kind in _OTHER_CONTAINERS.items():
        if start.startswith(magic):
            raise MaskError(
                f"The file is {kind}; expected text, plain or gzipped. Unpack it or save it as "
                "CSV, or load it with pandas and use Connections.from_dataframe or from_matrix."
            )
    return start


def _check_lengths(text: str, carried: int, first: int, limit: int) -> None:
    for number, line in enumerate(text.split("\n"), first):
        if carried + len(line) > limit:
            raise MaskError(
                f"There are more than max_line_length={limit:,} characters on line {number}. "
                "Raise max_line_length to read the file."
            )
        carried = 0
