"""A pattern in compressed sparse row (CSR) form, derived from its data on first use and cached.

Operators take only tensors, so they get the pattern's data and look these arrays up here. Indices
are built from a checked copy and never given to users, so an edit cannot make them unsafe. Two
forms are not copied, to save memory. Kernels that read a bitmap stay within `starts`, whatever its
bits say. Positions on an accelerator are read only by torch's operations, which check bounds.
"""

import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from maskgrad._torch import write_count
from maskgrad.errors import MaskError
from maskgrad.kernels.formats import bits
from maskgrad.kernels.formats.encoding import check_data, position_dtype

_NAME = "The pattern's data"


class CompressedRows:
    """Row `r` has the entries `starts[r] : starts[r + 1]`, sorted by their columns."""

    def __init__(self, counts: Tensor, entry_columns: Tensor | None, columns: int) -> None:
        self.rows, self.columns, self.entries = len(counts), columns, int(counts.sum())
        self.density = self.entries / max(self.rows * columns, 1)
        self.fits_int32 = max(self.rows, self.columns, self.entries) < 2**31
        dtype = torch.int32 if self.fits_int32 else torch.int64
        self.starts = counts.new_zeros(self.rows + 1, dtype=dtype)
        self.starts[1:] = counts.cumsum(0)
        self.column_dtype = torch.int16 if columns <= 2**15 else dtype
        # Back ends keep what they derive here, so that it is freed with the pattern.
        self.cache: dict[Hashable, Any] = {}
        if entry_columns is not None and entry_columns.is_cpu:
            self.narrow_columns = entry_columns.to(self.column_dtype)
        elif entry_columns is not None:
            self.cache["positions"] = self._flatten(entry_columns).to(
                position_dtype(self.rows, columns)
            )

    @cached_property
    def narrow_columns(self) -> Tensor:
        """The column of each entry, as int16 if that holds them. It is cached."""
        return self.read_columns(self.column_dtype)

    @cached_property
    def entry_columns(self) -> Tensor:
        """The column of each entry in the dtype of `starts`, as torch's sparse operations need."""
        return self.read_columns(self.starts.dtype)

    def cached_positions(self) -> Tensor:
        """The flat position of each entry, as int32 if that holds them. It is cached."""
        if "positions" not in self.cache:
            self.cache["positions"] = self.positions().to(position_dtype(self.rows, self.columns))
        return self.cache["positions"]

    def bitmap(self) -> Tensor:
        """Return a contiguous bitmap. Do not keep it, and do not assume it matches `starts`."""
        if "bitmap" not in self.cache:
            self.cache["bitmap"] = bits.pack_positions(self.positions(), self.rows, self.columns)
        return self.cache["bitmap"]

    def bitmap_memory(self) -> Tensor | UntypedStorage:
        """Return the bitmap or just its storage, which is quicker, for its `data_ptr()`."""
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
        return self.cached_positions().to(torch.int64, copy=True)

    def entries_of(self, first_row: int, rows: int) -> slice:
        """Return the range of entries in some rows. It is cached, to wait for a device once."""
        if rows == self.rows:
            return slice(0, self.entries)
        if (key := ("range", first_row, rows)) not in self.cache:
            self.cache[key] = slice(int(self.starts[first_row]), int(self.starts[first_row + rows]))
        return self.cache[key]

    def used_columns(self) -> Tensor:
        """For each column, whether it has an entry."""
        used = self.starts.new_zeros(self.columns, dtype=torch.bool)
        return used.index_fill_(0, self.read_columns(torch.int64), True)

    def _flatten(self, entry_columns: Tensor) -> Tensor:
        return self.entry_rows().long().mul_(self.columns).add_(entry_columns)


class _WeakData:
    """A weak reference to a pattern's data. A strong one would keep it in `_cache` for ever."""

    def __init__(self, data: Tensor, *, owns_data: bool) -> None:
        self._own = data.contiguous() if owns_data or not data.is_contiguous() else None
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

    def __init__(self, data: Tensor, rows: int, columns: int, *, owns_data: bool) -> None:
        super().__init__((data.long() // columns).bincount(minlength=rows), None, columns)
        self._data = _WeakData(data, owns_data=owns_data)

    def cached_positions(self) -> Tensor:
        return self._data.read()


class _BitmapRows(CompressedRows):
    """A pattern that is stored as a bitmap. It has indices only once a kernel asks for them."""

    def __init__(self, data: Tensor, rows: int, columns: int, *, owns_data: bool) -> None:
        super().__init__(bits.count_by_row(data, rows, columns), None, columns)
        self._data = _WeakData(data, owns_data=owns_data)

    def bitmap(self) -> Tensor:
        return self._data.read()

    def bitmap_memory(self) -> Tensor | UntypedStorage:
        return self._data.memory()

    def positions(self) -> Tensor:
        if "narrow_columns" in vars(self) or "positions" in self.cache:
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


def from_data(data: Tensor, rows: int, columns: int, *, owns_data: bool) -> CompressedRows:
    """Build the arrays for checked data. With `owns_data`, they keep it alive."""
    if data.dtype == torch.uint8:
        return _BitmapRows(data, rows, columns, owns_data=owns_data)
    if not data.is_cpu:
        return _DeviceRows(data, rows, columns, owns_data=owns_data)
    flat = data.long()
    return CompressedRows((flat // columns).bincount(minlength=rows), flat % columns, columns)


# Keyed by storage, since autograd and the compiler may pass an alias of the pattern's tensor.
_cache: "weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, tuple[int, CompressedRows]]]"
_cache = weakref.WeakKeyDictionary()


def compressed_rows(data: Tensor, rows: int, columns: int, device: torch.device) -> CompressedRows:
    """Return the cached arrays for a pattern's data on `device`. An edit rebuilds them."""
    views = _cache.setdefault(data.untyped_storage(), {})
    key = (data.storage_offset(), data.shape, data.stride(), data.dtype, rows, columns, device)
    version, matrix = views.get(key, (None, None))
    if matrix is None or version != write_count(data):
        version = write_count(data)
        check_data(data, rows, columns, _NAME)
        moved = data.to(device)
        matrix = from_data(moved, rows, columns, owns_data=moved is not data)
        views[key] = version, matrix
    return matrix
