"""A column of numbers, written with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence

import numpy as np

from maskgrad.connections.edges import show
from maskgrad.errors import MaskError

_OTHER_MARK = {".": ",", ",": "."}
_SPACES = r" \xa0\u202f\u2009'\u2019"
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?"
    )
    for mark, other in _OTHER_MARK.items()
}
_GROUPING = {mark: re.compile(f"[{other}{_SPACES}]") for mark, other in _OTHER_MARK.items()}
_MISSING = ("", "na", "n/a", "nan", "null", "none", "inf", "-inf", "#n/a", "-")
TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_REMEDY = (
    "Mend the line, choose another column with values=, or pass values=False to read the edges "
    "alone."
)

Sighting = tuple[int, str]


def readings(cell: str) -> dict[str, float]:
    """The value of a cell under each decimal mark that it fits."""
    cell = cell.strip().replace("\u2212", "-")
    return {
        mark: float(_GROUPING[mark].sub("", cell).replace(",", "."))
        for mark, form in _FORMS.items()
        if form.fullmatch(cell)
    }


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return bool(readings(cell))


def is_number_or_missing(cell: str) -> bool:
    """Whether the cell is a number, or stands for one as `NA` does."""
    return cell.lower() in _MISSING or is_number(cell)


class NumberColumn:
    """Parses batches of cells, and holds the whole column to one decimal mark.

    A cell such as `1,250` fits both marks. It is read with its own mark as the decimal one, and
    `finish` raises unless the rest of the column bears that out.
    """

    def __init__(self, decimal: str | None, separator: str, remedy: str = _REMEDY) -> None:
        self._remedy = remedy
        self._decimal = decimal
        self._separator = separator
        self._batches = [np.empty(0)]
        # The first cell that fits one mark alone, and the first that holds a mark but fits both.
        self._certain: dict[str, Sighting] = {}
        self._doubtful: dict[str, Sighting] = {}
        self._saw_bare_integer = False

    def add(self, cells: list[str], lines: Sequence[int]) -> None:
        """Parse the next cells of the column."""
        values = self._parse_plain(cells, lines)
        if values is None:
            values = np.array(list(map(self._parse, cells, lines)), np.float64)
        self._batches.append(values)

    def finish(self) -> np.ndarray:
        """All the values, unless the decimal mark is still in doubt."""
        seen = {**self._doubtful, **self._certain}
        if len(seen) == 2:
            (line, cell), (other_line, other) = sorted(seen.values())
            raise MaskError(
                f"The value {show(cell)} on line {line} and the value {show(other)} on line "
                f"{other_line} may not have the same decimal mark. Pass decimal='.' or decimal=','."
            )
        # Semicolons separate cells where a point groups thousands, as in 980 and 1.250.
        point_in_doubt = self._separator == ";" and self._saw_bare_integer
        for mark, (line, cell) in self._doubtful.items():
            if mark not in self._certain and (mark == "," or point_in_doubt):
                both = readings(cell)
                raise MaskError(
                    f"On line {line}, the value {show(cell)} may be {both['.']:g} or "
                    f"{both[',']:g}. Pass decimal='.' for the first, or decimal=',' for the second."
                )
        return np.concatenate(self._batches)

    def _parse_plain(self, cells: list[str], lines: Sequence[int]) -> np.ndarray | None:
        """All cells at once, if they are finite and have no grouping."""
        joined = "\n".join(cells)
        mark = self._decimal or ("," if "," in joined else ".")
        if _OTHER_MARK[mark] in joined or "_" in joined:
            return None
        pointed = joined.replace(",", ".").split("\n") if mark == "," else cells
        if len(pointed) != len(cells):
            return None
        try:
            values = np.fromiter(map(float, pointed), np.float64, len(cells))
        except ValueError:
            return None
        if not np.isfinite(values).all():
            return None
        if mark not in joined:
            self._saw_bare_integer = True
        elif self._decimal is None:
            for cell, line in zip(cells, lines, strict=True):
                if mark in self._certain:
                    break
                self._parse(cell, line)
        return values

    def _parse(self, cell: str, line: int) -> float:
        found = readings(cell)
        if self._decimal is not None:
            value = found.get(self._decimal, math.nan)
        elif len(found) == 1:
            ((mark, value),) = found.items()
            self._certain.setdefault(mark, (line, cell.strip()))
        else:
            mark = "," if "," in cell else "."
            value = found.get(mark, math.nan)
            if mark in cell:
                self._doubtful.setdefault(mark, (line, cell.strip()))
            else:
                self._saw_bare_integer = True
        if not math.isfinite(value):
            written = f" written with decimal={self._decimal!r}" if self._decimal else ""
            raise MaskError(
                f"On line {line}, the value is {show(cell.strip())}; expected a finite number"
                f"{written}. {self._remedy}"
            )
        return value
