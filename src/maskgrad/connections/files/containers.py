"""Opens a file, unpacks it if it is compressed, and enforces the limits on its size."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, cast

from maskgrad.connections.edges import show
from maskgrad.connections.files.options import ReadOptions
from maskgrad.errors import MaskError

_ZIP = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]] = {
    rb"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    rb"BZh\d1AY": bz2.BZ2File,
    rb"\xfd7zXZ": lzma.LZMAFile,
}
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old .xls format, or one with a password",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\x1f\x8b": "gzipped twice",
}
# Folders, what macOS adds to an archive, and the notes that come with a download.
_NOT_A_TABLE = re.compile(r"/$|^__MACOSX/|(?:^|/)(?:\.|readme|licen[cs]e)[^/]*$", re.IGNORECASE)
_CHUNK_BYTES = 1 << 20
# Room for titles, comments and blank lines, which a quick count takes for edges.
_SPARE_LINES = 100_000


class FileContent(NamedTuple):
    """The unpacked bytes of a file. In a zip archive, `name` is that of the table."""

    path: Path
    name: str
    kind: Literal["text", "workbook", "parquet"]
    stream: io.BufferedReader
    is_packed: bool

    def check_limits(self, count: Callable[[bytes], int] | None, options: ReadOptions) -> None:
        """Refuse text past a limit without parsing it. `count` estimates a chunk's edges."""
        is_small = not self.is_packed and self.path.stat().st_size <= 2 * options.max_edges
        if is_small or not self.path.is_file():  # A pipe can be read only once.
            return
        size = edges = 0
        with open_content(self.path, options) as content:
            while chunk := content.stream.read(_CHUNK_BYTES):
                size += len(chunk)
                edges += count(chunk) if count else 0
                options.check_byte_count(size)
                options.check_edge_count(edges - _SPARE_LINES - options.skip)


@contextmanager
def open_content(path: Path, options: ReadOptions) -> Iterator[FileContent]:
    """Open a file by what its first bytes say that it is, since endings are often wrong."""
    with ExitStack() as stack:
        stream = file = stack.enter_context(open(path, "rb"))
        options.check_byte_count(path.stat().st_size * (not _decompressor(file)))
        name, sheet_is_used = path.name, False
        try:
            if file.peek().startswith(_ZIP):
                archive = stack.enter_context(zipfile.ZipFile(file))
                if not _is_workbook(archive):
                    member, sheet_is_used = _choose_member(archive, options)
                    name, stream = member.filename, _buffered(archive.open(member), stack)
                else:
                    file.seek(0)
            if decompress := _decompressor(stream):
                stream = _buffered(decompress(stream), stack)
            kind = _kind_of(stream.peek())
            if options.sheet is not None and kind != "workbook" and not sheet_is_used:
                raise MaskError(
                    f"sheet={show(options.sheet)} chooses among the tables of a workbook or a zip "
                    "archive, but this file has one. Leave sheet= out."
                )
            yield FileContent(path, name, kind, stream, stream is not file)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            # Decompressors raise OSError without a number. Those with one come from the system.
            if getattr(error, "errno", None):
                raise
            raise MaskError(
                f"The gzip, zip, Excel or other packed data is damaged or cut short ({error}). "
                "Download or save the file again."
            ) from None


def _buffered(stream: object, stack: ExitStack) -> io.BufferedReader:
    return stack.enter_context(io.BufferedReader(cast(io.RawIOBase, stream)))


def _decompressor(
    stream: io.BufferedReader,
) -> Callable[[io.BufferedReader], io.BufferedIOBase] | None:
    start = stream.peek()
    return next(
        (opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None
    )


def _kind_of(start: bytes) -> Literal["text", "workbook", "parquet"]:
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise MaskError(f"The file is {kind}. Unpack it, or save it as .xlsx or CSV.")
    # PAR1 alone is also the name of a gene.
    is_parquet = start.startswith(b"PAR1\x15")
    return "workbook" if start.startswith(_ZIP) else "parquet" if is_parquet else "text"


def _is_workbook(archive: zipfile.ZipFile) -> bool:
    return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def _choose_member(archive: zipfile.ZipFile, options: ReadOptions) -> tuple[zipfile.ZipInfo, bool]:
    """The archive's table, and whether `sheet=` chose it."""
    names = [name for name in archive.namelist() if not _NOT_A_TABLE.search(name)]
    is_chosen = len(names) != 1 or options.sheet in names
    member = archive.getinfo(options.choose_sheet(names) if is_chosen else names[0])
    options.check_byte_count(member.file_size)
    try:
        archive.open(member).close()
    except RuntimeError as error:  # A password, or a method of compression that Python lacks.
        raise MaskError(f"Cannot unpack {show(member.filename)} ({error}). Unzip it.") from None
    return member, is_chosen
