"""The copy of a parameter's frozen elements that outlasts a step."""

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import local
from maskgrad.core.masks.tensors import bits


class FrozenValues:
    """The elements of `parameter` that `keep` drops, as they are now."""

    def __init__(self, parameter: Tensor, keep: Tensor) -> None:
        values = local(parameter)
        self._keep, self._dtype = keep, values.dtype
        self._pieces = bits.save_dropped(values, keep)
        self._stamp = _torch.write_stamp(values)

    def restore(self, parameter: Tensor) -> None:
        """Put them back, and leave all other elements alone."""
        values = local(parameter)
        # Through `.data`: a pending backward pass needs no warning about values put back.
        bits.restore_dropped_(values.data, self._keep, self._pieces)
        self._stamp = _torch.write_stamp(values)

    def is_outdated(self, parameter: Tensor) -> bool:
        """Whether this process has written to `parameter` since they were saved or restored."""
        return self._stamp != _torch.write_stamp(local(parameter))

    def restore_after_cast(self, parameter: Tensor) -> Tensor | None:
        """`restore`, for a parameter that may have another dtype, device or layout by now.

        Returns whether that has changed them by more than half their size, on the device.
        """
        values = local(parameter).data
        if values.shape != self._keep.shape or not _torch.has_values(values):
            return None
        saved = torch.zeros_like(self._keep, dtype=self._dtype)
        bits.restore_dropped_(saved, self._keep, self._pieces)
        saved, is_frozen = saved.to(values), self._keep.to(values.device) == 0
        change = torch.where(is_frozen, values - saved, 0)
        values.copy_(torch.where(is_frozen, saved, values))
        return change.abs().max() > saved.abs().max() / 2 if values.numel() else None
