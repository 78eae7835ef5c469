"""The back ends for any device and real dtype, made of torch's own operations.

On an accelerator no size depends on a tensor's content after a pattern's first use, so the host
never waits. Torch does not differentiate these operations: its formulas for them are slower than
the dense product, or allocate the dense matrix.
"""

import functools
import warnings

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.backends import dense
from maskgrad.kernels.backends.interfaces import (
    BLOCKS,
    LINEAR,
    LOOKUP,
    BlockKernels,
    Gradients,
    LookupKernels,
    ProductKernels,
)
from maskgrad.kernels.formats import CompressedRows, bits
from maskgrad.kernels.precision import working_dtype

# Above these densities a dense product is faster. The first was measured on a CPU, and the second
# follows from the published throughput of GPUs.
_CROSSOVER_DENSITY, _ACCELERATOR_CROSSOVER_DENSITY = 0.25, 1 / 128
_GATHERED_ELEMENTS = 1 << 22


def _cpu_prefers_dense(matrix: CompressedRows, batch: Tensor, *_: object) -> bool:
    return matrix.density > _CROSSOVER_DENSITY and dense.zeros_are_harmless(matrix, batch)


def _accelerator_prefers_dense(matrix: CompressedRows, batch: Tensor, *_: object) -> bool:
    return not batch.is_cpu and matrix.density >= _ACCELERATOR_CROSSOVER_DENSITY


def _forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    product = _multiply(matrix.starts, _columns(matrix), x.t().contiguous(), values)
    return product if bias is None else product.add_(bias)


def _backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    grad_by_feature = grad.t().contiguous()
    grad_x = grad_values = None
    if values is not None:
        starts, order = _sort_by_column(matrix)
        rows = _sorted_rows(matrix, order)
        grad_x = _multiply(starts, rows, grad_by_feature, values.index_select(0, order))
    if x is not None:
        sample = _sample if x.device.type in ("cpu", "cuda") else sample_by_gathering
        grad_values = sample(matrix, grad_by_feature, x.t().contiguous())
    return grad_x, grad_values


