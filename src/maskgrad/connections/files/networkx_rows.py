"""Rows of two names and a dict of attributes, as `networkx.write_edgelist` writes by default."""

import ast
import re

from maskgrad.connections.edges import EdgeList, choose_columns, show
from maskgrad.connections.files.collector import EdgeCollector
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, check_comment
from maskgrad.connections.files.splitting import Line, Splitter
from maskgrad.connections.files.text import TextFile
from maskgrad.errors import MaskError

_PADDING = " \t,;|"
_DICT_START = re.compile(r"""(?<=[ \t,;|])\{(?:['"]|\}$)""")


def has_networkx_rows(head: list[Line], options: ReadOptions) -> bool:
    """Whether every row of a file's head is two names and a dict."""
    rows = _split_head(head, options)
    if options.header or not rows or not all(attributes for _, attributes in rows):
        return False
    return _splitter(rows[0][0], options).split_line((0, rows[0][0])).filled_width == 2


def read_networkx_rows(text: TextFile, options: ReadOptions) -> EdgeList:
    """As in `Connections.from_networkx`, `values` names an attribute: by default the weight."""
    choice, asked = options.choice._replace(values=False), options.choice.values
    ends = choose_columns(["", ""], choice)[:2] if choice[:2] != (None, None) else (0, 1)
    key = asked if isinstance(asked, str) else "weight"
    splitter = _splitter(_split_head(text.head, options)[0][0], options)
    collector = EdgeCollector(options, WHITESPACE)
    first_lacking, has_values = None, False
    for block in text.blocks():
        rows, values = [], []
        for number, line in block.lines():
            names, attributes = _split_off_dict(line)
            row = splitter.split_line((number, names))
            is_edge = attributes and row.filled_width == 2
            if options.is_comment(line):
                if is_edge:
                    check_comment(row, options)
            elif is_edge:
                rows.append(row)
                if asked is not False and (value := _attribute((number, attributes), key)):
                    values.append(value)
                elif asked is not False:
                    first_lacking = first_lacking or number
            elif line.strip(_PADDING):
                raise _not_an_edge((number, line))
        has_values = has_values or bool(values)
        if first_lacking and (has_values or asked is not None):
            raise MaskError(
                f"The edge on line {first_lacking} has no attribute {show(key)}. Set it on every "
                "edge, name another with values=, or pass values=False."
            )
        inputs, outputs = ([row.cells[end] for row in rows] for end in ends)
        collector.add([row.line for row in rows], inputs, outputs, values or None)
    return collector.build()


def _attribute(line: Line, key: str) -> str | None:
    """The text of one value of a dict, which is parsed but never evaluated."""
    if key not in line[1]:
        return None
    try:
        attributes = ast.parse(line[1], mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise _not_an_edge(line) from None
    if not isinstance(attributes, ast.Dict):
        raise _not_an_edge(line)
    for name, value in zip(attributes.keys, attributes.values, strict=True):
        if isinstance(name, ast.Constant) and name.value == key:
            return re.sub(r"^np\.\w+\((.+)\)$", r"\1", ast.unparse(value))
    return None


def _split_head(head: list[Line], options: ReadOptions) -> list[tuple[str, str]]:
    lines = [line for _, line in head if line.strip(_PADDING) and not options.is_comment(line)]
    return list(map(_split_off_dict, lines))


def _split_off_dict(line: str) -> tuple[str, str]:
    """The text before the dict at the end of a line, and the dict, which may be missing."""
    line = line.rstrip(_PADDING)
    start = _DICT_START.search(line) if line.endswith("}") else None
    return (line[: start.start()], line[start.start() :]) if start else (line, "")


def _splitter(names: str, options: ReadOptions) -> Splitter:
    """The separator is the character between the names and the dict."""
    marks = names.rstrip(" \t")[-1:], names.rstrip(" ")[-1:]
    separator = next((mark for mark in marks if mark in (",", ";", "|", "\t")), WHITESPACE)
    return Splitter(options.separator or separator, options)


def _not_an_edge(line: Line) -> MaskError:
    return MaskError(
        f"On line {line[0]} there is {show(line[1])}; expected two names and a dict of attributes, "
        "as above. Mend the line, or write the file with a delimiter that no name holds."
    )
