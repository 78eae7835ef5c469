"""The storage of a packed weight: trainable values in a parameter, and a fixed rest."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import is_sharded, local, placed_like, whole
from maskgrad.core.masks import MaskState, adopt_copied
from maskgrad.core.selection import Masks, Owner, ParamRef, Shape, SparseStorage
from maskgrad.errors import MaskError, warn
from maskgrad.kernels import Pattern, patch_


class PackedWeight(SparseStorage):
    """All of a packed weight but its values. Pickles name this class.

    The *base* is the full tensor, stale at the trainable positions. Without frozen elements it is
    empty, and only keeps the weight's dtype. It is the module's buffer `<weight>_base`. FSDP2
    shards only parameters, so there a base with frozen elements is the frozen parameter `<weight>`.

    Attributes:
        observer: While it is set, modules compute with what it makes of the dense weight, and so
            it can see the gradient of absent elements. Copies have none.
        thirds: The patterns of the queries', keys' and values' rows in attention's joint weight.
    """

    kind = "packed"
    has_fixed_masks = True
    base_is_parameter = False
    observer: Callable[[Tensor], Tensor] | None = None
    thirds: tuple[Pattern, ...] = ()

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
        # With one kind of mask in use, the pattern says it all.
        mixed = masks.frozen.any() and masks.pruned.any()
        self._masks = (masks.frozen.cpu(), masks.pruned.cpu()) if mixed else None
        self._clean_stamp: object = None

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "observer"}

    def __setstate__(self, attributes: dict[str, object]) -> None:
        # Version 0.1 kept the base here for good, and indices that the pattern now stands for.
        kept = {k: v for k, v in attributes.items() if k not in ("places", "transposed")}
        self.__dict__.update({"first_base" if k == "base" else k: v for k, v in kept.items()})

    @property
    def is_channels_last(self) -> bool:
        """Whether it was packed in that memory format."""
        return len(self.shape) == 4 and self.strides[1] == 1 and self.strides[2] > 1

    @property
    def mask_shape(self) -> Shape:
        return self.shape

    def attribute(self, name: str) -> str:
        return name.removesuffix("_values")

    def weight_name(self, name: str) -> str:
        return self.attribute(name)

    def state_keys(self, name: str) -> list[str]:
        return [name, *(self.attribute(name) + end for end in ("", "_positions", "_rewired"))]

    def buffer_names(self, name: str) -> list[str]:
        endings = ["pattern"] if self.base_is_parameter else ["pattern", "base"]
        return [f"{self.attribute(name)}_{ending}" for ending in endings]

    def read(self, module: nn.Module, name: str, values: Tensor) -> Tensor:
        """A new dense tensor, differentiable with respect to `values`."""
        base, values = whole(self.base((module, name))), whole(values)
        dense = self.pattern.to_dense(values.to(base.dtype), base if self.has_frozen else None)
        dense = dense.view(self.shape)
        return dense if self.observer is None else self.observer(dense)

    def fixed_masks(self) -> Masks:
        """As they were before packing, overlap included."""
        owners = self.owners()
        base = self.first_base if not owners else self._buffer(owners[0])
        device = "cpu" if base is None or base.is_meta else base.device
        if self._masks:
            return Masks(*(mask.to(device) for mask in self._masks))
        held = ~self.pattern.to_mask().to(device).view(self.shape)
        nothing = torch.zeros_like(held)
        return Masks(held, nothing) if self.has_frozen else Masks(nothing, held)

    def fingerprint(self) -> Sequence[Tensor]:
        return self.fixed_masks()

    def synchronize(self, owner: Owner, group: dist.ProcessGroup) -> None:
        if self.has_frozen:
            dist.broadcast(self.base(owner), group=group, group_src=0)

    def attach(self, module: nn.Module, name: str) -> None:
        key = self.buffer_names(name)[-1]
        if not (self.base_is_parameter or key in _torch.own_buffers(module)):
            base = self.base(self.owners()[0]) if self.first_base is None else self.first_base
            _torch.set_buffer(module, key, base)
        self.first_base = None
        if isinstance(module, nn.MultiheadAttention) and name == "in_proj_weight_values":
            self._split_in_thirds()
        super().attach(module, name)

    def detach(self, module: nn.Module, name: str) -> None:
        super().detach(module, name)
        _torch.set_unfused(module, False)

    def follow_move(self, module: nn.Module, name: str) -> None:
        super().follow_move(module, name)
        if not self.base_is_parameter:
            self.set_base(self._buffer((module, name)))
        base = self._buffer((module, name))
        if self._masks and self.has_frozen and _torch.has_values(local(base)):
            # Nobody wrote what `to_empty` leaves there, so there is nothing to warn of.
            _zero_(base, self._masks[1])

    def can_take(self, pattern: Pattern) -> bool:
        """Whether it has as many entries, and none at a frozen element."""
        return len(pattern) == len(self.pattern) and not (
            (self.has_frozen or self._masks) and pattern.gather(self.fixed_masks().frozen).any()
        )

    def set_pattern(self, pattern: Pattern) -> None:
        """The elements that leave the pattern are pruned from now on."""
        if pattern is self.pattern:
            return
        if not self.can_take(pattern):
            raise MaskError(
                f"{self.name}: is packed, and got the pattern of a model that was packed with "
                "other masks. Give both models the same masks before mg.pack."
            )
        if self._masks:
            frozen, pruned = self._masks
            trainable = pattern.to_mask().to(frozen.device).view(self.shape)
            self._masks = frozen, torch.where(frozen, pruned, ~trainable)
            if self.has_frozen:
                _zero_(self._buffer(self.owners()[0]), self._masks[1])
        super().set_pattern(pattern)
        if self.thirds:
            self._split_in_thirds()

    def take_copied(self, pattern: Pattern) -> None:
        if not self.can_take(pattern):
            self.set_pattern(pattern)  # Which says why not.
        owners = self.owners()
        values = cast(Tensor, _torch.own_parameters(owners[0][0])[owners[0][1]])
        adopt_copied(ParamRef(self.name, values, owners=owners, storage=self), pattern)

    def base(self, owner: Owner) -> Tensor:
        """The base, with zeros again where a write to the buffer has hit pruned elements."""
        base = self._buffer(owner)
        if self._masks is not None and self.has_frozen and not torch.compiler.is_compiling():
            self._rezero(base)
        if self.base_is_parameter:
            # Whatever `requires_grad_(True)` on the model has done to it.
            return base.detach()
        if self.is_sharded:
            # Mixed precision casts the gathered values, but no buffer.
            dtype = cast(Tensor, _torch.own_parameters(owner[0])[owner[1]]).dtype
            return base.to(dtype) if dtype.itemsize <= base.dtype.itemsize else base
        return base

    def make_base_a_parameter(self) -> None:
        """For FSDP2 to shard, under the name that the `state_dict` has for it anyway."""
        if self.has_frozen and not self.base_is_parameter:
            owners = self.owners()
            base = nn.Parameter(self.base(owners[0]), requires_grad=False)
            for module, name in owners:
                _torch.set_buffer(module, self.buffer_names(name)[1], None)
                _torch.own_parameters(module)[self.attribute(name)] = base
            self.base_is_parameter = True

    def set_base(self, base: Tensor) -> None:
        """Replace the base in every module that is tied to this weight."""
        base = base.contiguous()
        for module, name in self.owners():
            _torch.set_buffer(module, self.buffer_names(name)[1], base)

    def current(self, owner: Owner, values: Tensor) -> Tensor:
        """The base itself, brought up to date. It needs frozen elements.

        If it is sharded, this is a collective.
        """
        base = self.base(owner)
        if not is_sharded(base):
            return patch_(base, self.pattern, values).detach()
        if not base.is_meta:
            dense = self.to_dense(whole(values.detach()).to(base.dtype))
            parts = (self.pattern.to_mask().view(self.shape), dense)
            is_trainable, new = (local(placed_like(part, base)) for part in parts)
            local(base).data.copy_(torch.where(is_trainable, new, local(base)))
        return base

    def _buffer(self, owner: Owner) -> Tensor:
        module, name = owner
        if self.base_is_parameter:
            return cast(Tensor, _torch.own_parameters(module)[self.attribute(name)])
        return cast(Tensor, _torch.own_buffers(module)[name.removesuffix("values") + "base"])

    def _split_in_thirds(self) -> None:
        if not self.has_frozen:
            rows, columns = self.pattern.rows // 3, self.pattern.columns
            positions, size = self.pattern.positions, rows * columns
            self.thirds = tuple(
                Pattern(positions[positions // size == third] % size, (rows, columns))
                for third in range(3)
            )

    def _rezero(self, base: Tensor) -> None:
        with _torch.outside_transforms():
            # What FSDP2 has gathered is new in each pass, and writes go to the shard behind it.
            shard = _torch.shard_behind(base) if self.base_is_parameter else None
            source = base if shard is None else shard
            if not _torch.has_values(local(source)) or _torch.is_batched(source):
                return
            stamp = _torch.write_count(source), _torch.write_stamp(local(source))
            if stamp != self._clean_stamp:
                self._clean_stamp, pruned = stamp, self.fixed_masks().pruned
                if shard is not None:
                    _zero_(base, pruned)
                if local(source)[local(placed_like(pruned, source))].any():
                    _zero_(source, pruned)
                    warn(f"{self.name}: values written to its pruned elements were discarded.")


def _zero_(base: Tensor, where: Tensor) -> None:
    local(base).data.masked_fill_(local(placed_like(where, base)), 0)
