"""Which elements of a matrix exist."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskgrad._torch import is_transforming
from maskgrad.kernels.formats import (
    bits,
    check_data,
    check_positions,
    check_shape,
    encode,
    storage_dtype,
)
from maskgrad.kernels.ops import TO_DENSE, CheckedOperands, is_exporting_onnx

# Smaller matrices are copied by torch, which is quicker than importing Numba.
_MIN_KERNEL_ELEMENTS = 1 << 12


class Pattern:
    """The entries of a `(rows, columns)` matrix, given by their sorted, flat, row-major positions.

    They are kept in one 1-D tensor, `data`, in whichever form is smaller: the positions as int32
    (int64 if they need it), or from about 3% density a uint8 bitmap. Its dtype and length follow
    from the shape and the number of entries, and equal patterns have equal data.

    A new pattern is a private copy on the CPU. It works with values on any device, and keeps its
    indices there for as long as it lives. To free them sooner, use `pattern.to(device)` instead.

    >>> import torch
    >>> from maskgrad.kernels import Pattern
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> pattern.coordinates()
    (tensor([0, 1, 1]), tensor([1, 0, 2]))
    >>> pattern.data
    tensor([2, 5], dtype=torch.uint8)
    """

    last_call: CheckedOperands | None = None
    """The operands of the last small `linear` call, so that the next one can skip its checks."""

    def __init__(self, positions: Tensor, shape: Sequence[int], name: str = "positions") -> None:
        self.rows, self.columns = (int(size) for size in shape)
        check_positions(positions, self.rows, self.columns, name)
        self.entries = len(positions)
        # Autograd could not save an inference tensor, and its edits would go uncounted.
        with torch.inference_mode(False):
            self.data = encode(positions.cpu(), self.rows, self.columns)

    @classmethod
    def from_data(cls, data: Tensor, shape: Sequence[int], name: str = "pattern") -> "Pattern":
        """Check a pattern's `data` and wrap it. The tensor is not copied."""
        pattern = cls.__new__(cls)
        pattern._adopt(data, shape, name)
        return pattern

    def _adopt(self, data: Tensor, shape: Sequence[int], name: str) -> None:
        self.rows, self.columns = (int(size) for size in shape)
        self.entries = check_data(data, self.rows, self.columns, name)
        with torch.inference_mode(False):
            self.data = data.clone() if data.is_inference() else data.detach()
            if data.dtype != storage_dtype(self.entries, self.rows, self.columns):
                self.data = encode(self._positions_on(data.device), self.rows, self.columns)

    def to(self, device: torch.device | str) -> "Pattern":
        """Return the pattern with its `data` on `device`, or on the CPU if that is `meta`."""
        with torch.inference_mode(False):
            data = self.data.to("cpu" if torch.device(device).type == "meta" else device)
        if data is self.data:
            return self
        moved = Pattern.__new__(Pattern)
        vars(moved).update(vars(self), data=data, last_call=None)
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
        mask = self.data.new_zeros(self.rows * self.columns, dtype=torch.bool)
        return mask.index_fill_(0, self.data.long(), True).view(self.shape)

    def to_dense(self, values: Tensor, base: Tensor | None = None) -> Tensor:
        """A new matrix with `values` at the entries, and zeros or the elements of `base` elsewhere.

        It is differentiable.
        """
        if is_exporting_onnx() and self.data.dtype == torch.uint8:
            # ONNX has no `nonzero` of a fixed size. Runtimes fold all this when they load the file.
            mask = self.to_mask().flatten()
            found = values[(mask.cumsum(0) - 1).clamp(min=0)]
            return found.where(mask, 0 if base is None else base.reshape(-1)).view(self.shape)
        if not self._can_use_operators(values):
            self.check_values(values)
            flat = values.new_zeros(self.rows * self.columns) if base is None else base.reshape(-1)
            return flat.scatter(0, self._index_for(values), values).view(self.shape)
        weight = TO_DENSE.forward(values, self.data, self.rows, self.columns)
        if base is None:
            return weight
        return weight.where(self.to_mask().to(base.device), base.reshape(self.shape))

    def gather(self, dense: Tensor) -> Tensor:
        """The values at the entries of a tensor with the matrix's elements; differentiable."""
        if self._can_use_operators(dense):
            return TO_DENSE.adjoint(dense.reshape(self.shape), self.data, *self.shape, self.entries)
        return dense.reshape(self.rows * self.columns).index_select(0, self._index_for(dense))

    def _can_use_operators(self, tensor: Tensor) -> bool:
        if isinstance(tensor, torch.fx.Proxy):
            return True
        if self.data.dtype != torch.uint8 or tensor.is_meta or is_transforming():
            return False
        if torch.compiler.is_exporting() or not tensor.is_floating_point():
            return False
        return not tensor.is_cpu or self.rows * self.columns >= _MIN_KERNEL_ELEMENTS

    def _index_for(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return tensor.new_empty(self.entries, dtype=torch.int64)
        return self._positions_on(tensor.device)

    def equals(self, other: "Pattern") -> bool:
        """Whether both have the same shape and entries, on whichever devices they are."""
        return self.shape == other.shape and self.data.equal(other.data.to(self.data.device))

    def check_values(self, values: Tensor) -> None:
        """Raise unless `values` has exactly one value for each entry."""
        check_shape("values", values, (self.entries,))
