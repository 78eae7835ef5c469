"""Rows of two names and a dict of attributes, as `networkx.write_edgelist` writes by default."""

import re

from maskgrad.connections.edges import EdgeList, choose_columns, show
from maskgrad.connections.files.collector import EdgeCollector
from maskgrad.connections.files.decimals import NumberColumn
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import WHITESPACE, Dialect, TableRow, check_comment
from maskgrad.connections.files.text import Line, TextFile
from maskgrad.errors import MaskError, warn

_DICT_START = re.compile(r"""(?<=[ \t,;|])\{(?:['"]|\}$)""")
# A bracket, or a string with the value after it if it is a key. NumPy prints `np.float64(0.5)`.
_TOKEN = re.compile(
    r"""[][{}()] | (?: '((?:[^'\\]|\\.)*)' | "((?:[^"\\]|\\.)*)" )
    (?= \s*:\s* (?:np\.\w+\()? ([^,)}]*) | )""",
    re.VERBOSE,
)
_WEIGHT_IN_DICT = re.compile(r"""[{ ]['"]+weight['"]+:""")


def has_attribute_rows(head: list[Line], options: ReadOptions) -> bool:
    """Whether every row of a file's head is two names and a dict."""
    lines = _without_comments(head, options)
    if options.header or not lines or not all(_split_off_dict(line)[1] for _, line in lines):
        return False
    return _names(lines[0], _dialect(lines[0], options)).filled_width == 2


def read_attribute_rows(text: TextFile, options: ReadOptions) -> EdgeList:
    """As in `Connections.from_networkx`, `values` names an attribute: by default the weight."""
    choice = options.choice._replace(values=False)
    if choice[:2] == (None, None):
        choice = choice._replace(inputs=0)
    inputs, outputs, _ = choose_columns(["", ""], choice)
    asked = options.choice.values
    key = asked if isinstance(asked, str) else "weight"
    dialect = _dialect(_without_comments(text.head(), options)[0], options)
    collector, numbers = EdgeCollector(options), NumberColumn(".", dialect.separator)
    first_lacking, any_value = None, False
    for first, block in text:
        rows = _edge_rows(first, block, dialect, options)
        lines = [row.line for row in rows]
        collector.add([r.cells[inputs] for r in rows], [r.cells[outputs] for r in rows], lines)
        if asked is False:
            continue
        found = {r.line: cell for r in rows if (cell := _attribute(r.cells[2], key)) is not None}
        numbers.add(list(found.values()), list(found))
        any_value = any_value or bool(found)
        first_lacking = first_lacking or next((n for n in lines if n not in found), None)
    if first_lacking and (any_value or asked is not None):
        raise MaskError(
            f"The edge on line {first_lacking} has no attribute {show(key)}. Set it on every "
            "edge, name another with values=, or pass values=False."
        )
    edges = collector.build(numbers.finish() if any_value else None)
    return edges.without_duplicates(options.duplicates, collector.line_of)


def warn_of_unread_weights(head: list[Line], options: ReadOptions) -> None:
    """For a table that is read without values, although its cells hold dicts with a weight."""
    for number, line in _without_comments(head, options):
        if _WEIGHT_IN_DICT.search(line):
            warn(
                f"The weights inside dicts, as on line {number}, are left out: they are read only "
                "where every row is two names and a dict. Pass skip= to start at such rows, or "
                "values=False if you do not need them."
            )
            return


def _edge_rows(first: int, block: str, dialect: Dialect, options: ReadOptions) -> list[TableRow]:
    """Each with the two names and the dict as its cells."""
    rows = []
    for number, line in enumerate(block.split("\n"), first):
        names, attributes = _names((number, line), dialect), _split_off_dict(line)[1]
        is_edge = attributes and names.filled_width == 2 and names.cells[0]
        if dialect.is_comment(line):
            if is_edge:
                check_comment(names, line, options)
        elif is_edge:
            rows.append(TableRow(number, [*names.cells[:2], attributes]))
        elif attributes or any(names.cells):
            raise MaskError(
                f"On line {number} there is {show(line)}; expected two names and a dict of "
                f"attributes, separated by {dialect.separator!r}, as in the rows above. Mend the "
                "line, or write the file with a delimiter that no name holds."
            )
    return rows


def _attribute(attributes: str, key: str) -> str | None:
    """The text of a value in the outermost dict, which is never evaluated."""
    depth = 0
    for token in _TOKEN.finditer(attributes):
        depth += (token[0] in "[{(") - (token[0] in "]})")
        if depth == 1 and token[3] is not None and key in (token[1], token[2]):
            return token[3]
    return None


def _split_off_dict(line: str) -> tuple[str, str]:
    """What comes before the dict at the end of a line, and the dict or else nothing."""
    line = line.rstrip(" \t,;|")
    start = _DICT_START.search(line) if line.endswith("}") else None
    return (line[: start.start()], line[start.start() :]) if start else (line, "")


def _names(line: Line, dialect: Dialect) -> TableRow:
    return dialect.split_leniently((line[0], _split_off_dict(line[1])[0]))


def _dialect(line: Line, options: ReadOptions) -> Dialect:
    """The separator is what stands before the dict."""
    names = _split_off_dict(line[1])[0]
    marks = names.rstrip(" \t")[-1:], names.rstrip(" ")[-1:]
    separator = next((mark for mark in marks if mark in (",", ";", "|", "\t")), WHITESPACE)
    return Dialect(options.separator or separator, options)


def _without_comments(head: list[Line], options: ReadOptions) -> list[Line]:
    dialect = Dialect(WHITESPACE, options)
    return [line for line in head if line[1].strip(" \t,;|") and not dialect.is_comment(line[1])]
