"""The back ends for devices other than the CPU, which lean on the vendor's dense product.

A product scatters the values into scratch, multiplies in the dtype of the batch, and gathers the
gradient. After a pattern's first use no size depends on a tensor's content, so the host need
never wait.
"""

import torch
from torch import Tensor

from maskgrad.kernels import dense
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.interfaces import BLOCKS, LINEAR, LOOKUP, BlockKernels, LookupKernels
from maskgrad.kernels.precision import working_dtype

# Below this, the stock sparse operations serve. It follows from published throughputs.
_LEAST_DENSITY = 1 / 128


def _is_accelerated(matrix: CompressedRows, batch: Tensor, *_: object) -> bool:
    return not batch.is_cpu


def _prefers_dense(matrix: CompressedRows, batch: Tensor, *_: object) -> bool:
    return not batch.is_cpu and matrix.density >= _LEAST_DENSITY


def _expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    block.zero_().view(-1).scatter_(0, offsets, values[entries].to(block.dtype))


def _collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    torch.index_select(block.view(-1), 0, offsets, out=values[entries])


def _block_entries(matrix: CompressedRows, first_row: int, rows: int) -> tuple[slice, Tensor]:
    """Which entries some rows have, and where they lie in a dense block of those rows."""
    entries = matrix.entries_of(first_row, rows)
    places = matrix.places()[entries]
    return entries, places - first_row * matrix.columns if first_row else places


def _gather_rows(matrix: CompressedRows, values: Tensor, ids: Tensor) -> Tensor:
    entries, columns, is_own = _find_entries(matrix, ids)
    found = values.index_select(0, entries.view(-1)).view(entries.shape).where(is_own, 0)
    rows = values.new_zeros(*ids.shape, matrix.columns)
    rows.view(ids.numel(), matrix.columns).scatter_add_(1, columns, found)
    return rows


def _scatter_rows(matrix: CompressedRows, grad: Tensor, ids: Tensor) -> Tensor:
    entries, columns, is_own = _find_entries(matrix, ids)
    terms = grad.reshape(ids.numel(), matrix.columns).gather(1, columns).where(is_own, 0)
    terms = terms.to(working_dtype(grad.dtype)).view(-1)
    return terms.new_zeros(matrix.entries).index_add_(0, entries.view(-1), terms)


def _find_entries(matrix: CompressedRows, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each id, as many entries as the longest row has, their columns, and which are its own.

    An id out of range fails on the device, as it does in `nn.Embedding`.
    """
    if "longest" not in matrix.memo:
        matrix.memo["longest"] = int(matrix.starts.diff().max()) if matrix.entries else 0
    ids = ids.reshape(-1)
    firsts, ends = matrix.starts[:-1].index_select(0, ids), matrix.starts[1:].index_select(0, ids)
    steps = torch.arange(matrix.memo["longest"], dtype=firsts.dtype, device=ids.device)
    is_own = steps < (ends - firsts)[:, None]
    # The spare ones are entries of the next rows, so that their zeros do not queue at one address.
    entries = (firsts[:, None] + steps).clamp_(0, max(matrix.entries - 1, 0))
    places = matrix.places().index_select(0, entries.view(-1)).view(entries.shape)
    return entries, places.remainder_(max(matrix.columns, 1)), is_own


LINEAR.register(dense.make_kernels(keeps_half=True), serves=_prefers_dense, priority=5, stock=True)
LOOKUP.register(
    LookupKernels(_gather_rows, _scatter_rows), serves=_is_accelerated, priority=5, stock=True
)
BLOCKS.register(BlockKernels(_expand, _collect), serves=_is_accelerated, priority=5, stock=True)
