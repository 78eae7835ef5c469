"""Which elements of a matrix exist."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels import bits


class Pattern:
    """The entries of a `(rows, columns)` matrix, given by their sorted, flat, row-major positions.

    They are kept in one 1-D tensor, `data`, in whichever form is smaller: the positions as int32
    (int64 if they need it), or from about 3% density a uint8 bitmap. Its dtype and length follow
    from the shape and the number of entries, and equal patterns have equal data.

    A new pattern is a private copy on the CPU. It serves values on any device.

    >>> import torch
    >>> from maskgrad.kernels import Pattern
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> pattern.coordinates()
    (tensor([0, 1, 1]), tensor([1, 0, 2]))
    >>> pattern.data
    tensor([2, 5], dtype=torch.uint8)
    """

    def __init__(self, positions: Tensor, shape: Sequence[int], name: str = "positions") -> None:
        self.rows, self.columns = (int(size) for size in shape)
        check_positions(positions, self.rows, self.columns, name)
        self.entries = len(positions)
        # Autograd could not save an inference tensor, and its edits would go uncounted.
        with torch.inference_mode(False):
            self.data = encode(positions.cpu(), self.rows, self.columns)

    @classmethod
    def from_data(cls, data: Tensor, shape: Sequence[int], name: str = "pattern") -> "Pattern":
        """The pattern whose `data` this is, checked. It shares the tensor's memory and device."""
        pattern = cls.__new__(cls)
        pattern._adopt(data, shape, name)
        return pattern

    def _adopt(self, data: Tensor, shape: Sequence[int], name: str) -> None:
        self.rows, self.columns = (int(size) for size in shape)
        self.entries = check_data(data, self.rows, self.columns, name)
        with torch.inference_mode(False):
            self.data = data.clone() if data.is_inference() else data.detach()
            if data.dtype != _storage_dtype(self.entries, self.rows, self.columns):
                self.data = encode(self._positions_on(data.device), self.rows, self.columns)

    def to(self, device: torch.device | str) -> "Pattern":
        """The same pattern with its `data` on `device`. The meta device would lose it, so stays."""
        with torch.inference_mode(False):
            data = self.data if torch.device(device).type == "meta" else self.data.to(device)
        if data is self.data:
            return self
        moved = Pattern.__new__(Pattern)
        vars(moved).update(vars(self), data=data)
        return moved

    @property
    def positions(self) -> Tensor:
        """The flat positions, as int64 on the CPU. Each read derives a new tensor."""
        positions = self._positions_on(torch.device("cpu"))
        return positions.clone() if positions is self.data else positions

    def _positions_on(self, device: torch.device) -> Tensor:
        data = self.data.to(device)
        if data.dtype != torch.uint8:
            return data.long()
        return bits.unpack_positions(data, self.rows, self.columns, self.entries)

    @property
    def shape(self) -> tuple[int, int]:
        """`(rows, columns)`."""
        return self.rows, self.columns

    def __len__(self) -> int:
        return self.entries

    def __repr__(self) -> str:
        return f"Pattern({len(self)} of {self.rows} x {self.columns})"

    def __getstate__(self) -> tuple[Tensor, tuple[int, int]]:
        return self.data, self.shape

    def __setstate__(self, state: tuple[Tensor, tuple[int, int]]) -> None:
        self._adopt(*state, "The stored pattern")

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry."""
        positions = self.positions
        return positions // self.columns, positions % self.columns

    def to_mask(self) -> Tensor:
        """A boolean matrix that is true at the entries, on the device of `data`."""
        if self.data.dtype == torch.uint8:
            return bits.unpack_mask(self.data, self.rows, self.columns).contiguous()
        return self.to_dense(self.data.new_ones(self.entries, dtype=torch.bool))

    def to_dense(self, values: Tensor) -> Tensor:
        """The matrix that has `values` at the positions and zeros elsewhere; differentiable."""
        self.check_values(values)
        flat = values.new_zeros(self.rows * self.columns)
        if values.is_meta:
            positions = values.new_empty(self.entries, dtype=torch.int64)
        else:
            positions = self._positions_on(values.device)
        return flat.scatter(0, positions, values).view(self.shape)

    def gather(self, dense: Tensor) -> Tensor:
        """The values at the positions of a tensor with the matrix's elements; differentiable."""
        check_shape("The flattened weight", dense.reshape(-1), (self.rows * self.columns,))
        if dense.is_meta:
            return dense.reshape(-1)[: self.entries].clone()
        return dense.reshape(-1).index_select(0, self._positions_on(dense.device))

    def check_values(self, values: Tensor) -> None:
        """Refuse a tensor that has not exactly one value for each entry."""
        check_shape("values", values, (self.entries,))


