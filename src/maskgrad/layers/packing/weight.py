"""The storage of a packed weight: trainable values in a parameter, and a fixed rest."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.masks import MaskState
from maskgrad.core.selection import Masks, Owner, Shape, SparseStorage
from maskgrad.errors import MaskError, warn
from maskgrad.kernels import Pattern, patch_


class PackedWeight(SparseStorage):
    """All of a packed weight but its values. Pickles name this class.

    The *base* is the full tensor, stale at the trainable positions. Without frozen elements it is
    empty, and only keeps the weight's dtype. It is the module's buffer `<weight>_base`.
    """

    kind = "packed"
    has_fixed_masks = True

    def __init__(self, weight: Tensor, masks: MaskState, name: str) -> None:
        shape = tuple(weight.shape)
        positions = masks.trainable.flatten().nonzero().flatten()
        super().__init__(shape, Pattern(positions, (shape[0], math.prod(shape[1:]))))
        self.name = name
        self.strides = torch.empty_like(weight, device="meta").stride()
        self.has_frozen = bool((masks.frozen & ~masks.pruned).any())
        self.first_base: Tensor | None
        """The base, until the first module takes it over."""
        self.first_base = weight.detach().contiguous() if self.has_frozen else weight.new_empty(0)
        self.places = self.pattern.positions.to(weight.device)
        # With one kind of mask in use, the pattern says it all.
        mixed = masks.frozen.any() and masks.pruned.any()
        self._masks = (masks.frozen.cpu(), masks.pruned.cpu()) if mixed else None
        self._clean_stamp = _torch.write_stamp(self.first_base)
        self.transposed: tuple[Pattern, Tensor] | None = None

    def __setstate__(self, attributes: dict[str, object]) -> None:
        # Version 0.1 kept the base here for good.
        self.__dict__.update({"first_base" if k == "base" else k: v for k, v in attributes.items()})

    @property
    def mask_shape(self) -> Shape:
        return self.shape

    def attribute(self, name: str) -> str:
        return name.removesuffix("_values")

    def weight_name(self, name: str) -> str:
        return self.attribute(name)

    def state_keys(self, name: str) -> list[str]:
        return [name, self.attribute(name), f"{self.attribute(name)}_positions"]

    def buffer_names(self, name: str) -> list[str]:
        return [f"{self.attribute(name)}_{ending}" for ending in ("pattern", "base")]

    def read(self, module: nn.Module, name: str, values: Tensor) -> Tensor:
        """A new dense tensor, differentiable with respect to `values`."""
        base = self.base((module, name))
        values = values.to(base.dtype)
        rest = base.view(-1) if self.has_frozen else values.new_zeros(math.prod(self.shape))
        return rest.scatter(0, self.places, values).view(self.shape)

    def fixed_masks(self) -> Masks:
        """As they were before packing, overlap included."""
        device = "cpu" if self.places.is_meta else self.places.device
        if self._masks:
            return Masks(*(mask.to(device) for mask in self._masks))
        held = torch.ones(math.prod(self.shape), dtype=torch.bool, device=device)
        held = held.index_fill_(0, self.pattern.positions.to(device), False).view(self.shape)
        nothing = torch.zeros_like(held)
        return Masks(held, nothing) if self.has_frozen else Masks(nothing, held)

    def fingerprint(self) -> Sequence[Tensor]:
        return self.fixed_masks()

    def synchronize(self, owner: Owner, group: dist.ProcessGroup) -> None:
        if self.has_frozen:
            dist.broadcast(self.base(owner), group=group, group_src=0)

    def attach(self, module: nn.Module, name: str) -> None:
        key = self.buffer_names(name)[1]
        if key not in _torch.own_buffers(module):
            base = self.base(self.owners()[0]) if self.first_base is None else self.first_base
            _torch.set_buffer(module, key, base)
        self.first_base = None
        super().attach(module, name)

    def follow_move(self, module: nn.Module, name: str) -> None:
        super().follow_move(module, name)
        self.set_base(module.get_buffer(self.buffer_names(name)[1]))

    def set_pattern(self, pattern: Pattern) -> None:
        raise MaskError(
            f"{self.name}: is packed, and got the pattern of a model that was packed with other "
            "masks. Give both models the same masks before mg.pack."
        )

    def base(self, owner: Owner) -> Tensor:
        """The base, with zeros again where a write to the buffer has hit pruned elements."""
        module, name = owner
        base = cast(Tensor, _torch.own_buffers(module)[f"{self.attribute(name)}_base"])
        if self._masks is not None and self.has_frozen and not torch.compiler.is_compiling():
            self._rezero(base)
        return base

    def set_base(self, base: Tensor) -> None:
        """Replace the base in every module that is tied to this weight."""
        base = base.contiguous()
        for module, name in self.owners():
            _torch.set_buffer(module, self.buffer_names(name)[1], base)
        self.places = self.pattern.positions.to(base.device)
        if self.transposed and self.transposed[1].device != base.device:
            self.prepare_transposed()

    def current(self, owner: Owner, values: Tensor) -> Tensor:
        """The base itself, brought up to date. It needs frozen elements."""
        return patch_(self.base(owner), self.places, values).detach()

    def prepare_transposed(self) -> None:
        """Keep the pattern of the transpose too, with the order of the values in it."""
        rows, columns = self.pattern.coordinates()
        positions, order = (columns * self.pattern.rows + rows).sort()
        self.transposed = Pattern(positions, self.pattern.shape[::-1]), order.to(self.places.device)

    def _rezero(self, base: Tensor) -> None:
        with _torch.outside_transforms():
            if not _torch.has_values(base) or _torch.is_batched(base):
                return
            if (stamp := _torch.write_stamp(base)) != self._clean_stamp:
                self._clean_stamp, pruned = stamp, self.fixed_masks().pruned
                if base[pruned].any():
                    base.data.masked_fill_(pruned, 0)
                    warn(f"{self.name}: values written to its pruned elements were discarded.")
