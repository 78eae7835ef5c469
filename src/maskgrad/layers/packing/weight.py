"""A weight split into trainable values and a fixed rest."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.changes import State
from maskgrad.core.protocol import Masks
from maskgrad.errors import warn
from maskgrad.kernels import Pattern
from maskgrad.kernels.patched import patch_


class PackedWeight:
    """All of a packed weight but its values. Pickles name this class.

    None of it is a buffer, because DDP would broadcast that before every forward pass.
    """

    def __init__(self, weight: Tensor, state: State, name: str) -> None:
        self.name = name
        self.shape = tuple(weight.shape)
        self.strides = torch.empty_like(weight, device="meta").stride()
        positions = state.trainable.flatten().nonzero().flatten()
        self.pattern = Pattern(positions, (self.shape[0], math.prod(self.shape[1:])))
        self.has_frozen = bool((state.frozen & ~state.pruned).any())
        self.base = weight.detach().contiguous() if self.has_frozen else weight.new_empty(0)
        """The full tensor, stale at the trainable positions; else empty, for its dtype."""
        self.places = self.pattern.positions.to(weight.device)
        # With one kind of mask in use, the pattern says it all.
        mixed = state.frozen.any() and state.pruned.any()
        self._masks = (state.frozen.cpu(), state.pruned.cpu()) if mixed else None
        self._clean_stamp = _torch.write_stamp(self.base)
        self.transposed: tuple[Pattern, Tensor] | None = None

    def prepare_transposed(self) -> None:
        """Keep the pattern of the transpose too, with the order of the values in it."""
        rows, columns = self.pattern.coordinates()
        positions, order = (columns * self.pattern.rows + rows).sort()
        self.transposed = Pattern(positions, self.pattern.shape[::-1]), order.to(self.base.device)

    def masks(self) -> Masks:
        """As they were before packing, overlap included."""
        device = "cpu" if self.base.is_meta else self.base.device
        if self._masks:
            return Masks(*(mask.to(device) for mask in self._masks))
        held = torch.ones(math.prod(self.shape), dtype=torch.bool, device=device)
        held = held.index_fill_(0, self.pattern.positions.to(device), False).view(self.shape)
        nothing = torch.zeros_like(held)
        return Masks(held, nothing) if self.has_frozen else Masks(nothing, held)

    def sweep(self) -> None:
        """Zero what was written to pruned elements through a `state_dict`, which shares `base`."""
        if self._masks is None or not self.has_frozen or torch.compiler.is_compiling():
            return
        with _torch.outside_transforms():
            stamp = _torch.write_stamp(self.base)
            if stamp != self._clean_stamp and _torch.has_values(self.base):
                self._clean_stamp, pruned = stamp, self.masks().pruned
                if self.base[pruned].any():
                    self.base.data.masked_fill_(pruned, 0)
                    warn(f"{self.name}: values written to its pruned elements were discarded.")

    def dense(self, values: Tensor) -> Tensor:
        """A new tensor, differentiable with respect to `values`."""
        self.sweep()
        values = values.to(self.base.dtype)
        rest = self.base.view(-1) if self.has_frozen else values.new_zeros(math.prod(self.shape))
        return rest.scatter(0, self.places, values).view(self.shape)

    def current(self, values: Tensor) -> Tensor:
        """The full tensor itself, brought up to date. It needs frozen elements."""
        self.sweep()
        return patch_(self.base, self.places, values).detach()

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        self.set_base(function(self.base))

    def set_base(self, base: Tensor) -> None:
        self.base = base.contiguous()
        self.places = self.pattern.positions.to(base.device)
        if self.transposed and self.transposed[1].device != base.device:
            self.prepare_transposed()
