"""The index arrays that the back ends read, derived from a pattern's positions and cached.

Operators can take only tensors, so they are handed the positions and look the arrays up here. The
arrays are built from a checked copy and never handed out, so no edit can make them unsafe.
"""

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from maskgrad._torch import write_count
from maskgrad.kernels.pattern import check_positions


class CompressedRows:
    """Row `r` has the entries `starts[r] : starts[r + 1]`, sorted by their `entry_columns`."""

    def __init__(
        self, counts: Tensor, entry_columns: Tensor, columns: int, order: Tensor | None = None
    ) -> None:
        self.rows, self.columns, self.entries = len(counts), columns, len(entry_columns)
        is_small = max(self.rows, self.columns, self.entries) < 2**31
        dtype = torch.int32 if is_small else torch.int64
        self.starts = counts.new_zeros(self.rows + 1, dtype=dtype)
        self.starts[1:] = counts.cumsum(0)
        self.entry_columns = entry_columns.to(dtype)
        # Of a transposed matrix: where each entry's value is.
        self.order = None if order is None else order.to(dtype)
        # Whatever else a back end derives, so that it lives exactly as long as the pattern.
        self.memo: dict[Any, Any] = {}

    @cached_property
    def density(self) -> float:
        return self.entries / max(self.rows * self.columns, 1)

    @cached_property
    def narrow_columns(self) -> Tensor:
        """`entry_columns` as int16 if they fit."""
        return self.read_columns(torch.int16 if self.columns <= 2**15 else self.starts.dtype)

    def read_columns(self, dtype: torch.dtype) -> Tensor:
        """The column of each entry, in a new tensor that is not kept."""
        return self.entry_columns.to(dtype, copy=True)

    def entry_rows(self) -> Tensor:
        return torch.repeat_interleave(self.starts.diff(), output_size=self.entries)

    def positions(self) -> Tensor:
        return self.entry_rows().long().mul_(self.columns).add_(self.entry_columns)

    @cached_property
    def transposed(self) -> "CompressedRows":
        order = self.entry_columns.argsort(stable=True)
        counts = self.entry_columns.bincount(minlength=self.columns)
        return CompressedRows(counts, self.entry_rows()[order], self.rows, order)


# Keyed by storage, since autograd and the compiler may pass an alias of the pattern's tensor.
_cache: "weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, CompressedRows]]]"
_cache = weakref.WeakKeyDictionary()


def compress(positions: Tensor, rows: int, columns: int, device: torch.device) -> CompressedRows:
    """The arrays for these positions on `device`; checked and built anew after an in-place edit."""
    views = _cache.setdefault(positions.untyped_storage(), {})
    key = (positions.storage_offset(), positions.shape, positions.stride(), rows, columns, device)
    version, matrix = views.get(key, (None, None))
    if matrix is None or version != write_count(positions):
        version = write_count(positions)
        check_positions(positions, rows, columns, "The pattern's positions tensor")
        flat = positions.to(device)
        matrix = CompressedRows((flat // columns).bincount(minlength=rows), flat % columns, columns)
        views[key] = version, matrix
    return matrix
