"""A short way for a small eager product whose operands are like those of the one before.

Checking the operands takes longer than such a product, so a guard stands in for passed checks.
"""

import torch
from torch import Tensor

from maskgrad._torch import make_guard, may_skip_dispatcher, write_stamp
from maskgrad.kernels.compressed import compress


class CheckedOperands:
    """The kind of batch, and of two optional operands, that passed a product's checks."""

    def __init__(self, data: Tensor, rows: int, columns: int, *operands: Tensor | None) -> None:
        self.matrix = compress(data, rows, columns, data.device)
        self.gradient: CheckedOperands | None = None
        """The same for the product's backward pass."""
        self._stamp, self._missing = write_stamp(data), (operands[1] is None, operands[2] is None)
        self._guard = make_guard(*(tensor for tensor in operands if tensor is not None))

    def fits(self, data: Tensor, batch: Tensor, one: Tensor | None, other: Tensor | None) -> bool:
        """Whether these can go straight to a back end."""
        if self._guard is None or (one is None, other is None) != self._missing:
            return False
        given = [tensor for tensor in (batch, one, other) if tensor is not None]
        return self._guard(*given) and write_stamp(data) == self._stamp


def remember(
    data: Tensor, rows: int, columns: int, *operands: Tensor | None
) -> CheckedOperands | None:
    """After a product: its operands, if they reached the back end as they were."""
    if torch.is_autocast_enabled("cpu") or not may_skip_dispatcher(data, *operands):
        return None
    for tensor in (data, *operands):
        if tensor is not None and (
            tensor.is_neg() or not (tensor.is_cpu and tensor.is_contiguous())
        ):
            return None
    return CheckedOperands(data, rows, columns, *operands)
