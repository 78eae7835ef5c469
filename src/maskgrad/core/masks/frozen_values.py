"""The copy of a parameter's frozen elements that outlasts a step."""

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.distributed import local
from maskgrad.core.masks import bits
from maskgrad.errors import warn

# An element without a gradient moves by at most this many learning rates: RMSprop's goes 10.
_LONGEST_STEP = 20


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

    def restore_late(self, parameter: Tensor, name: str, learning_rate: float) -> None:
        """After a step that raised. Since then `parameter` may have been cast, or overwritten.

        A `load_state_dict` comes here before it writes. Other writes have to be told by their size.
        """
        values = local(parameter).data
        if values.shape != self._keep.shape or not _torch.has_values(values):
            return
        saved = torch.zeros_like(self._keep, dtype=self._dtype)
        bits.restore_dropped_(saved, self._keep, self._pieces)
        saved, is_frozen = saved.to(values), self._keep.to(values.device) == 0
        moved, *sizes = (
            part.abs().float().square().mean().sqrt()
            for part in ((values - saved)[is_frozen], saved[is_frozen], values)
        )
        is_far = bool(moved > max(sizes) / 2)
        if is_far and moved > _LONGEST_STEP * learning_rate:
            return
        values.copy_(torch.where(is_frozen, saved, values))
        if is_far:
            warn(
                f"{name}: a step was interrupted, and its frozen elements are back at their "
                "earlier values. If you have written to them since, write again."
            )
