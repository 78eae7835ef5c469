"""From what the user passed to a mask, and new values, over each stored parameter."""

import reprlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskgrad.core.distributed import whole
from maskgrad.core.selection.elements import (
    PositionSelection,
    as_tensor,
    broadcast,
    broadcasts,
    gather,
    selected_among,
    selected_mask,
)
from maskgrad.core.selection.indexing import Index
from maskgrad.core.selection.names import Match, match
from maskgrad.core.selection.parameters import ParamRef, param_refs
from maskgrad.core.sparse import SparseStorage
from maskgrad.errors import MaskError


class Selected(NamedTuple):
    """A selection, read against one parameter."""

    mask: Tensor
    """Of the parameter's `mask_shape`."""
    elements: object
    """What the user passed, or what their function returned."""
    sparse: SparseStorage | None
    """Present if `elements` addresses a sparse layer's dense shape."""


def resolve(target: Tensor | nn.Module, selections: object) -> dict[ParamRef, Selected]:
    """Read `selections` against `target`. None selects everything."""
    if selections is None:
        if isinstance(target, Tensor):
            return resolve(target, True)
        refs = [ref for ref in param_refs(target) if ref.is_maskable]
        for ref in refs:
            ref.check_maskable()
        return {ref: read_selection(ref, Match(None, True)) for ref in refs}
    resolved = {}
    for ref, (first, *others) in match(target, selections).items():
        resolved[ref] = read_selection(ref, first)
        for other in others:
            same = other.given is first.given
            if not same and not torch.equal(read_selection(ref, other).mask, resolved[ref].mask):
                raise disagreement(ref, first, other)
    return resolved


def disagreement(ref: ParamRef, first: Match, second: Match) -> MaskError:
    """The error for two keys that give one parameter different things."""
    return MaskError(
        f"{ref.name}: {first.key!r} and {second.key!r} both name it, but disagree. "
        "Give it once by its exact name, which wins over patterns."
    )


def addresses_stored_values(ref: ParamRef, key: str | None, given: object) -> bool:
    """Whether a 1-D mask or index is meant for a sparse layer's `values` as they are stored."""
    if ref.sparse is None or key is None or key.rpartition(".")[2] != ref.readers[0][1]:
        return False
    if isinstance(given, Index):
        return not isinstance(given.key, tuple)
    return getattr(given, "ndim", 1) <= 1 and not isinstance(given, PositionSelection)


def read_selection(ref: ParamRef, given: Match) -> Selected:
    """What one selection means for one parameter."""
    elements, sparse = given.given, ref.sparse
    if callable(elements):
        elements = elements(ref.weight())
        if getattr(elements, "shape", None) == ref.mask_shape:
            sparse = None
    if isinstance(elements, PositionSelection) and sparse and sparse.axis_names:
        elements = elements.aligned_to(sparse.axis_names, ref.name)
    if elements is True or addresses_stored_values(ref, given.key, elements):
        sparse = None
    if sparse:
        mask = selected_among(elements, sparse.pattern.positions, sparse.shape, ref.name)
        _refuse_ambiguous(ref, elements, mask)
    else:
        mask = selected_mask(elements, ref.mask_shape, ref.name)
    return Selected(mask.to(ref.mask_device), elements, sparse)


def _refuse_ambiguous(ref: ParamRef, elements: object, by_column: Tensor) -> None:
    """For a sparse layer that has just as many connections as columns."""
    if not isinstance(elements, Tensor) or elements.shape != by_column.shape or not ref.sparse:
        return
    if len(ref.sparse.shape) > 1 and not torch.equal(elements.to(by_column), by_column):
        raise MaskError(
            f"{ref.name}: the mask of {len(elements)} could have one entry per column or "
            "one per connection. For columns pass mask[None]; for connections, "
            f"{{{ref.name!r}: mask}}."
        )


def resolve_values(
    target: Tensor | nn.Module, resolved: dict[ParamRef, Selected], value: object
) -> dict[ParamRef, Tensor]:
    """For `value=`: tensors shaped like each mask, which hold the new values where it is True."""
    if not isinstance(value, Mapping):
        return {ref: _spread(value, ref, selected) for ref, selected in resolved.items()}
    by_parameter = {id(ref.parameter): ref for ref in resolved}
    values = {}
    for named, (first, *others) in match(target, value).items():
        ref = by_parameter.get(id(named.parameter))
        if ref is None:
            raise MaskError(f"{named.name}: has a value= but no selection. Name it in where= too.")
        values[ref] = _spread(first.given, ref, resolved[ref])
        for other in others:
            if not torch.equal(_spread(other.given, ref, resolved[ref]), values[ref]):
                raise disagreement(ref, first, other)
    return values


def _spread(given: object, ref: ParamRef, selected: Selected) -> Tensor:
    mask, elements, sparse = selected
    value = _as_values(given, ref)
    shape = sparse.shape if sparse else tuple(mask.shape)
    if isinstance(elements, Index | PositionSelection) and (
        value.ndim or (sparse and not mask.any())
    ):
        positions = elements.positions(shape, ref.name)
        if broadcasts(value.shape, positions.shape) or not broadcasts(value.shape, shape):
            return _scatter(value, positions, ref, selected)
    in_order = None
    if value.ndim == 1 and len(value) == int(mask.sum()):
        in_order = value.new_zeros(mask.shape).masked_scatter_(mask, value)
        if not broadcasts(value.shape, shape):
            return in_order
    spread = broadcast(value, shape, ref.name, "value")
    spread = gather(spread, sparse.pattern.positions) if sparse else spread
    if in_order is not None and value.shape != shape and not torch.equal(spread[mask], value):
        raise MaskError(
            f"{ref.name}: the {len(value)} values could be one per selected element or one per "
            f"column. Give value= the parameter's shape, {shape}."
        )
    return spread


def _scatter(value: Tensor, positions: Tensor, ref: ParamRef, selected: Selected) -> Tensor:
    """The result of `weight[index] = value`."""
    value = broadcast(value, tuple(positions.shape), ref.name, "value").flatten()
    positions = positions.flatten().to(value.device)
    if selected.sparse:
        stored = selected.sparse.pattern.positions.to(value.device)
        present = torch.isin(positions, stored)
        if (value[~present] != 0).any():
            raise MaskError(
                f"{ref.name}: value= is not zero at a connection that this sparse layer lacks. "
                "Build the layer with that connection."
            )
        positions, value = torch.searchsorted(stored, positions[present]), value[present]
    spread = value.new_zeros(selected.mask.numel())
    spread[positions] = value
    return spread.view(selected.mask.shape)


def _as_values(given: object, ref: ParamRef) -> Tensor:
    dtype, value = ref.parameter.dtype, whole(as_tensor(given, f"value= of {ref.name}").detach())
    if value.is_complex() and not dtype.is_complex:
        raise MaskError(
            f"{ref.name}: got value={reprlib.repr(given)}, expected numbers that fit {dtype} "
            "(it is complex)."
        )
    return value.to(ref.mask_device, dtype, copy=True)