def _expand(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    block.zero_().view(-1).scatter_(0, offsets, values[entries].to(block.dtype))


def _collect(matrix: CompressedRows, values: Tensor, first_row: int, block: Tensor) -> None:
    entries, offsets = _block_entries(matrix, first_row, len(block))
    # Along one axis, only `gather` uses all threads of a CPU.
    select = torch.gather if block.is_cpu else torch.index_select
    select(block.view(-1), 0, offsets, out=values[entries])


def _gather_rows(matrix: CompressedRows, values: Tensor, ids: Tensor) -> Tensor:
    rows = values.new_zeros(*ids.shape, matrix.columns)
    if ids.is_cpu:
        entries, offsets = _find_entries(matrix, ids)
        rows.view(-1).scatter_(0, offsets, values.index_select(0, entries))
    else:
        entries, columns, is_real = _find_padded_entries(matrix, ids)
        found = values.index_select(0, entries).view(columns.shape).where(is_real, 0)
        rows.view(ids.numel(), matrix.columns).scatter_add_(1, columns, found)
    return rows


def _scatter_rows(matrix: CompressedRows, grad: Tensor, ids: Tensor) -> Tensor:
    shape = ids.numel(), matrix.columns
    if not ids.is_cpu:
        entries, columns, is_real = _find_padded_entries(matrix, ids)
        terms = grad.reshape(shape).gather(1, columns).where(is_real, 0).view(-1)
    else:
        entries, offsets = _find_entries(matrix, ids)
        if grad.is_contiguous():
            terms = grad.view(-1).index_select(0, offsets)
        else:
            # Indexing reads an expanded or transposed gradient in place; flattening would copy it.
            terms = grad.reshape(shape)[offsets // matrix.columns, offsets % matrix.columns]
    terms = terms.to(working_dtype(grad.dtype))
    return terms.new_zeros(matrix.entries).index_add_(0, entries, terms)


def _find_padded_entries(matrix: CompressedRows, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the entries of the rows `ids`, their columns, and a mask of those that are no padding.

    Each row is padded to the longest one, so that no size depends on `ids`. An id out of range
    fails on the device, as it does in `nn.Embedding`.
    """
    if "longest" not in matrix.cache:
        matrix.cache["longest"] = int(matrix.starts.diff().max()) if matrix.entries else 0
    ids = ids.reshape(-1)
    firsts, ends = matrix.starts[:-1].index_select(0, ids), matrix.starts[1:].index_select(0, ids)
    steps = torch.arange(matrix.cache["longest"], dtype=firsts.dtype, device=ids.device)
    is_real = steps < (ends - firsts)[:, None]
    # Pad with entries of the next rows: atomic adds of zero to one address would be serialised.
    entries = (firsts[:, None] + steps).clamp_(0, max(matrix.entries - 1, 0)).view(-1)
    positions = matrix.cached_positions().index_select(0, entries).view(is_real.shape)
    return entries, positions.remainder_(max(matrix.columns, 1)), is_real


def _find_entries(matrix: CompressedRows, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entries of the rows `ids`, and their flat positions in the output."""
    ids = ids.reshape(-1).long()
    if len(ids):
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= matrix.rows:
            raise MaskError(
                f"ids holds {lowest if lowest < 0 else highest}, but the table's rows are 0 to "
                f"{matrix.rows - 1}. Pass ids in that range."
            )
    ends = matrix.starts[ids + 1]
    counts = (ends - matrix.starts[ids]).long()
    owners = torch.repeat_interleave(counts)
    entries = (ends - counts.cumsum(0)).index_select(0, owners)
    entries += torch.arange(len(owners), device=ids.device)
    return entries, owners.mul_(matrix.columns).add_(matrix.narrow_columns.index_select(0, entries))


def sample_by_gathering(matrix: CompressedRows, by_row: Tensor, by_column: Tensor) -> Tensor:
    """Compute the sampled product without `sampled_addmm`, in pieces of bounded size."""
    step = max(_GATHERED_ELEMENTS // by_row.shape[1], 1)
    pieces = zip(matrix.entry_rows().split(step), _columns(matrix).split(step), strict=True)
    products = (by_row.index_select(0, r) * by_column.index_select(0, c) for r, c in pieces)
    return torch.cat([product.sum(1) for product in products])


def _columns(matrix: CompressedRows) -> Tensor:
    """Return each entry's column. To save an accelerator's memory, only the CPU caches them."""
    if matrix.starts.is_cpu:
        return matrix.entry_columns
    return matrix.read_columns(matrix.starts.dtype)


def _sorted_rows(matrix: CompressedRows, order: Tensor) -> Tensor:
    if (rows := matrix.cache.get("sorted rows")) is None:
        rows = matrix.entry_rows().index_select(0, order)
        if rows.is_cpu:
            matrix.cache["sorted rows"] = rows
    return rows


def _sort_by_column(matrix: CompressedRows) -> tuple[Tensor, Tensor]:
    """Return where each column starts among the entries sorted by column, and that order."""
    if "by column" not in matrix.cache:
        columns, dtype = _columns(matrix), matrix.starts.dtype
        starts = columns.new_zeros(matrix.columns + 1)
        starts[1:] = columns.bincount(minlength=matrix.columns).cumsum(0)
        matrix.cache["by column"] = starts, columns.argsort(stable=True).to(dtype)
    return matrix.cache["by column"]


def _multiply(starts: Tensor, columns: Tensor, by_column: Tensor, values: Tensor) -> Tensor:
    by_row = torch.nn.functional.embedding_bag(
        columns,
        by_column.detach(),
        starts,
        mode="sum",
        per_sample_weights=values.detach(),
        include_last_offset=True,
    )
    return by_row.new_empty(by_row.shape[::-1]).copy_(by_row.t())


def _sample(matrix: CompressedRows, by_row: Tensor, by_column: Tensor) -> Tensor:
    _silence_beta_warning()
    sampled = by_row.new_zeros(matrix.entries)
    shape = (matrix.rows, matrix.columns)
    template = torch.sparse_csr_tensor(
        matrix.starts, _columns(matrix), sampled, shape, check_invariants=False
    )
    # Copied, because torch would treat the values as a view of the sparse result.
    return sampled.copy_(torch.sparse.sampled_addmm(template, by_row, by_column.t()).values())


@functools.cache
def _silence_beta_warning() -> None:
    """Trigger and hide torch's one warning about CSR tensors, which the user did not ask for."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        torch.zeros(1, 1, device="cpu").to_sparse_csr()


def _block_entries(matrix: CompressedRows, first_row: int, rows: int) -> tuple[slice, Tensor]:
    """Return the entries of some rows, and their flat positions in a dense block of those rows."""
    entries, width = matrix.entries_of(first_row, rows), bits.row_bytes(matrix.columns)
    if not matrix.starts.is_cpu:
        positions = matrix.cached_positions()[entries]
        return entries, positions - first_row * matrix.columns if first_row else positions
    # On the CPU they are not cached, since they would take more memory than the values.
    bitmap = matrix.bitmap()[first_row * width : (first_row + rows) * width]
    return entries, bits.unpack_positions(
        bitmap, rows, matrix.columns, entries.stop - entries.start
    )


LINEAR.register(
    dense.make_kernels(), device="cpu", serves=_cpu_prefers_dense, priority=1, torch_only=True
)
LINEAR.register(
    dense.make_kernels(keeps_half=True),
    serves=_accelerator_prefers_dense,
    priority=1,
    torch_only=True,
)
LINEAR.register(ProductKernels(_forward, _backward), torch_only=True)
LOOKUP.register(LookupKernels(_gather_rows, _scatter_rows), torch_only=True)
BLOCKS.register(BlockKernels(_expand, _collect), torch_only=True)
