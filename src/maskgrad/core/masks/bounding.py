"""`bound` and `bounds`."""

import math
import reprlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from maskgrad.core import state
from maskgrad.core.distributed import check_same_on_all_ranks, replica_groups, shard_groups, whole
from maskgrad.core.masks.interrupts import uninterrupted
from maskgrad.core.masks.modules import (
    attach_masks,
    check_has_elements,
    detach_masks,
    masks_of,
    register_parent_hooks,
)
from maskgrad.core.masks.optimizers import stepping
from maskgrad.core.masks.tensors import Bounds, Clamp, Limit, ParamMasks, as_limit_tensor, compact
from maskgrad.core.masks.verbs import Target
from maskgrad.core.selection import (
    Index,
    ParamRef,
    PositionSelection,
    Selected,
    Selections,
    SparseStorage,
    as_tensor,
    broadcast,
    check_module,
    gather,
    param_refs,
    resolve,
    selected_mask,
    selected_positions,
)
from maskgrad.errors import MaskError

# A sparse layer's bounds may take this many elements, or as many as it has connections.
_LARGEST_FOR_SPARSE = 1 << 26


def bound(
    target: Target,
    where: Selections | None = None,
    *,
    min: float | Tensor | None = None,
    max: float | Tensor | None = None,
) -> Target:
    """Clamp the selected elements now and after every step of any optimizer. Returns `target`.

    Frozen and pruned elements stay as they are. A side that is not given stays as it was, and a
    call with neither releases the elements.

    Args:
        target: A leaf tensor or a module.
        where: The elements to bound; by default, all, biases included.
        min: The least value: a number, or a tensor that broadcasts to the weight.
        max: The greatest value, likewise.

    >>> import torch, maskgrad as mg
    >>> w = mg.bound(torch.tensor([-1.0, 1.0, 1.0], requires_grad=True), mg.at[:2], min=0)
    >>> w.sum().backward()
    >>> torch.optim.SGD([w], lr=3.0).step()
    >>> w.tolist()
    [0.0, 0.0, -2.0]
    """
    if min is None and max is None:
        min, max = -math.inf, math.inf
    if isinstance(target, Tensor):
        _check_not_sparse_values(target)
    groups, changed = replica_groups(target), {}
    for ref, selected in resolve(target, where).items():
        new = bounds_of(ref) or Bounds(ref.shape)
        if min is not None:
            new = replace(
                new, min=_updated_limit(new.min, _checked(min, "min", ref), ref, selected)
            )
        if max is not None:
            new = replace(
                new, max=_updated_limit(new.max, _checked(max, "max", ref), ref, selected)
            )
        group = groups.get(id(ref.parameter))
        for each in [group] if group else shard_groups(ref.parameter):
            check_same_on_all_ranks(new.tensors(), each, ref.parameter.device, ref.name)
        check_bounds(ref, new)
        changed[ref] = new
    with uninterrupted():
        stepping.settle_running_steps()
        for ref, new in changed.items():
            set_bounds(ref, new)
        register_parent_hooks(target)
        stepping.join_running_steps()
    return target