def encode(positions: Tensor, rows: int, columns: int) -> Tensor:
    """A pattern's `data` for checked positions, as a new tensor."""
    dtype = _storage_dtype(len(positions), rows, columns)
    if dtype == torch.uint8:
        return bits.pack_positions(positions, rows, columns)
    return positions.to(dtype, copy=True)


def _storage_dtype(entries: int, rows: int, columns: int) -> torch.dtype:
    index = torch.int32 if rows * columns <= 2**31 else torch.int64
    return torch.uint8 if rows * bits.row_bytes(columns) < entries * index.itemsize else index


def check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    """Refuse an operand whose shape does not fit the pattern."""
    if tensor.shape != expected:
        raise MaskError(
            f"{name} has shape {tuple(tensor.shape)}, but the pattern needs {tuple(expected)}. "
            "Pass a tensor of that shape."
        )


def check_data(data: Tensor, rows: int, columns: int, name: str) -> int:
    """The number of entries in either form of `data`, which is refused if it is damaged."""
    if not isinstance(data, Tensor) or data.dtype != torch.uint8:
        check_positions(data, rows, columns, name)
        return len(data)
    _check_sizes(rows, columns, name)
    width = bits.row_bytes(columns)
    if data.layout != torch.strided or data.is_meta:
        problem = "is a sparse or meta tensor"
    elif data.shape != (rows * width,):
        problem = f"has shape {tuple(data.shape)}"
    elif columns % 8 and bool((data[width - 1 :: width] >> columns % 8).any()):
        problem = "has bits set beyond the last column"
    else:
        return int(bits.count_by_row(data, rows, columns).sum())
    raise MaskError(
        f"{name} {problem}, but a pattern of shape ({rows}, {columns}) needs a 1-D bitmap with "
        f"{width} bytes for each row. Build the pattern again, or load an undamaged checkpoint."
    )


def check_positions(positions: Tensor, rows: int, columns: int, name: str) -> None:
    """Refuse anything that could send a kernel outside its buffers."""
    _check_sizes(rows, columns, name)
    size = rows * columns
    if not isinstance(positions, Tensor):
        problem = f"is a {type(positions).__name__}"
    elif positions.dtype not in (torch.int32, torch.int64):
        problem = f"has dtype {positions.dtype}"
    elif positions.layout != torch.strided or positions.is_meta:
        problem = "is a sparse or meta tensor"
    elif positions.dim() != 1:
        problem = f"has shape {tuple(positions.shape)}"
    elif not bool((positions[1:] > positions[:-1]).all()):
        problem = "is not sorted, or repeats a position"
    elif len(positions) and not 0 <= int(positions[0]) <= int(positions[-1]) < size:
        problem = f"runs from {int(positions[0])} to {int(positions[-1])}"
    else:
        return
    raise MaskError(
        f"{name} {problem}, but a pattern of shape ({rows}, {columns}) needs a 1-D int64 tensor "
        f"of increasing flat positions from 0 to {size - 1}. Build the pattern again, or load an "
        "undamaged checkpoint."
    )


def _check_sizes(rows: int, columns: int, name: str) -> None:
    if min(rows, columns) < 0 or rows * columns >= 2**63:
        raise MaskError(
            f"{name}: a pattern cannot have shape ({rows}, {columns}). Use sizes that are not "
            "negative, with a product below 2**63."
        )
