"""The transform that builds a packed weight from its values, and turns it back into a parameter."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import (
    Forward,
    WeightTransform,
    stored_parameter,
    with_dense_gradient,
)
from maskgrad.core.masks import (
    MaskChange,
    MaskState,
    apply_changes,
    bounds_of,
    detach_masks,
    mask_state,
    retire,
    set_bounds,
)
from maskgrad.core.selection import ParamRef
from maskgrad.core.sparse import Owner, storages_of
from maskgrad.errors import MaskError
from maskgrad.interop import install_tool_hooks
from maskgrad.layer_types import WeightType
from maskgrad.layers.packing.packed_weight import PackedWeight
from maskgrad.layers.packing.shortcuts import SHORTCUTS


class PackTransform(WeightTransform):
    """Spreads the values into the dense weight. Pickles name this class."""

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight

    def __call__(self, owner: Owner, weight: Tensor) -> Tensor:
        dense = self.weight.read(*self._stored(owner), weight)
        return with_dense_gradient(owner[0], dense, self.weight.shape)

    def attach(self, owner: Owner) -> None:
        self.weight.attach(*self._stored(owner))
        install_tool_hooks()

    def check_call(self, owner: Owner) -> None:
        if self.weight.pattern_in(*self._stored(owner)) is not self.weight.pattern:
            raise MaskError(
                f"{self.weight.name}: is packed, and functional_call got the pattern of a model "
                "with other masks. Give both models the same masks before mg.pack."
            )

    def shortcut(self, entry: WeightType) -> Forward | None:
        # The kernels need a matrix, which a bias or the values of a sparse layer are not.
        return SHORTCUTS.get(entry.product) if len(self.weight.shape) > 1 else None

    def stored_name(self, name: str) -> str:
        return f"{name}_values"

    @torch.no_grad()
    def release(self, owners: Sequence[Owner]) -> None:
        packed, values = self.weight, stored_parameter(*owners[0])
        stored = [self._stored(owner) for owner in owners]
        weight = packed.read(*stored[0], values)
        dense = weight.new_empty_strided(packed.shape, packed.strides).copy_(weight)
        # `apply_changes` switches the flag off again, and notes that `bake` is to switch it on.
        parameter = nn.Parameter(dense, values.requires_grad or packed.turned_off_grad)
        if values.grad is not None:
            parameter.grad = torch.empty_like(dense).copy_(packed.to_dense(values.grad))
        frozen, pruned = packed.fixed_masks()
        # The values may have been masked as a bare tensor since.
        extra = mask_state(ParamRef(packed.name, values, owners=stored))
        frozen, pruned = (
            frozen | packed.to_dense(extra.frozen),
            pruned | packed.to_dense(extra.pruned),
        )
        bounds = bounds_of(ParamRef(packed.name, values, owners=stored))
        swap_parameter(values, parameter, stored, owners, f"{packed.name}: was unpacked")
        for owner in stored:
            packed.detach(*owner)
        ref = ParamRef(packed.name, parameter, owners=list(owners))
        apply_changes(None, [MaskChange(ref, MaskState(frozen, pruned, values.requires_grad))])
        ref.storage = storages_of(owners[0][0]).get(owners[0][1])
        set_bounds(ref, bounds)

    def _stored(self, owner: Owner) -> Owner:
        return owner[0], self.stored_name(owner[1])


def swap_parameter(
    old: Tensor, new: nn.Parameter, before: Sequence[Owner], after: Sequence[Owner], event: str
) -> None:
    """Replace `old` by `new` under another name. An optimizer that has `old` raises from now on."""
    detach_masks(old, before)
    for (module, old_name), (_, new_name) in zip(before, after, strict=True):
        table = _torch.own_parameters(module)
        entries = [(new_name, new) if item[0] == old_name else item for item in table.items()]
        table.clear()
        table.update(entries)
    retire(
        old,
        f"{event} after this optimizer was made, so the optimizer holds a parameter that its "
        "module no longer uses. Make the optimizer afterwards; if the weight is tied, call "
        "mg.pack and mg.unpack on a module that contains all its uses.",
    )
