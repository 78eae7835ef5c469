"""A back end that leaves empty rows and columns out of a linear product or a convolution.

Removing them keeps the values in order. What remains is a smaller, denser pattern, which is passed
on to the back end that suits it.
"""

from typing import NamedTuple

from torch import Tensor

from maskgrad.kernels.backends.interfaces import (
    CONVOLUTION,
    LINEAR,
    Gradients,
    ProductKernels,
    run_backward,
    run_forward,
)
from maskgrad.kernels.formats import CompressedRows, encode, from_data
from maskgrad.kernels.window import Geometry, allocate_batch

_MAX_LIVE_FRACTION = 0.9
# Below this density the index kernels run, and empty rows and columns cost them nothing.
_MIN_LIVE_DENSITY = 0.35
# In multiply-adds of a dense convolution: an entry in the sparse kernels, and copying an element.
_ENTRY_COST, _COPY_COST = 2, 80


class _LivePart(NamedTuple):
    """The output and input channels that have entries (None for all), and their matrix."""

    outputs: Tensor | None
    inputs: Tensor | None
    matrix: CompressedRows


def _live_part(matrix: CompressedRows, taps: int) -> _LivePart | None:
    """Return the live part if it is small and dense enough. An input channel has `taps` columns."""
    if (key := ("live", taps)) not in matrix.cache:
        matrix.cache[key] = _find_live_part(matrix, taps)
    return matrix.cache[key]


def _find_live_part(matrix: CompressedRows, taps: int) -> _LivePart | None:
    has_row, has_input = matrix.starts.diff() > 0, matrix.used_columns().view(-1, taps).any(1)
    has_column = has_input.repeat_interleave(taps)
    rows, columns = int(has_row.sum()), int(has_column.sum())
    area, whole = rows * columns, matrix.rows * matrix.columns
    if area > _MAX_LIVE_FRACTION * whole or matrix.entries < _MIN_LIVE_DENSITY * area:
        return None
    row_ranks, column_ranks = has_row.cumsum(0) - 1, has_column.cumsum(0) - 1
    positions = row_ranks.index_select(0, matrix.entry_rows()).mul_(columns)
    positions += column_ranks.index_select(0, matrix.read_columns(matrix.starts.dtype))
    return _LivePart(
        None if rows == matrix.rows else has_row.nonzero().flatten(),
        None if columns == matrix.columns else has_input.nonzero().flatten(),
        from_data(encode(positions, rows, columns), rows, columns, owns_data=True),
    )


def _serves_linear(matrix: CompressedRows, *_: object) -> bool:
    return _live_part(matrix, 1) is not None


def _serves_convolution(
    matrix: CompressedRows, batch: Tensor, geometry: Geometry, direction: str, is_finite: bool
) -> bool:
    window = geometry.window
    if not is_finite or window.groups > 1 or (live := _live_part(matrix, window.taps)) is None:
        return False
    outputs, inputs, inner = live
    copied = (0 if outputs is None else matrix.rows) + (0 if inputs is None else len(inputs))
    whole = min(matrix.rows * matrix.columns, matrix.entries * _ENTRY_COST)
    return inner.rows * inner.columns + _COPY_COST * copied < whole


def _reduce(
    matrix: CompressedRows, geometry: Geometry | None = None
) -> tuple[_LivePart, int, tuple[Geometry, ...]]:
    """Return the live part, the whole number of input channels, and the live part's geometry."""
    if geometry is None:
        return matrix.cache["live", 1], matrix.columns, ()
    live, (samples, channels, *size) = matrix.cache["live", geometry.window.taps], geometry.shape
    shape = (samples, live.matrix.columns // geometry.window.taps, *size)
    return live, channels, (geometry._replace(shape=shape),)


def _forward(
    matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None, *geometry: Geometry
) -> Tensor:
    (outputs, inputs, inner), _, reduced = _reduce(matrix, *geometry)
    live_bias = bias if bias is None or outputs is None else bias.index_select(0, outputs)
    y = run_forward(inner, _select(x, inputs), values, live_bias, *reduced)
    return y if outputs is None else _spread(y, outputs, matrix.rows, bias, *geometry)


def _backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    *geometry: Geometry,
) -> Gradients:
    (outputs, inputs, inner), channels, reduced = _reduce(matrix, *geometry)
    x = None if x is None else _select(x, inputs)
    grad_x, grad_values = run_backward(inner, _select(grad, outputs), x, values, *reduced)
    if grad_x is not None and inputs is not None:
        grad_x = _spread(grad_x, inputs, channels, None, *geometry)
    return grad_x, grad_values


def _select(batch: Tensor, channels: Tensor | None) -> Tensor:
    """Return `batch[:, channels]`, in the same memory format."""
    if channels is None:
        return batch
    if batch.dim() == 4 and batch.is_contiguous():
        return batch.index_select(1, channels)
    # Along the last axis, `gather` uses all threads and `index_select` does not.
    last = batch.movedim(1, -1)
    return last.gather(-1, channels.expand(*last.shape[:-1], -1)).movedim(-1, 1)


def _spread(
    batch: Tensor,
    channels: Tensor,
    count: int,
    fill: Tensor | None,
    geometry: Geometry | None = None,
) -> Tensor:
    """Undo `_select`. The other channels get their value in `fill`, or zero."""
    channels_last = geometry is not None and geometry.channels_last
    whole = allocate_batch(batch, (len(batch), count, *batch.shape[2:]), channels_last)
    last = whole.movedim(1, -1)
    if fill is None:
        whole.zero_()
    else:
        last.copy_(fill)
    if not last.is_contiguous():
        return whole.index_copy_(1, channels, batch)
    last.scatter_(-1, channels.expand(*last.shape[:-1], -1), batch.movedim(1, -1))
    return whole


_KERNELS = ProductKernels(_forward, _backward, takes_any_dtype=True)
LINEAR.register(_KERNELS, serves=_serves_linear, priority=100, torch_only=True)
CONVOLUTION.register(_KERNELS, serves=_serves_convolution, priority=100, torch_only=True)
