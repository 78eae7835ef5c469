"""`among=`: the places where a connection may be, as sorted flat positions in the dense weight."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from maskgrad.core.masks import mask_state
from maskgrad.core.selection import ParamRef, PositionSelection, disagreement, match
from maskgrad.errors import MaskError
from maskgrad.layers import make_pattern


def allowed_places(model: nn.Module, among: object, refs: list[ParamRef]) -> dict[str, Tensor]:
    """Resolve `among` for the scheduled `refs` that it names. The others may grow anywhere."""
    names, found = {id(ref.parameter): ref.name for ref in refs}, {}
    for ref, (first, *others) in match(model, among).items():
        if id(ref.parameter) not in names:
            continue
        found[ref.name] = _positions(ref, first.given)
        for other in others:
            if not _positions(ref, other.given).equal(found[ref.name]):
                raise disagreement(ref, first, other)
    if not found:
        raise MaskError(
            "among: names none of the scheduled weights. Name one, or add it with params=."
        )
    return found


def check_within(ref: ParamRef, allowed: Tensor) -> None:
    """Raise if a connection that trains lies outside the `allowed` places."""
    trainable = mask_state(ref).trainable.flatten().cpu()
    live = ref.sparse.pattern.positions[trainable] if ref.sparse else trainable.nonzero().flatten()
    if outside := int((~torch.isin(live, allowed)).sum()):
        raise MaskError(
            f"{ref.name}: has {outside:,} connections outside among=, expected none. Build or "
            "prune the layer within those places, or pass sparsity= for a dense one."
        )


def free_count(ref: ParamRef, allowed: Tensor) -> int:
    """Count the `allowed` places that are not frozen."""
    frozen = mask_state(ref).effectively_frozen.flatten().cpu()
    held = ref.sparse.pattern.positions[frozen] if ref.sparse else frozen.nonzero().flatten()
    return len(allowed) - int(torch.isin(held, allowed).sum())


def within(tiles: Iterable[Tensor], allowed: Tensor) -> Iterator[Tensor]:
    """Yield the elements at the `allowed` places from consecutive flat pieces of a tensor."""
    start = 0
    for tile in tiles:
        bounds = torch.tensor([start, start + len(tile)], device=allowed.device)
        first, last = torch.searchsorted(allowed, bounds).tolist()
        yield tile[allowed[first:last] - start]
        start += len(tile)


def _positions(ref: ParamRef, selection: object) -> Tensor:
    if callable(selection):
        selection = selection(ref.sparse.to_dense(ref.weight()) if ref.sparse else ref.weight())
    if isinstance(selection, PositionSelection) and ref.sparse and ref.sparse.axis_names:
        selection = selection.aligned_to(ref.sparse.axis_names, ref.name)
    return make_pattern(selection, ref.shape, f"among= of {ref.name}").positions
