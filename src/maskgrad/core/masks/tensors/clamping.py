"""Clamping one parameter to its bounds."""

import torch
from torch import Tensor

from maskgrad.core.distributed import is_sharded, local, placed_like
from maskgrad.core.masks.tensors.limits import Bounds, Limit
from maskgrad.core.selection import SparseStorage


class Clamp:
    """A parameter's bounds, lined up with its stored values. Pickles name this class.

    Attributes:
        storages: Those that lead from the dense weight to the parameter, if any.
    """

    def __init__(self, bounds: Bounds, storages: tuple[SparseStorage, ...]) -> None:
        self.bounds = bounds
        self.storages = storages
        self._key: tuple[object, ...] = ()
        self._limits: list[float | Tensor | None] = []

    def __reduce__(self) -> tuple[object, ...]:
        return Clamp, (self.bounds, self.storages)

    def apply(self, parameter: Tensor, values: Tensor) -> None:
        """Clamp `values` in place, which are shaped like this rank's part of `parameter`."""
        low, high = self._lined_up(parameter)
        if isinstance(low, Tensor) == isinstance(high, Tensor):
            values.clamp_(low, high)  # type: ignore[arg-type]
        else:
            # Torch takes two numbers or two tensors.
            for side, limit in (("min", low), ("max", high)):
                if limit is not None:
                    values.clamp_(**{side: limit})  # type: ignore[arg-type]

    def _lined_up(self, parameter: Tensor) -> list[float | Tensor | None]:
        patterns = (storage.pattern for storage in self.storages)
        key = (parameter.dtype, parameter.device, is_sharded(parameter), *patterns)
        if key != self._key:
            with torch.inference_mode(False):
                sides = (self.bounds.min, self.bounds.max)
                self._limits = [self._stored_limit(limit, parameter) for limit in sides]
            self._key = key
        return self._limits

    def _stored_limit(self, limit: Limit, parameter: Tensor) -> float | Tensor | None:
        if limit.is_open:
            return None
        if limit.positions is None and isinstance(limit.base, float):
            largest = torch.finfo(parameter.dtype).max
            return min(max(limit.base, -largest), largest)
        if self.storages:
            positions = self.storages[0].pattern.positions
            for inner in self.storages[1:]:
                positions = positions[inner.pattern.positions]
            found = limit.at(positions, self.bounds.shape)
        else:
            found = torch.as_tensor(limit.dense(self.bounds.shape))
        found = found.to(parameter.dtype)
        if is_sharded(parameter):
            return local(placed_like(found.expand(parameter.shape), parameter))
        return found.to(parameter.device)
