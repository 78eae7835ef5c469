"""From what the user passed to a mask, and new values, over each stored parameter."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskgrad.core import selection as forms
from maskgrad.core.distributed import whole
from maskgrad.core.indexing import Index
from maskgrad.core.names import Match, match
from maskgrad.core.protocol import Layout
from maskgrad.core.selection import PositionSelection
from maskgrad.core.slots import Slot, slots_of
from maskgrad.errors import MaskError


class Selected(NamedTuple):
    """A selection, read against one parameter."""

    mask: Tensor
    """Shaped like the stored parameter; for a packed one, like the dense weight."""
    elements: Any
    """What the user passed, or what their function returned."""
    layout: Layout | None
    """Present if `elements` addresses a sparse layer's dense shape."""


def resolve(target: Any, selections: Any) -> dict[Slot, Selected]:
    """Read `selections` against `target`. None selects everything."""
    if selections is None:
        if isinstance(target, Tensor):
            return resolve(target, True)
        slots = [slot for slot in slots_of(target) if slot.is_maskable]
        for slot in slots:
            slot.check_maskable()
        return {slot: read(slot, Match(None, True)) for slot in slots}
    resolved = {}
    for slot, (first, *others) in match(target, selections).items():
        resolved[slot] = read(slot, first)
        for other in others:
            same = other.given is first.given
            if not same and not torch.equal(read(slot, other).mask, resolved[slot].mask):
                raise disagreement(slot, first, other)
    return resolved


def disagreement(slot: Slot, first: Match, second: Match) -> MaskError:
    return MaskError(
        f"{slot.name}: {first.key!r} and {second.key!r} both name it, but disagree. "
        "Give it once by its exact name, which wins over patterns."
    )


def mask_device(slot: Slot) -> torch.device:
    return torch.device("cpu") if slot.parameter.is_meta else slot.parameter.device


def addresses_stored_values(slot: Slot, key: str | None, given: Any) -> bool:
    """Whether a 1-D mask or index is meant for a sparse layer's `values` as they are stored."""
    if slot.layout is None or key is None or key.rpartition(".")[2] != slot.layout.parameter:
        return False
    if isinstance(given, Index):
        return not isinstance(given.key, tuple)
    return getattr(given, "ndim", 1) <= 1 and not isinstance(given, PositionSelection)


def read(slot: Slot, given: Match) -> Selected:
    elements = given.given
    layout = None if slot.is_packed else slot.layout
    if callable(elements):
        module, name = slot.readers[0] if slot.is_packed else (None, "")
        elements = elements(slot.parameter if module is None else getattr(module, name))
        if getattr(elements, "shape", None) == slot.parameter.shape:
            layout = None
    if isinstance(elements, PositionSelection) and slot.axis_names:
        elements = elements.aligned_to(slot.axis_names, slot.name)
    if elements is True or addresses_stored_values(slot, given.key, elements):
        layout = None
    if layout:
        mask = forms.selected_among(elements, layout.positions(), layout.shape, slot.name)
    else:
        shape = slot.shape if slot.is_packed else tuple(slot.parameter.shape)
        mask = forms.selected_mask(elements, shape, slot.name)
    return Selected(mask.to(mask_device(slot)), elements, layout)


def resolve_values(target: Any, resolved: dict[Slot, Selected], value: Any) -> dict[Slot, Tensor]:
    """For `value=`: tensors shaped like each mask, which hold the new values where it is True."""
    if not isinstance(value, Mapping):
        return {slot: _spread(value, slot, selected) for slot, selected in resolved.items()}
    by_parameter = {id(slot.parameter): slot for slot in resolved}
    values = {}
    for named, (first, *others) in match(target, value).items():
        slot = by_parameter.get(id(named.parameter))
        if slot is None:
            raise MaskError(f"{named.name}: has a value= but no selection. Name it in where= too.")
        values[slot] = _spread(first.given, slot, resolved[slot])
        for other in others:
            if not torch.equal(_spread(other.given, slot, resolved[slot]), values[slot]):
                raise disagreement(slot, first, other)
    return values


def _spread(given: Any, slot: Slot, selected: Selected) -> Tensor:
    mask, elements, layout = selected
    value = _as_values(given, slot)
    shape = layout.shape if layout else tuple(mask.shape)
    if isinstance(elements, Index | PositionSelection) and (
        value.ndim or (layout and not mask.any())
    ):
        positions = elements.positions(shape, slot.name)
        if forms.broadcasts(value.shape, positions.shape) or not forms.broadcasts(
            value.shape, shape
        ):
            return _scatter(value, positions, slot, selected)
    in_order = None
    if value.ndim == 1 and len(value) == int(mask.sum()):
        in_order = value.new_zeros(mask.shape).masked_scatter_(mask, value)
        if not forms.broadcasts(value.shape, shape):
            return in_order
    spread = forms.broadcast(value, shape, slot.name, "value")
    spread = forms.gather(spread, layout.positions()) if layout else spread
    if in_order is not None and value.shape != shape and not torch.equal(spread[mask], value):
        raise MaskError(
            f"{slot.name}: the {len(value)} values could be one per selected element or one per "
            f"column. Give value= the parameter's shape, {shape}."
        )
    return spread


def _scatter(value: Tensor, positions: Tensor, slot: Slot, selected: Selected) -> Tensor:
    """The result of `weight[index] = value`."""
    value = forms.broadcast(value, tuple(positions.shape), slot.name, "value").flatten()
    positions = positions.flatten().to(value.device)
    if selected.layout:
        stored = selected.layout.positions().to(value.device)
        present = torch.isin(positions, stored)
        if (value[~present] != 0).any():
            raise MaskError(
                f"{slot.name}: value= is not zero at a connection that this sparse layer lacks. "
                "Build the layer with that connection."
            )
        positions, value = torch.searchsorted(stored, positions[present]), value[present]
    spread = value.new_zeros(selected.mask.numel())
    spread[positions] = value
    return spread.view(selected.mask.shape)


def _as_values(given: Any, slot: Slot) -> Tensor:
    dtype = slot.parameter.dtype
    try:
        if isinstance(given, Tensor):
            value = whole(given.detach())
        else:
            # Through NumPy, so that a Python float is not rounded to float32 on the way.
            value = torch.from_numpy(np.array(given, order="C"))
        if value.is_complex() and not dtype.is_complex:
            raise TypeError("it is complex")
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskError(
            f"{slot.name}: got value={reprlib.repr(given)}, expected numbers that fit {dtype} "
            f"({error})."
        ) from error
    return value.to(mask_device(slot), dtype, copy=True)
