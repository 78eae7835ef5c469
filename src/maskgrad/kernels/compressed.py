"""What the back ends read of a pattern, derived from its data on first need and cached.

Operators can take only tensors, so they are handed the data and look the arrays up here. Indices
are built from a checked copy and never handed out, so no edit can make them unsafe. A bitmap is not
copied, which would double its cost: whoever reads it stays within `starts`, whatever its bits say.
"""

import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from maskgrad._torch import write_count
from maskgrad.errors import MaskError
from maskgrad.kernels import bits
from maskgrad.kernels.pattern import check_data

_NAME = "The pattern's data"


class CompressedRows:
    """Row `r` has the entries `starts[r] : starts[r + 1]`, sorted by their columns."""

    def __init__(
        self,
        counts: Tensor,
        entry_columns: Tensor | None,
        columns: int,
        order: Tensor | None = None,
    ) -> None:
        self.rows, self.columns, self.entries = len(counts), columns, int(counts.sum())
        self.density = self.entries / max(self.rows * columns, 1)
        self.is_small = max(self.rows, self.columns, self.entries) < 2**31
        dtype = torch.int32 if self.is_small else torch.int64
        self.starts = counts.new_zeros(self.rows + 1, dtype=dtype)
        self.starts[1:] = counts.cumsum(0)
        self.column_dtype = torch.int16 if columns <= 2**15 else dtype
        if entry_columns is not None:
            self.narrow_columns = entry_columns.to(self.column_dtype)
        # Of a transposed matrix: where each entry's value is.
        self.order = None if order is None else order.to(dtype)
        # Whatever else a back end derives, so that it lives exactly as long as the pattern.
        self.memo: dict[Hashable, Any] = {}

    @cached_property
    def narrow_columns(self) -> Tensor:
        """The column of each entry, as int16 if that holds them."""
        return self.read_columns(self.column_dtype)

    @cached_property
    def entry_columns(self) -> Tensor:
        """The column of each entry, in the dtype of `starts`."""
        if self.column_dtype == self.starts.dtype:
            return self.narrow_columns
        return self.read_columns(self.starts.dtype)

    def read_columns(self, dtype: torch.dtype) -> Tensor:
        """The column of each entry, in a new tensor that is not kept."""
        return self.narrow_columns.to(dtype, copy=True)

    def entry_rows(self) -> Tensor:
        """The row of each entry, in a new tensor."""
        return torch.repeat_interleave(self.starts.diff(), output_size=self.entries)

    def positions(self) -> Tensor:
        """The flat position of each entry, in a new tensor."""
        return self.entry_rows().long().mul_(self.columns).add_(self.read_columns(torch.int64))

    def bitmap(self) -> Tensor:
        """The pattern as a contiguous bitmap. Do not keep it, or trust it to match `starts`."""
        if "bitmap" not in self.memo:
            self.memo["bitmap"] = bits.pack_positions(self.positions(), self.rows, self.columns)
        return self.memo["bitmap"]

    def used_columns(self) -> Tensor:
        """For each column, whether it has an entry."""
        used = self.starts.new_zeros(self.columns, dtype=torch.bool)
        return used.index_fill_(0, self.read_columns(torch.int64), True)

    @cached_property
    def transposed(self) -> "CompressedRows":
        """The transposed matrix, whose `order` leads to this one's values."""
        columns = self.read_columns(self.starts.dtype)
        order = columns.argsort(stable=True)
        counts = columns.bincount(minlength=self.columns)
        return CompressedRows(counts, self.entry_rows()[order], self.rows, order)


class BitmapRows(CompressedRows):
    """A pattern that is stored as a bitmap. It has indices only once a kernel asks for them."""

    def __init__(self, bitmap: Tensor, rows: int, columns: int, *, is_own: bool) -> None:
        super().__init__(bits.count_by_row(bitmap, rows, columns), None, columns)
        # Holding the caller's memory would keep this object in the cache for ever.
        self._own = bitmap if is_own else None
        self._storage, self._offset = weakref.ref(bitmap.untyped_storage()), bitmap.storage_offset()

    def bitmap(self) -> Tensor:
        if self._own is not None:
            return self._own
        storage, size = self._storage(), self.rows * bits.row_bytes(self.columns)
        if storage is None or storage.nbytes() < self._offset + size:
            raise MaskError(f"{_NAME} has been freed. Build the pattern again.")
        view = self.starts.new_empty(0, dtype=torch.uint8)
        return view.set_(storage, self._offset, (size,), (1,))

    def positions(self) -> Tensor:
        # A copy, so that what is checked is also what is read.
        bitmap = self.bitmap().clone()
        check_data(bitmap, self.rows, self.columns, _NAME)
        if not bits.count_by_row(bitmap, self.rows, self.columns).equal(self.starts.diff().long()):
            raise MaskError(
                f"{_NAME} was edited without torch's knowledge, through NumPy or `.data`. Build "
                "a new pattern instead."
            )
        return bits.unpack_positions(bitmap, self.rows, self.columns, self.entries)

    def read_columns(self, dtype: torch.dtype) -> Tensor:
        if "narrow_columns" in vars(self):
            return super().read_columns(dtype)
        return self.positions().remainder_(max(self.columns, 1)).to(dtype)

    def used_columns(self) -> Tensor:
        return bits.unpack_mask(self.bitmap(), self.rows, self.columns).any(0)


def from_data(data: Tensor, rows: int, columns: int, *, is_own: bool) -> CompressedRows:
    """The arrays for a pattern's checked data. `is_own` says that nobody else keeps it alive."""
    if data.dtype == torch.uint8:
        is_copied = not data.is_contiguous()
        return BitmapRows(data.contiguous(), rows, columns, is_own=is_own or is_copied)
    flat = data.long()
    return CompressedRows((flat // columns).bincount(minlength=rows), flat % columns, columns)


# Keyed by storage, since autograd and the compiler may pass an alias of the pattern's tensor.
_cache: "weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, tuple[int, CompressedRows]]]"
_cache = weakref.WeakKeyDictionary()


def compress(data: Tensor, rows: int, columns: int, device: torch.device) -> CompressedRows:
    """The arrays for a pattern's data on `device`; checked and built anew after an edit."""
    views = _cache.setdefault(data.untyped_storage(), {})
    key = (data.storage_offset(), data.shape, data.stride(), data.dtype, rows, columns, device)
    version, matrix = views.get(key, (None, None))
    if matrix is None or version != write_count(data):
        version = write_count(data)
        check_data(data, rows, columns, _NAME)
        moved = data.to(device)
        matrix = from_data(moved, rows, columns, is_own=moved is not data)
        views[key] = version, matrix
    return matrix
