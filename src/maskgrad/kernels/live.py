"""The back end for patterns with many dead rows or columns, which it leaves out of the product.

Removing them keeps the values in order, so what remains is simply a smaller and denser pattern,
which goes to the back end that suits it.
"""

from typing import NamedTuple

from torch import Tensor

from maskgrad.kernels.compressed import CompressedRows, from_data
from maskgrad.kernels.interfaces import LINEAR, Gradients, LinearKernels, run_backward, run_forward
from maskgrad.kernels.pattern import encode

_MOST_AREA = 0.9
# Below this, kernels walk indices, and a dead row or column costs them no more than leaving it out.
_LEAST_DENSITY = 0.35


class LivePart(NamedTuple):
    """The rows and columns that have entries, or None for all, and the matrix that they form."""

    rows: Tensor | None
    columns: Tensor | None
    matrix: CompressedRows


def live_part(matrix: CompressedRows, taps: int = 1) -> LivePart | None:
    """What remains without dead rows and columns, if computing with it alone is worth the while.

    Columns go in runs of `taps`, a convolution's input channels, and the result numbers those.
    """
    if (key := ("live", taps)) not in matrix.memo:
        matrix.memo[key] = _find_live_part(matrix, taps)
    return matrix.memo[key]


def _find_live_part(matrix: CompressedRows, taps: int) -> LivePart | None:
    has_row, has_run = matrix.starts.diff() > 0, matrix.used_columns().view(-1, taps).any(1)
    has_column = has_run.repeat_interleave(taps)
    rows, columns = int(has_row.sum()), int(has_column.sum())
    area = rows * columns
    if area > _MOST_AREA * matrix.rows * matrix.columns or matrix.entries < _LEAST_DENSITY * area:
        return None
    row_ranks, column_ranks = has_row.cumsum(0) - 1, has_column.cumsum(0) - 1
    positions = row_ranks.index_select(0, matrix.entry_rows()).mul_(columns)
    positions += column_ranks.index_select(0, matrix.read_columns(matrix.starts.dtype))
    return LivePart(
        None if rows == matrix.rows else has_row.nonzero().flatten(),
        None if columns == matrix.columns else has_run.nonzero().flatten(),
        from_data(encode(positions, rows, columns), rows, columns, is_own=True),
    )


def _serves(matrix: CompressedRows, *_: object) -> bool:
    return live_part(matrix) is not None


def _forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns, inner = matrix.memo["live", 1]
    if rows is None:
        return run_forward(inner, _select(x, columns), values, bias)
    live_bias = None if bias is None else bias.index_select(0, rows)
    y = run_forward(inner, _select(x, columns), values, live_bias)
    return _place(y, rows, matrix.rows, bias)


def _backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    rows, columns, inner = matrix.memo["live", 1]
    x = None if x is None else _select(x, columns)
    grad_x, grad_values = run_backward(inner, _select(grad, rows), x, values)
    if grad_x is not None and columns is not None:
        grad_x = _place(grad_x, columns, matrix.columns, None)
    return grad_x, grad_values


def _select(batch: Tensor, features: Tensor | None) -> Tensor:
    # Unlike `index_select` along the last axis, `gather` uses all threads.
    return batch if features is None else batch.gather(1, features.expand(len(batch), -1))


def _place(batch: Tensor, features: Tensor, width: int, others: Tensor | None) -> Tensor:
    whole = batch.new_empty(len(batch), width)
    whole = whole.zero_() if others is None else whole.copy_(others)
    return whole.scatter_(1, features.expand(len(batch), -1), batch)


LINEAR.register(
    LinearKernels(_forward, _backward, converts=True), serves=_serves, priority=100, stock=True
)
