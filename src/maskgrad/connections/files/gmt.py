"""Gene sets in GMT: a name, a description or id, and the members, one set a line."""

import dataclasses
import itertools
from collections import Counter

import numpy as np

from maskgrad.connections.edges import EdgeList, key_of, show, sorted_axis
from maskgrad.connections.files.collector import EdgeCollector
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import RowSource, Sample, TableRow, check_comment, read_rows
from maskgrad.connections.files.text import count_lines
from maskgrad.errors import MaskError

_FIRST_MEMBER = 2
_PLACEHOLDERS = ("na", "n/a", "null", "none", "-", ".")
_HEADERS = ("gene", "genes", "members", "gene symbols")
# This many sets are unlikely to share their first member by chance.
_MANY_SETS = 10


def read_gmt(source: RowSource, options: ReadOptions) -> EdgeList:
    """Each member is an input, and each set an output."""
    label, first_member = _columns(options)
    separator, first_line, sets = _find_sets(source.samples(), options)
    filler = _filler(sets) if first_member is None else None
    start = first_member or _FIRST_MEMBER + (filler is not None)
    collector = EdgeCollector(options, separator)
    seen: dict[str, TableRow] = {}
    has_members = False
    for row in read_rows(source, separator, first_line):
        if row.is_comment:
            if row.filled_width > _FIRST_MEMBER:
                check_comment(row, options)
            continue
        if len(row.cells) < _FIRST_MEMBER or not row.cell(label):
            raise MaskError(
                f"The row {show(row.cells)} on line {row.line} is no set; expected a label in "
                f"column {label} of a name, a description and the members, separated by "
                f"{separator!r}. Mend the line, or pass outputs= or separator=."
            )
        if filler is not None and _folded(row.cell(_FIRST_MEMBER)) != _folded(filler):
            raise _filler_or_member(filler, f"other sets, but not on line {row.line}")
        name = row.cells[label]
        earlier = seen.setdefault(key_of(name), TableRow(row.line, row.cells[:_FIRST_MEMBER]))
        if earlier.line != row.line:
            _check_repeat(earlier, row, label, options)
        members = list(filter(None, row.cells[start:]))
        collector.add([row.line] * len(members), members, [name] * len(members))
        has_members = has_members or bool(members)
    if not has_members:
        raise MaskError(
            "The file lists no edges; expected lines of a name, a description and the members, "
            "separated by tabs. Pass separator=, or format='table' if it has one edge a row."
        )
    edges = collector.build()
    # A set without members stays an output.
    names = sorted_axis([row.cells[label] for row in seen.values()]).names or ()
    return dataclasses.replace(edges, outputs=edges.outputs.moved_to(names))


def count_members(data: bytes) -> int:
    """Estimate the members in a chunk: the tabs that text follows, less two for each line."""
    array = np.frombuffer(data, np.uint8)
    cells = np.count_nonzero((array[:-1] == ord("\t")) & (array[1:] > ord(" ")))
    return int(cells) - _FIRST_MEMBER * count_lines(data)


def _columns(options: ReadOptions) -> tuple[int, int | None]:
    if options.rows is not None:
        raise MaskError(
            f"GMT cannot be read with rows={options.rows!r}: its sets are always the outputs. "
            "Leave rows= out, or pass format='table' if the file is a matrix."
        )
    inputs, outputs, values = options.choice
    from_members = inputs is None or (not isinstance(inputs, str) and inputs >= _FIRST_MEMBER)
    if not from_members or outputs not in (None, 0, 1) or not (values is None or values is False):
        raise MaskError(
            f"GMT cannot be read with inputs={show(inputs)}, outputs={show(outputs)} and "
            f"values={show(values)}. Pass outputs=0 to label sets by name or outputs=1 by id, and "
            "as inputs= the position of the first member, from 2. It has no values."
        )
    return int(outputs or 0), None if inputs is None else int(inputs)


def _find_sets(samples: dict[str, Sample], options: ReadOptions) -> tuple[str, int, list[TableRow]]:
    """The separator, the line after any title and header, and the first sets."""

    def lists_members(sample: Sample) -> bool:
        return 2 * sum(len(row.cells) > _FIRST_MEMBER for row in sample.rows) >= len(sample.rows)

    # A spreadsheet may have saved the file with its own separator.
    candidates = [samples[mark] for mark in "\t;," if mark in samples] or list(samples.values())
    separator, rows, _ = next(filter(lists_members, candidates), candidates[0])
    sets = list(itertools.dropwhile(lambda row: row.filled_width < 2, rows))
    looks_like_header = sets and sets[0].cell(_FIRST_MEMBER).lower() in _HEADERS
    if options.header or (options.header is None and looks_like_header):
        sets = sets[1:]
    skipped = rows[: len(rows) - len(sets)]
    return separator, skipped[-1].next_line if skipped else 0, sets


def _filler(rows: list[TableRow]) -> str | None:
    """The text that stands in every set where its first member should, as in Reactome's files."""
    members = {cell for row in rows for cell in row.cells[_FIRST_MEMBER + 1 :] if cell}
    if not members:
        return None
    firsts = [row.cell(_FIRST_MEMBER) for row in rows]
    ((commonest, count),) = Counter(map(_folded, firsts)).most_common(1)
    text = next(key_of(first) for first in firsts if _folded(first) == commonest)
    is_phrase = " " in text and 2 * sum(" " in member for member in members) < len(members)
    if not text or len(rows) == 1 or count < len(rows):
        # A phrase among symbols is no member; the caller refuses the sets that lack it.
        return text if is_phrase and 2 * count > len(rows) else None
    is_word = text != text.upper() and all(member == member.upper() for member in members)
    is_placeholder = text.lower() in _PLACEHOLDERS and text != "NA"
    if is_phrase or is_placeholder or (is_word and not any(map(str.isdigit, text))):
        return text
    if len(rows) < _MANY_SETS and text != "NA" and text == text.upper():
        return None
    raise _filler_or_member(text, f"every set from line {rows[0].line} on")


def _folded(text: str) -> str:
    return key_of(text).casefold()


def _filler_or_member(text: str, where: str) -> MaskError:
    return MaskError(
        f"{show(text)} comes first in {where}, so it may be a filler or a member. Pass inputs=3 "
        "if the members start after it, or inputs=2 if it is one."
    )


def _check_repeat(earlier: TableRow, row: TableRow, label: int, options: ReadOptions) -> None:
    """Refuse two sets with one label. If name and id both repeat, `duplicates=` may merge them."""
    same = earlier.cells == row.cells[:_FIRST_MEMBER]
    if same and options.duplicates != "error":
        return
    if same:
        remedy = "Pass duplicates='first' to merge them"
    elif label == 0:
        remedy = "Pass outputs=1 to label the sets by their id, in the second column"
    else:
        remedy = "Pass outputs=0 to label the sets by their name"
    raise MaskError(
        f"The sets on line {earlier.line} and line {row.line} are both called "
        f"{show(row.cells[label])}; expected one label for each. {remedy}, or rename one."
    )
