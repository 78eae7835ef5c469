"""A parameter's bounds as tensors of a file."""

import math
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor

from maskgrad.core.masks import Bounds, Limit, check_bounds, decode_positions, encode_gaps
from maskgrad.core.selection import ParamRef, broadcasts
from maskgrad.errors import MaskError
from maskgrad.storage.manifest import Entry


def encode_bounds(bounds: Bounds, entry: Entry) -> Iterator[tuple[str, Tensor]]:
    """The tensors that stand for `bounds`, by name."""
    for side, (base, positions, values) in (("min", bounds.min), ("max", bounds.max)):
        is_number = not isinstance(base, Tensor)
        yield entry.key(side), torch.as_tensor(base, dtype=torch.float64 if is_number else None)
        if positions is not None and values is not None:
            yield entry.key(f"{side}_places"), encode_gaps(positions)
            yield entry.key(f"{side}_values"), values


def decode_bounds(
    ref: ParamRef, entry: Entry, take: Callable[[str], Tensor], present: Container[str]
) -> Bounds:
    """Undo `encode_bounds`, and check the result. `take` gives a tensor of the file."""
    limits = []
    for side in ("min", "max"):
        base, positions, values = take(entry.key(side)).clone(), None, None
        fits = base.ndim in (0, len(ref.shape)) and broadcasts(base.shape, ref.shape)
        if (key := entry.key(f"{side}_places")) in present:
            positions = decode_positions("gaps", take(key), math.prod(ref.shape), key)
            values = take(entry.key(f"{side}_values")).clone()
            fits &= values.is_floating_point() and values.shape == positions.shape != (0,)
        if not (fits and base.is_floating_point()):
            raise MaskError(
                f"{entry.key(side)}: does not hold bounds for the shape {ref.shape}. Use an "
                "undamaged file."
            )
        limits.append(Limit(base if base.ndim else float(base), positions, values))
    bounds = Bounds(ref.shape, *limits)
    check_bounds(ref, bounds)
    return bounds
