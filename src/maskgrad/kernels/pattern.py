"""Which elements of a matrix exist."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskgrad.errors import MaskError


class Pattern:
    """The sorted, flat, row-major `positions` of the entries of a `(rows, columns)` matrix.

    A pattern keeps a private copy of the positions on the CPU, whatever the device of the values,
    so `.to()` and `to_empty()` have nothing to move or to lose. To change a pattern, make another.

    >>> import torch
    >>> from maskgrad.kernels import Pattern
    >>> pattern = Pattern(torch.tensor([1, 3, 5]), (2, 3))
    >>> pattern.coordinates()
    (tensor([0, 1, 1]), tensor([1, 0, 2]))
    """

    def __init__(self, positions: Tensor, shape: Sequence[int], name: str = "positions") -> None:
        self.rows, self.columns = (int(size) for size in shape)
        check_positions(positions, self.rows, self.columns, name)
        # Autograd could not save an inference tensor, and its edits would go uncounted.
        with torch.inference_mode(False):
            self.data = positions.to("cpu", torch.int64, copy=True)

    @classmethod
    def from_data(cls, data: Tensor, shape: Sequence[int], name: str = "pattern") -> "Pattern":
        """The pattern whose `data` this is, checked. It shares the tensor's memory and device."""
        pattern = cls.__new__(cls)
        pattern.rows, pattern.columns = (int(size) for size in shape)
        check_positions(data, pattern.rows, pattern.columns, name)
        with torch.inference_mode(False):
            pattern.data = data.clone() if data.is_inference() else data.detach()
        return pattern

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
        """The flat positions, as int64 on the CPU. They are derived anew by each read."""
        return self.data.cpu().long()

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"Pattern({len(self)} of {self.rows} x {self.columns})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, which checks a file's content and undoes any `map_location`.
        return Pattern, (self.positions, self.shape)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry."""
        return self.positions // self.columns, self.positions % self.columns

    def to_dense(self, values: Tensor) -> Tensor:
        """The matrix that has `values` at the positions and zeros elsewhere; differentiable."""
        self.check_values(values)
        flat = values.new_zeros(self.rows * self.columns)
        return flat.index_put((self.positions.to(values.device),), values).view(self.shape)

    def check_values(self, values: Tensor) -> None:
        check_shape("values", values, (self.data.shape[0],))


def check_shape(name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise MaskError(
            f"{name} has shape {tuple(tensor.shape)}, but the pattern needs {tuple(expected)}. "
            "Pass a tensor of that shape."
        )


def check_positions(positions: Tensor, rows: int, columns: int, name: str) -> None:
    """Refuse anything that could send a kernel outside its buffers."""
    size = rows * columns
    if min(rows, columns) < 0 or size >= 2**63:
        raise MaskError(
            f"{name}: a pattern cannot have shape ({rows}, {columns}). Use sizes that are not "
            "negative, with a product below 2**63."
        )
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
