"""Which columns of a table hold the inputs, the outputs and the values."""

import numbers
import re
from collections.abc import Sequence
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
USUAL_VALUES = "weight"
# 'Source ID', 'FromNodeId', 'pre_root_id' and 'inputs' are usual headers too.
_SUFFIX = re.compile(r"(?:node|root)?(?:id|name)?s?")


class ColumnChoice(NamedTuple):
    """What the user asked for. None is 'find it', and `values=False` is 'read none'."""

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
    """The columns called `name`, or failing that, called so but for case and punctuation."""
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
    """Those of source/target, from/to and the like that the header holds."""
    return [pair for pair in USUAL_PAIRS if all(_find_usual(header, word) for word in pair)]


def choose_columns(header: Sequence[str], choice: ColumnChoice) -> Columns:
    """Apply the choice to a table. One without a header has `""` for every column."""
    inputs, outputs, values = (
        None if column is None or column is False else _position(header, column, argument)
        for argument, column in choice._asdict().items()
    )
    if inputs is None or outputs is None:
        inputs, outputs = _complete(header, inputs, outputs, values)
    if choice.values is None:
        found = [i for i in _find_usual(header, USUAL_VALUES) if i not in (inputs, outputs)]
        values = _only(found, header, "values") if found else None
    if len({inputs, outputs, values}) < 3:
        raise MaskError(
            f"inputs={show(choice.inputs)}, outputs={show(choice.outputs)} and "
            f"values={show(choice.values)} use one column twice. Give each its own."
        )
    return Columns(inputs, outputs, values)


def _complete(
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
