"""What the back ends read of a pattern, derived from its data on first need and cached.

Operators can take only tensors, so they are handed the data and look the arrays up here. Indices
are built from a checked copy and never handed out, so no edit can make them unsafe. A bitmap is not
copied, which would double its cost: whoever reads it stays within `starts`, whatever its bits say.
Nor are positions on an accelerator, where only torch's own operations read them.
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
from maskgrad.kernels.forms import check_data, position_dtype

_NAME = "The pattern's data"


class CompressedRows:
    """Row `r` has the entries `starts[r] : starts[r + 1]`, sorted by their columns."""

    def __init__(self, counts: Tensor, entry_columns: Tensor | None, columns: int) -> None:
        self.rows, self.columns, self.entries = len(counts), columns, int(counts.sum())
        self.density = self.entries / max(self.rows * columns, 1)
        self.is_small = max(self.rows, self.columns, self.entries) < 2**31
        dtype = torch.int32 if self.is_small else torch.int64
        self.starts = counts.new_zeros(self.rows + 1, dtype=dtype)
        self.starts[1:] = counts.cumsum(0)
        self.column_dtype = torch.int16 if columns <= 2**15 else dtype
        # Whatever else a back end derives, so that it lives exactly as long as the pattern.
        self.memo: dict[Hashable, Any] = {}
        if entry_columns is not None and entry_columns.is_cpu:
            self.narrow_columns = entry_columns.to(self.column_dtype)
        elif entry_columns is not None:
            self.memo["places"] = self._flatten(entry_columns).to(
                position_dtype(self.rows, columns)
            )

    @cached_property
    def narrow_columns(self) -> Tensor:
        """The column of each entry, as int16 if that holds them. It is kept."""
        return self.read_columns(self.column_dtype)

    @cached_property
    def entry_columns(self) -> Tensor:
        """The same in the dtype of `starts`, as torch's sparse operations need it."""
        return self.read_columns(self.starts.dtype)

    def places(self) -> Tensor:
        """The flat position of each entry, as int32 if that holds them. It is kept."""
        if "places" not in self.memo:
            self.memo["places"] = self.positions().to(position_dtype(self.rows, self.columns))
        return self.memo["places"]

    def bitmap(self) -> Tensor:
        """The pattern as a contiguous bitmap. Do not hold it, or trust it to match `starts`."""
        if "bitmap" not in self.memo:
            self.memo["bitmap"] = bits.pack_positions(self.positions(), self.rows, self.columns)
        return self.memo["bitmap"]

    def bitmap_memory(self) -> Tensor | UntypedStorage:
        """The same for a kernel, which needs only `data_ptr()`. Making a tensor takes time."""
        return self.bitmap()

    def read_columns(self, dtype: torch.dtype) -> Tensor:
        """The column of each entry, in a new tensor."""
        if "narrow_columns" in vars(self):
            return self.narrow_columns.to(dtype, copy=True)
        return self.positions().remainder_(max(self.columns, 1)).to(dtype)

    def entry_rows(self) -> Tensor:
        """The row of each entry, in a new tensor."""
        return torch.repeat_interleave(self.starts.diff(), output_size=self.entries)

    def positions(self) -> Tensor:
        """The flat position of each entry, in a new int64 tensor."""
        if "narrow_columns" in vars(self):
            return self._flatten(self.narrow_columns)
        return self.places().to(torch.int64, copy=True)

    def entries_of(self, first_row: int, rows: int) -> slice:
        """The entries that some rows have. They are remembered, so a device is asked only once."""
        if rows == self.rows:
            return slice(0, self.entries)
        if (key := ("range", first_row, rows)) not in self.memo:
            self.memo[key] = slice(int(self.starts[first_row]), int(self.starts[first_row + rows]))
        return self.memo[key]

    def used_columns(self) -> Tensor:
        """For each column, whether it has an entry."""
        used = self.starts.new_zeros(self.columns, dtype=torch.bool)
        return used.index_fill_(0, self.read_columns(torch.int64), True)

    def _flatten(self, entry_columns: Tensor) -> Tensor:
        return self.entry_rows().long().mul_(self.columns).add_(entry_columns)


class _BorrowedData:
    """A pattern's data, without a claim on it: that would keep its arrays in the cache for ever."""

    def __init__(self, data: Tensor, *, is_own: bool) -> None:
        self._own = data.contiguous() if is_own or not data.is_contiguous() else None
        self._storage = weakref.ref(data.untyped_storage())
        self._offset, self._length, self._dtype = data.storage_offset(), len(data), data.dtype

    def read(self) -> Tensor:
        if self._own is not None:
            return self._own
        storage = self._find_storage()
        view = torch.empty(0, dtype=self._dtype, device=storage.device)
        return view.set_(storage, self._offset, (self._length,), (1,))

    def memory(self) -> Tensor | UntypedStorage:
        return self._find_storage() if self._own is None and not self._offset else self.read()

    def _find_storage(self) -> UntypedStorage:
        storage, end = self._storage(), (self._offset + self._length) * self._dtype.itemsize
        if storage is None or storage.nbytes() < end:
            raise MaskError(f"{_NAME} has been freed. Build the pattern again.")
        return storage


class _DeviceRows(CompressedRows):
    """A pattern that is stored as positions on an accelerator."""

    def __init__(self, data: Tensor, rows: int, columns: int, *, is_own: bool) -> None:
        super().__init__((data.long() // columns).bincount(minlength=rows), None, columns)
        self._data = _BorrowedData(data, is_own=is_own)

    def places(self) -> Tensor:
        return self._data.read()


class _BitmapRows(CompressedRows):
    """A pattern that is stored as a bitmap. It has indices only once a kernel asks for them."""

    def __init__(self, data: Tensor, rows: int, columns: int, *, is_own: bool) -> None:
        super().__init__(bits.count_by_row(data, rows, columns), None, columns)
        self._data = _BorrowedData(data, is_own=is_own)

    def bitmap(self) -> Tensor:
        return self._data.read()

    def bitmap_memory(self) -> Tensor | UntypedStorage:
        return self._data.memory()

    def positions(self) -> Tensor:
        if "narrow_columns" in vars(self) or "places" in self.memo:
            return super().positions()
        # A copy, so that what is checked is also what is read.
        bitmap = self.bitmap().clone()
        check_data(bitmap, self.rows, self.columns, _NAME)
        if not bits.count_by_row(bitmap, self.rows, self.columns).equal(self.starts.diff().long()):
            raise MaskError(
                f"{_NAME} was edited without torch's knowledge, through NumPy or `.data`. Build "
                "a new pattern instead."
            )
        return bits.unpack_positions(bitmap, self.rows, self.columns, self.entries)

    def used_columns(self) -> Tensor:
        return bits.unpack_mask(self.bitmap(), self.rows, self.columns).any(0)


def from_data(data: Tensor, rows: int, columns: int, *, is_own: bool) -> CompressedRows:
    """The arrays for a pattern's checked data. `is_own` says that nobody else keeps it alive."""
    if data.dtype == torch.uint8:
        return _BitmapRows(data, rows, columns, is_own=is_own)
    if not data.is_cpu:
        return _DeviceRows(data, rows, columns, is_own=is_own)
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
