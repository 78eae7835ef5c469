"""Which columns of a table hold the inputs, the outputs and the values."""

import numbers
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from maskgrad.connections.edges.axis import key_of, show
from maskgrad.errors import MaskError

Column = str | int

USUAL_PAIRS = (
    ("source", "target"),
    ("from", "to"),
    ("input", "output"),
    ("pre", "post"),
    ("src", "dst"),
    ("presynaptic", "postsynaptic"),
)
# A column with one of these names is read as the values.
_VALUE_NAME = re.compile(r"(?:edge)?(?:weight|sign|score|value|strength)s?")
# A column whose name holds one of these words may be the values, so it is never just dropped.
_VALUE_WORD = re.compile(
    r"w|wt|n|num|(?:weight|sign|score|value|val|strength|count|rating|cost|distance|length|capacity"
    r"|confidence|synapse|coef|coefficient|correlation|probability|effect|polarity)s?"
)
_ID_WORD = re.compile(
    r"(?:node|edge|gene|tax|pm|uu)?ids?|(?:unix|date)?(?:timestamp|ts|time)s?|date|year|epoch"
    r"|index|unnamed"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# 'Source ID', 'FromNodeId', 'pre_root_id' and 'inputs' are usual headers too.
_SUFFIX = re.compile(r"(?:node|root)?(?:id|name)?s?")


class ColumnChoice(NamedTuple):
    """The columns that the user chose. None finds a column, and `values=False` reads none."""

    inputs: Column | None
    outputs: Column | None
    values: Column | Literal[False] | None

    @property
    def names(self) -> list[str]:
        """The columns that were chosen by name."""
        return [column for column in self if isinstance(column, str)]

    def check(self) -> None:
        """Refuse anything but names and positions."""
        for argument, column in self._asdict().items():
            if column is None or (column is False and argument == "values"):
                continue
            if isinstance(column, bool) or not isinstance(column, (str, numbers.Integral)):
                raise MaskError(
                    f"{argument}={show(column)} is no column; pass a column's name, or its "
                    "position counted from 0."
                )


class Columns(NamedTuple):
    """Positions in a row."""

    inputs: int
    outputs: int
    values: int | None


def find_named(header: Sequence[str], name: str) -> list[int]:
    """Find the columns called `name`. If none matches exactly, ignore case and punctuation."""
    exact = [position for position, cell in enumerate(header) if cell == name]
    folded = _fold(name)
    return exact or [i for i, cell in enumerate(header) if folded and _fold(cell) == folded]


def _find_usual(header: Sequence[str], word: str) -> list[int]:
    return find_named(header, word) or [
        position
        for position, cell in enumerate(map(_fold, header))
        if cell.startswith(word) and _SUFFIX.fullmatch(cell, len(word))
    ]


def usual_pairs(header: Sequence[str]) -> list[tuple[str, str]]:
    """Find the pairs such as source/target and from/to that the header holds."""
    return [pair for pair in USUAL_PAIRS if all(_find_usual(header, word) for word in pair)]


def is_value_label(label: str) -> bool:
    """Whether a column's name speaks of values, as `combined_score` does."""
    return any(_VALUE_WORD.fullmatch(word.lower()) for word in _WORD.findall(label))


def is_id_label(label: str) -> bool:
    """Whether a column's name speaks of ids or times, as `PubMedID` does."""
    return any(_ID_WORD.fullmatch(word.lower()) for word in _WORD.findall(label))


def choose_columns(
    header: Sequence[str], choice: ColumnChoice, numeric: Collection[int] = ()
) -> Columns:
    """Apply the choice to a table, whose `numeric` columns hold only numbers.

    A table without a header has `""` for every column.
    """
    inputs, outputs, values = (
        None if column is None or column is False else _position(header, column, argument)
        for argument, column in choice._asdict().items()
    )
    if inputs is None or outputs is None:
        inputs, outputs = _find_ends(header, inputs, outputs, values)
    if choice.values is None:
        values = _find_values(header, (inputs, outputs), numeric)
    if len({inputs, outputs, values}) < 3:
        raise MaskError(
            f"inputs={show(choice.inputs)}, outputs={show(choice.outputs)} and "
            f"values={show(choice.values)} use one column twice. Give each its own."
        )
    return Columns(inputs, outputs, values)


def _find_values(
    header: Sequence[str], ends: tuple[int, int], numeric: Collection[int]
) -> int | None:
    """Find the one column of values. Raise rather than leave out a column that may hold them."""
    # pandas numbers the columns that have no name.
    others = [
        i for i, label in enumerate(header) if label and not label.isdigit() and i not in ends
    ]
    named = [i for i in others if _VALUE_NAME.fullmatch(_fold(header[i]))]
    possible = [i for i in others if i in named or is_value_label(header[i])]
    possible = possible or [i for i in others if i in numeric and not is_id_label(header[i])]
    if possible == named and len(named) < 2:
        return named[0] if named else None
    labels, first = [header[i] for i in possible], (named or possible)[0]
    example = header[first] if header.count(header[first]) == 1 else first
    raise MaskError(
        f"The values of the edges may be in {' or '.join(map(show, labels[:5]))}. Name the column, "
        f"as in values={show(example)}, or pass values=False to read the "
        "edges alone."
    )


def _find_ends(
    header: Sequence[str], inputs: int | None, outputs: int | None, values: int | None
) -> tuple[int, int]:
    given = outputs if inputs is None else inputs
    pairs = [[_find_usual(header, word) for word in pair] for pair in usual_pairs(header)]
    if given is None:
        if len(pairs) == 1:
            return _only(pairs[0][0], header, "inputs"), _only(pairs[0][1], header, "outputs")
    else:
        others = [other for pair in pairs if [given] in pair for other in pair[0] + pair[1]]
        if not any(header) and given < 2:
            others = [0, 1]
        others = [i for i in others or range(len(header)) if i not in (given, values)]
        if len(others) == 1:
            return (others[0], given) if inputs is None else (given, others[0])
    usual = ", ".join("/".join(pair) for pair in USUAL_PAIRS[:4])
    raise MaskError(
        f"Cannot tell the inputs and outputs among the columns {show(list(header))}; expected one "
        f"pair such as {usual}. Pass inputs= and outputs=, as names or as positions from 0."
    )


def _position(header: Sequence[str], column: Column, argument: str) -> int:
    if not isinstance(column, str):
        if -len(header) <= column < len(header):
            return int(column) % len(header)
        raise MaskError(
            f"{argument}={column} is past the table's {len(header)} columns. Positions count "
            "from 0."
        )
    found = find_named(header, column)
    if found:
        return _only(found, header, argument)
    known = f"the columns are {show(list(header))}" if any(header) else "there is no header"
    raise MaskError(
        f"{argument}={show(column)} names no column: {known}. Pass a column's name, or its "
        "position counted from 0."
    )


def _only(found: list[int], header: Sequence[str], argument: str) -> int:
    if len(found) > 1:
        raise MaskError(
            f"The columns {show([header[i] for i in found])} could all be the {argument}. Pass "
            f"a position, such as {argument}={found[0]}."
        )
    return found[0]


def _fold(cell: str) -> str:
    return re.sub(r"[\W_]+", "", key_of(cell).casefold())
