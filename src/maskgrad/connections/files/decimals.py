"""Decides whether a column's numbers have a decimal point or a comma. PyArrow converts them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskgrad.connections.edges import show
from maskgrad.errors import MaskError

_MINUS = "\u2212"
# What may group thousands, under each decimal mark.
_GROUPING = {mark: f"[{other} \xa0\u202f\u2009'\u2019]" for mark, other in (".,", ",.")}
_NUMBER = {
    mark: f"^[-+{_MINUS}]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)(?:[{mark}][0-9]*)?"
    f"|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?$"
    for mark, group in _GROUPING.items()
}
_ANY_NUMBER = re.compile("|".join(_NUMBER.values()))
_MISSING = ("", "na", "n/a", "nan", "null", "none", "inf", "-inf", "#n/a", "-")
_REMEDY = (
    "Mend the line, choose another column with values=, or pass values=False to read the edges "
    "alone."
)


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return bool(_ANY_NUMBER.match(cell))


def is_number_or_missing(cell: str) -> bool:
    """Whether the cell is a number, or stands for one as `NA` does."""
    return cell.lower() in _MISSING or is_number(cell)


def is_truth_value(cell: str) -> bool:
    """Whether the cell is TRUE or FALSE, in any case."""
    return cell.lower() in ("true", "false")


class NumberParser:
    """Converts the batches of a column, which must all have the same decimal mark.

    A cell such as `1,250` fits both marks. It is read with its own mark as the decimal one, and
    `check_decimal_mark` raises unless the rest of the column confirms that.
    """

    def __init__(self, decimal: str | None, separator: str, remedy: str = _REMEDY) -> None:
        self._decimal, self._separator, self._remedy = decimal, separator, remedy
        # For each mark, the line and text of the first cell that fits it alone, and of the first
        # that holds it but fits both.
        self._certain: dict[str, tuple[int, str]] = {}
        self._doubtful: dict[str, tuple[int, str]] = {}
        self._has_integers = False

    def parse(self, cells: pa.Array, lines: Sequence[int]) -> np.ndarray:
        """Convert the next cells to finite float64."""
        values = self._parse_plain(cells)
        if values is None:
            values = self._parse_formatted(pc.utf8_trim_whitespace(cells), lines)
        if not (finite := np.isfinite(values)).all():
            index = int(finite.argmin())
            written = f" written with decimal={self._decimal!r}" if self._decimal else ""
            raise MaskError(
                f"On line {lines[index]}, the value is {show(cells[index].as_py().strip())}; "
                f"expected a finite number{written}. {self._remedy}"
            )
        return values

    def check_decimal_mark(self) -> None:
        """After the last batch, raise if the decimal mark is still in doubt."""
        seen = {**self._doubtful, **self._certain}
        if len(seen) == 2:
            (line, cell), (other_line, other) = sorted(seen.values())
            raise MaskError(
                f"The value {show(cell)} on line {line} and the value {show(other)} on line "
                f"{other_line} may not have the same decimal mark. Pass decimal='.' or decimal=','."
            )
        # Countries that separate cells by semicolons group thousands by points: 980 and 1.250.
        point_in_doubt = self._separator == ";" and self._has_integers
        for mark, (line, cell) in self._doubtful.items():
            if mark not in self._certain and (mark == "," or point_in_doubt):
                point, comma = (_convert(pa.array([cell]), mark)[0] for mark in ".,")
                raise MaskError(
                    f"On line {line}, the value {show(cell)} may be {point:g} or {comma:g}. Pass "
                    "decimal='.' for the first, or decimal=',' for the second."
                )

    def _parse_plain(self, cells: pa.Array) -> np.ndarray | None:
        """The quick way, for cells that hold no grouping and no mark but the known one."""
        mark = self._decimal or next(iter(self._certain), None)
        if mark != "." and pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        try:
            pointed = pc.replace_substring(cells, ",", ".") if mark == "," else cells
            values = pc.ascii_trim_whitespace(pointed).cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            return None
        self._has_integers |= mark is None
        return values

    def _parse_formatted(self, cells: pa.Array, lines: Sequence[int]) -> np.ndarray:
        """Note which mark each cell shows, and convert it. What is no number becomes NaN."""
        point, comma = (_matches(cells, _NUMBER[mark]) for mark in ".,")
        if self._decimal:
            chosen = {self._decimal: point if self._decimal == "." else comma}
        else:
            both, has_point, has_comma = point & comma, _matches(cells, r"\."), _matches(cells, ",")
            for seen, mark, where in (
                (self._certain, ".", point & ~comma),
                (self._certain, ",", comma & ~point),
                (self._doubtful, ".", both & has_point),
                (self._doubtful, ",", both & has_comma),
            ):
                for index in np.flatnonzero(where)[:1].tolist():
                    seen.setdefault(mark, (lines[index], cells[index].as_py()))
            self._has_integers |= bool((both & ~has_point & ~has_comma).any())
            is_comma = comma & (has_comma | ~point)
            chosen = {".": point & ~is_comma, ",": is_comma}
        values = np.full(len(cells), np.nan)
        for mark, where in chosen.items():
            values[where] = _convert(cells.filter(where), mark)
        return values


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _convert(cells: pa.Array, mark: str) -> np.ndarray:
    cells = pc.replace_substring_regex(cells, rf"^\+|{_GROUPING[mark]}", "")
    cells = pc.replace_substring(pc.replace_substring(cells, _MINUS, "-"), ",", ".")
    return cells.cast(pa.float64()).to_numpy()
