"""Matrix Market files, checked here and parsed by SciPy."""

import io
import re
from collections.abc import Iterator

import numpy as np

from maskgrad.connections.edges import Axis, EdgeList, show
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.splitting import Line
from maskgrad.connections.files.text import TextBlock, TextFile
from maskgrad.errors import MaskError

# Some collections of graphs write the banner with one percent sign.
_BANNER = re.compile(
    r"%%matrixmarket|%%? ?matrixmarket\s+matrix\s+(?:coordinate|array)", re.IGNORECASE
)
_KINDS = re.compile(
    "%%? ?matrixmarket matrix (coordinate|array(?! pattern)) "
    "(real|double|integer|unsigned-integer|pattern) (general|symmetric|skew-symmetric)"
)
_INDEX = r"[0-9]{1,18}"
_REAL = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_FIELDS = {
    "real": [_REAL],
    "double": [_REAL],
    "integer": [r"[-+]?[0-9]+"],
    "unsigned-integer": [r"\+?[0-9]+"],
    "pattern": [],
}


def has_banner(head: list[Line]) -> bool:
    """Whether one of the first lines of a file says that it is Matrix Market."""
    lines = [line.lstrip() for _, line in head if line.strip()]
    return any(map(_BANNER.match, lines[:5]))


def read_matrix_market(text: TextFile, options: ReadOptions) -> EdgeList:
    """Rows are outputs and columns are inputs, as in a weight."""
    try:
        import scipy.io
        import scipy.sparse
    except ImportError:
        raise ImportError("Matrix Market needs SciPy: pip install 'maskgrad[scipy]'") from None
    transposed = _is_transposed(options)
    (storage, field, symmetry), size_line = _preamble(text)
    shape, count = _size(size_line, storage, symmetry)
    options.check_edge_count(count)
    fields = [_INDEX] * 2 * (storage == "coordinate") + _FIELDS[field]
    body, lines = _entries(text, fields, count, size_line[0])
    # Reading integers as real numbers spares them SciPy's limit of 64 bits.
    parsed_as = "pattern" if field == "pattern" else "real"
    preamble = f"%%MatrixMarket matrix {storage} {parsed_as} {symmetry}\n"
    data = b"".join([f"{preamble}{' '.join(size_line[1].split())}\n".encode(), *body])
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(data), spmatrix=False))
    except (ValueError, OverflowError) as error:
        # SciPy counts the lines that it was given: the two above, and the entries.
        cause = re.sub(r"^Line (\d+)", lambda at: f"On line {lines[int(at[1]) - 3]}", str(error))
        raise MaskError(f"{cause} The matrix is {shape[0]} by {shape[1]}; mend the file.") from None
    options.check_edge_count(matrix.nnz)
    rows, columns = matrix.row.astype(np.int64), matrix.col.astype(np.int64)
    if storage == "coordinate":
        # The mirror images of a symmetric file's entries follow all the entries.
        lines = np.concatenate([lines, lines[rows[:count] != columns[:count]]])
    else:
        lines = np.full(matrix.nnz, size_line[0] + 1)
    if not (finite := np.isfinite(matrix.data)).all():
        raise MaskError(f"A value from line {lines[finite.argmin()]} on is not finite. Mend it.")
    axes = Axis(columns, None, shape[1]), Axis(rows, None, shape[0])
    values = None if field == "pattern" or options.choice.values is False else matrix.data
    edges = EdgeList(axes[transposed], axes[not transposed], values)
    return edges.without_duplicates(options.duplicates, lambda edge: int(lines[edge]))


def _is_transposed(options: ReadOptions) -> bool:
    if options.rows is not None:
        return options.rows == "inputs"
    inputs, outputs, values = options.choice
    if values is False or values in (None, 2):
        if inputs in (None, 1) and outputs in (None, 0):
            return False
        if inputs in (None, 0) and outputs in (None, 1):
            return True
    raise MaskError(
        f"Matrix Market cannot be read with inputs={show(inputs)}, outputs={show(outputs)} and "
        f"values={show(values)}. Rows are outputs; pass rows='inputs' if they are inputs."
    )


def _preamble(text: TextFile) -> tuple[tuple[str, ...], Line]:
    """The words of the banner, and the line that gives the size."""
    lines = [line for line in text.head if line[1].strip()]
    number, first = lines[0] if lines else (1, "")
    banner = _KINDS.fullmatch(" ".join(first.lower().split()))
    if not banner:
        raise MaskError(
            f"On line {number} there is {show(first)}; expected a banner such as '%%MatrixMarket "
            "matrix coordinate real general', of real, integer or pattern entries. Pass skip= to "
            "leave out lines above it, or format='table' for another kind of file."
        )
    for line in lines[1:]:
        if not line[1].lstrip().startswith("%"):
            return banner.groups(), line
    raise MaskError(f"No size follows the banner on line {number}. The file is cut short.")


def _size(line: Line, storage: str, symmetry: str) -> tuple[tuple[int, int], int]:
    """The shape, and how many entries must follow."""
    expected = ["rows", "columns", "entries"][: 3 if storage == "coordinate" else 2]
    cells = line[1].split()
    if len(cells) == len(expected) and all(re.fullmatch(_INDEX, cell) for cell in cells):
        rows, columns, *entries = map(int, cells)
        if rows and columns and (symmetry == "general" or rows == columns):
            if entries or symmetry == "general":
                return (rows, columns), entries[0] if entries else rows * columns
            return (rows, columns), rows * (rows + (1 if symmetry == "symmetric" else -1)) // 2
    raise MaskError(
        f"On line {line[0]} there is {show(line[1])}; expected the counts of "
        f"{', '.join(expected)} of a {symmetry} matrix. Mend the line."
    )


def _entries(
    text: TextFile, fields: list[str], count: int, size_line: int
) -> tuple[list[bytes], np.ndarray]:
    """Check the entries and number their lines. Unchecked, SciPy would read `3,5` as 3."""
    entry = re.compile(r"(?m)^[ \t]*" + r"[ \t]+".join(fields) + r"[ \t]*\n")
    body, numbers = [], [np.empty(0, np.int64)]
    found = 0
    for block in text.blocks(size_line + 1):
        data = block.data.decode()
        if entry.sub("", data):
            kept = list(_entry_lines(block, entry, len(fields)))
            data = "".join(line for _, line in kept)
            numbers.append(np.array([number for number, _ in kept], np.int64))
        else:
            numbers.append(block.first_line + np.arange(block.line_count))
        body.append(data.replace("+", "").encode())
        found += len(numbers[-1])
        if found > count:
            break
    if found != count:
        raise MaskError(
            f"The size on line {size_line} calls for {count:,} entries, but "
            f"{'more' if found > count else f'{found:,}'} follow. The file is damaged or cut short."
        )
    return body, np.concatenate(numbers)


def _entry_lines(block: TextBlock, entry: re.Pattern[str], width: int) -> Iterator[Line]:
    for number, line in block.lines():
        if entry.fullmatch(line + "\n"):
            yield number, line + "\n"
        elif line.strip() and not line.lstrip().startswith("%"):
            raise MaskError(
                f"On line {number} there is {show(line)}; expected an entry of {width} numbers, "
                "with a decimal point and spaces between them. Mend the line."
            )