def bounds(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Copies of `(min, max)` for each bounded parameter, shaped like its masks; infinite if free.

    >>> import torch, maskgrad as mg
    >>> mg.bounds(mg.bound(torch.nn.Linear(2, 1), where=mg.at[0, 0], min=0))
    {'weight': (tensor([[0., -inf]]), tensor([[inf, inf]]))}
    """
    check_module(model)

    def spread(limit: Limit, ref: ParamRef) -> Tensor:
        if ref.sparse:
            found = limit.at(ref.sparse.pattern.positions, ref.shape)
        else:
            found = as_limit_tensor(limit.dense(ref.shape)).expand(ref.shape)
        dtype = ref.parameter.dtype
        return found.to(ref.mask_device, dtype, copy=True, memory_format=torch.contiguous_format)

    return {
        ref.name: (spread(found.min, ref), spread(found.max, ref))
        for ref in param_refs(model)
        if (found := bounds_of(ref))
    }


def bounds_of(ref: ParamRef) -> Bounds | None:
    """The parameter's bounds, if it has any."""
    masks = masks_of(ref)
    return masks.clamp.bounds if masks and masks.clamp else None


def check_bounds(ref: ParamRef, new: Bounds) -> None:
    """Raise unless `set_bounds` can give the parameter these bounds."""
    if new.min.is_open and new.max.is_open and new.is_valid():
        return
    check_has_elements(ref)
    if ref.parameter.is_complex():
        raise MaskError(f"{ref.name}: is complex, so it has no order. Bound a real parameter.")
    if not new.is_valid():
        raise MaskError(
            f"{ref.name}: would have a min above its max, expected a finite value between them for "
            "every element. An earlier call's other side counts too: pass both min= and max=."
        )


def set_bounds(ref: ParamRef, new: Bounds | None) -> None:
    """Replace the parameter's bounds, and clamp it. The caller has checked them."""
    masks = masks_of(ref)
    if new is None or (new.min.is_open and new.max.is_open):
        if masks and masks.clamp:
            masks.clamp = None
            if masks.is_idle:
                detach_masks(ref.parameter, ref.owners)
        return
    masks = masks or ParamMasks(ref.name, ref.parameter.shape)
    masks.clamp = Clamp(new, tuple(dict.fromkeys(filter(None, (ref.sparse, ref.storage)))))
    attach_masks(ref.parameter, masks, ref.owners)
    masks.clamp_trainable(ref.parameter)


def _check_not_sparse_values(tensor: Tensor) -> None:
    """Bounds belong to places in the dense weight, which the bare values know nothing of."""
    storages = [each for each in list(state.users) if isinstance(each, SparseStorage)]
    for module, name in (owner for storage in storages for owner in storage.owners()):
        if getattr(module, name, None) is tensor:
            raise MaskError(
                f"tensor: is the {name!r} of a {type(module).__name__}, whose bounds belong to "
                f"places in its weight. Pass the layer: mg.bound(layer, {{{name!r}: where}}, ...)."
            )


def _checked(given: object, side: str, ref: ParamRef) -> Tensor:
    value = whole(as_tensor(given, f"{side}= of {ref.name}").detach())
    if value.is_complex() or value.is_meta or value.isnan().any():
        raise MaskError(
            f"{ref.name}: got {side}={reprlib.repr(given)}, expected real numbers without NaN. For "
            "no bound, pass an infinite one."
        )
    return compact(broadcast(value, ref.shape, ref.name, side)).double()


def _updated_limit(limit: Limit, value: Tensor, ref: ParamRef, selected: Selected) -> Limit:
    """`limit`, with `value` at the selected places of the dense weight."""
    places = _dense_places(ref, selected)
    if places.dtype != torch.bool:
        return limit.set_at(places, gather(value.expand(ref.shape), places), ref.shape)
    mask, base = compact(places), as_limit_tensor(limit.base)
    size = torch.broadcast_shapes(mask.shape, value.shape, base.shape).numel()
    _check_dense_size(ref, size)
    # Small bounds keep their precision for a later cast of the model.
    is_large = size > max(ref.shape, default=1)
    dtype = torch.promote_types(ref.parameter.dtype.to_real(), torch.float32)
    return limit.set_where(mask, value.to(dtype) if is_large else value, ref.shape)


def _dense_places(ref: ParamRef, selected: Selected) -> Tensor:
    """A mask that broadcasts to the dense weight; or flat positions, if that is smaller."""
    mask, elements, addressed = selected
    if ref.sparse is None:
        return mask
    if addressed is None and elements is not True:
        return ref.sparse.pattern.positions[mask.cpu()]
    shape = elements.needed_shape(ref.shape) if isinstance(elements, Index) else ref.shape
    if isinstance(elements, Index) and shape == ref.shape:
        _check_dense_size(ref, elements.count(shape))
    if isinstance(elements, Index | PositionSelection) and shape == ref.shape:
        return selected_positions(elements, shape, ref.name)
    return selected_mask(elements, shape, ref.name)


def _check_dense_size(ref: ParamRef, size: int) -> None:
    if ref.sparse and size > (room := max(_LARGEST_FOR_SPARSE, len(ref.sparse.pattern))):
        raise MaskError(
            f"{ref.name}: bounds that vary along all its axes would take {size:,} elements, "
            f"expected at most {room:,}. Bound whole rows, whole columns, or single connections."
        )
