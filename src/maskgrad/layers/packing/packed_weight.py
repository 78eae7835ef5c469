"""A sparse weight whose other elements are fixed: frozen at their values, or pruned."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import stored_parameter
from maskgrad.core.distributed import is_sharded, local, placed_like, whole
from maskgrad.core.masks import MaskState
from maskgrad.core.selection import ParamRef, Shape
from maskgrad.core.sparse import Masks, Owner
from maskgrad.errors import MaskError, warn
from maskgrad.kernels import Pattern, patch_
from maskgrad.layers.sparse_weight import Keys, SparseWeight, packed_keys, sharded_like


class PackedWeight(SparseWeight):
    """All of a packed weight but its values. Pickles name this class.

    The *base* is the full tensor, stale at the trainable positions. Without frozen elements it is
    empty, and only keeps the weight's dtype. It is the module's buffer `<weight>_base`. FSDP2
    shards only parameters, so there a base with frozen elements is the frozen parameter `<weight>`.

    Attributes:
        observer: A function that the dense weight passes through in each call, if it is set. RigL
            uses it to see the gradient of absent elements. Copies have none.
        turned_off_grad: Whether `mg.freeze` had switched off `requires_grad` before packing.
        thirds: The patterns of the queries', keys' and values' rows in attention's joint weight.
    """

    kind = "packed"
    has_fixed_masks = True
    base_is_parameter = False
    turned_off_grad = False
    observer: Callable[[Tensor], Tensor] | None = None
    thirds: tuple[Pattern, ...] = ()

    def __init__(self, weight: Tensor, masks: MaskState, name: str) -> None:
        shape = tuple(weight.shape)
        positions = (~(masks.frozen | masks.pruned)).flatten().nonzero().flatten()
        super().__init__(shape, Pattern(positions, (math.prod(shape[:1]), math.prod(shape[1:]))))
        self.name = name
        self.strides = torch.empty_like(weight, device="meta").stride()
        self.has_frozen = bool((masks.frozen & ~masks.pruned).any())
        self.first_base: Tensor | None
        """The base, until the first module takes it over."""
        self.first_base = weight.detach().contiguous() if self.has_frozen else weight.new_empty(0)
        # With only one kind of mask, that mask is the complement of the pattern.
        mixed = masks.frozen.any() and masks.pruned.any()
        self._masks = (masks.frozen.cpu(), masks.pruned.cpu()) if mixed else None
        self._clean_stamp: object = None

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "observer"}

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

    def keys(self, name: str) -> Keys:
        return packed_keys(self.attribute(name))

    def added_keys(self, name: str) -> list[str]:
        return super().added_keys(name) + [self.attribute(name)] * self.has_frozen

    def dtype(self, owner: Owner) -> torch.dtype:
        return self.base(owner).dtype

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

    def save(self, owner: Owner, state_dict: dict[str, Tensor], prefix: str) -> None:
        super().save(owner, state_dict, prefix)
        if self.has_frozen:
            state_dict[prefix + self.attribute(owner[1])] = self._updated_base(owner)

    @torch.no_grad()
    def load_fixed(
        self,
        owner: Owner,
        dense: Tensor | None,
        state_dict: dict[str, Tensor],
        prefix: str,
        assign: bool,
    ) -> None:
        if not self.has_frozen:
            if assign and (values := state_dict.get(prefix + owner[1])) is not None:
                like = self.base(owner) if dense is None else local(dense)
                self.set_base(like.new_empty(0, device=values.device))
        elif dense is not None:
            # Always a copy, since forward passes write to the base.
            base = sharded_like(dense, self.base(owner)).clone()
            _zero_(base, self.fixed_masks().pruned)
            if self.base_is_parameter:
                state_dict[prefix + self.attribute(owner[1])] = base  # For torch to load.
            elif assign:
                self.set_base(base)
            else:
                self.base(owner).copy_(base)

    def follow_move(self, module: nn.Module, name: str) -> None:
        super().follow_move(module, name)
        if not self.base_is_parameter:
            self.set_base(self._buffer((module, name)))
        base = self._buffer((module, name))
        if self._masks and self.has_frozen and _torch.has_values(local(base)):
            # `to_empty` leaves arbitrary values at the pruned elements.
            _zero_(base, self._masks[1])

    def can_take(self, pattern: Pattern) -> bool:
        """Whether it has as many entries, and none at a frozen element."""
        return len(pattern) == len(self.pattern) and not (
            (self.has_frozen or self._masks) and pattern.gather(self.fixed_masks().frozen).any()
        )

    def check_pattern(self, pattern: Pattern, key: str) -> None:
        if not self.can_take(pattern):
            raise MaskError(
                f"{key}: got another pattern, with {len(pattern):,} elements, expected one with "
                f"the {len(self.pattern):,} that {self.name} was packed with, and the same frozen "
                "ones. Give the model those masks before mg.pack, or load a file of mg.save into "
                "the unpacked model."
            )
        super().check_pattern(pattern, key)

    def pruned_under(self, pattern: Pattern) -> Tensor:
        frozen, pruned = self.fixed_masks()
        if pattern is self.pattern:
            return pruned
        return torch.where(frozen, pruned, super().pruned_under(pattern).to(frozen.device))

    def set_pattern(self, pattern: Pattern) -> None:
        """The elements that leave the pattern are pruned from now on."""
        if pattern is self.pattern:
            return
        if not self.can_take(pattern):
            self.check_pattern(pattern, "pattern")
        if self._masks:
            self._masks = self._masks[0], self.pruned_under(pattern).cpu()
            if self.has_frozen:
                _zero_(self._buffer(self.owners()[0]), self._masks[1])
        super().set_pattern(pattern)
        if self.thirds:
            self._split_in_thirds()

    def values_ref(self) -> ParamRef:
        owners = self.owners()
        return ParamRef(self.name, _values(owners[0]), owners=owners, storage=self)

    def base(self, owner: Owner) -> Tensor:
        """The base, with zeros again where a write to the buffer has hit pruned elements."""
        base = self._buffer(owner)
        if self._masks is not None and self.has_frozen and not torch.compiler.is_compiling():
            self._rezero(base)
        if self.base_is_parameter:
            # `model.requires_grad_(True)` must not give it a gradient.
            return base.detach()
        if self.is_sharded:
            # Mixed precision casts the gathered values, but no buffer.
            dtype = _values(owner).dtype
            return base.to(dtype) if dtype.itemsize <= base.dtype.itemsize else base
        return base

    @property
    def has_unsharded_rest(self) -> bool:
        return self.has_frozen and not self.base_is_parameter

    def before_sharding(self) -> None:
        """Make the base a parameter, under the name that the `state_dict` has for it anyway."""
        if self.has_unsharded_rest:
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

    def _updated_base(self, owner: Owner) -> Tensor:
        """The base, with the current values written into it. A collective if it is sharded."""
        base, values = self.base(owner), stored_parameter(owner[0], self.attribute(owner[1]))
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
            # FSDP2 gathers a new copy in each pass, so look for writes in the shard behind it.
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


def _values(owner: Owner) -> Tensor:
    return cast(Tensor, _torch.own_parameters(owner[0])[owner[1]])


def _zero_(base: Tensor, where: Tensor) -> None:
    local(base).data.masked_fill_(local(placed_like(where, base)), 0)
