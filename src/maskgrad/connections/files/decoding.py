"""Bytes to text, in the encodings that editors and spreadsheets save."""

import codecs
import re

from maskgrad.connections.edges import show
from maskgrad.errors import MaskError

# The marks of UTF-32 come first, since one begins with a mark of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WINDOWS = "cp1252"
# Nearly any bytes decode as cp1252. These patterns show that they were meant otherwise: long runs
# of accents (Cyrillic, Greek, CJK), symbols or capitals inside words (Mac, DOS, Central European)
# and sequences of UTF-8.
_NOT_WESTERN = re.compile(
    r"""
    [^\x00-\x7f\xa0]{4}
    | [^\W\d_][\u201a\u201e\u2021\u02c6\u2030\u0192\u02dc\xa4-\xa6\xa8\xac\xaf\xb6\xb8]
    | [\u201a\u2021\u02c6\u2030\u0192\u02dc\xa3-\xa5\xb3\xb9][a-z]
    | [a-z][\u2020\u2022\u201c\u201d\u2039\u203a\xa7\xbc-\xbf][a-z]
    | [a-z][\u0152\u0160\u0178\u017d] | [A-Z][\u0152\u0160\u0178\u017d][a-z]
    | [\xc2\xc3][^\x00-\x7f\xc0-\xff]
    | (?<![A-Za-z])[\xc0-\xff]{3}(?![A-Za-z])
    """,
    re.VERBOSE,
)


class Decoder:
    """Decodes a file piece by piece, and settles on an encoding at the first byte past ASCII."""

    def __init__(self, start: bytes, encoding: str | None) -> None:
        known = encoding or _marked_encoding(start)
        self._encoding = known or "utf-8"
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        self._undecided = known is None
        self._guessed = False

    def decode(self, data: bytes, line: int) -> str:
        """`line` is the number of the line on which `data` starts. Empty data ends the file."""
        try:
            text = self._decoder.decode(data, not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            if self._undecided and before.isascii():
                self._undecided, self._guessed, self._encoding = False, True, _WINDOWS
                self._decoder = codecs.getincrementaldecoder(_WINDOWS)()
                return self.decode(error.object, line)
            found = error.object[error.start : error.end]
            raise self._refusal(before.decode(self._encoding, "ignore"), found, line) from None
        except UnicodeError:
            raise self._refusal("", data[:8], line) from None
        if not text.isascii():
            self._undecided = False
            if self._guessed and (odd := _NOT_WESTERN.search(text)):
                raise self._refusal(text[: odd.start()], odd[0].encode(_WINDOWS), line)
        if "\0" in text:
            raise MaskError(
                f"On line {line + _line_ends(text[: text.index(chr(0))])} there is a NUL "
                "character, so the file is damaged or is not text. If it is text in a wide "
                "encoding, pass that, such as encoding='utf-16-le'."
            )
        return text

    def _refusal(self, before: str, found: bytes, line: int) -> MaskError:
        tried = "UTF-8 or Western Windows" if self._guessed else self._encoding
        return MaskError(
            f"On line {line + _line_ends(before)}, the bytes {show(found)} do not read as {tried} "
            "text. Pass the file's encoding=, such as 'cp1252', 'cp1250', 'cp1251', 'mac-roman' "
            "or 'shift-jis', or save it as UTF-8."
        )


def _marked_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Mostly Latin text in UTF-16 has a zero for every other byte.
    start = start[:400]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")
