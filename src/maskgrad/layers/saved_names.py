"""The names of a sparse layer's outputs and inputs as one entry of a `state_dict`.

It is JSON in a uint8 tensor, which safetensors and `torch.load(weights_only=True)` both accept.
"""

import itertools
import json

import numpy as np
import torch
from torch import Tensor

from maskgrad.connections import Name, keys_of, names_of, show
from maskgrad.core.selection import AxisNames, Shape
from maskgrad.errors import MaskError

_AXES = ("outputs", "inputs")

Names = tuple[Name, ...] | None


def encode_names(names: AxisNames) -> Tensor:
    """The entry for these names."""
    text = json.dumps(dict(zip(_AXES, names, strict=True)), separators=(",", ":"))
    return torch.from_numpy(np.array(bytearray(text, "ascii")))


def merge_names(own: AxisNames | None, saved: Tensor, shape: Shape, key: str) -> tuple[Names, ...]:
    """A layer's names, with the entry's on each axis that has none. Raises if they differ."""
    merged = []
    for axis, size, ours, theirs in zip(
        _AXES, shape, own or (None, None), _decode(saved, key), strict=True
    ):
        if theirs is not None and ours is not None:
            _check_same_names(theirs, tuple(ours), axis, key)
        elif theirs is not None and len(theirs) != size:
            raise MaskError(
                f"{key}: got {len(theirs):,} {axis}, expected the layer's {size:,}. Load the "
                "checkpoint into a layer of its own shape."
            )
        merged.append(theirs if ours is None else tuple(ours))
    return tuple(merged)


def _decode(saved: Tensor, key: str) -> list[Names]:
    try:
        # Code that casts or averages a whole state_dict leaves the bytes as floats.
        table = json.loads(saved.detach().cpu().float().round().to(torch.uint8).numpy().tobytes())
        return [None if table[axis] is None else names_of(table[axis], axis) for axis in _AXES]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        raise MaskError(
            f"{key}: got {show(saved)}, expected the names that a SparseLinear saves. The "
            "checkpoint is damaged; to load it unchecked, remove that key and pass strict=False."
        ) from None


def _check_same_names(theirs: tuple[Name, ...], own: tuple[Name, ...], axis: str, key: str) -> None:
    pairs = itertools.zip_longest(keys_of(theirs), keys_of(own))
    for position, (saved, expected) in enumerate(pairs):
        if saved != expected:
            reordered = set(keys_of(theirs)) == set(keys_of(own))
            raise MaskError(
                f"{key}: the checkpoint has {'the same' if reordered else 'other'} {axis}"
                f"{' in another order' * reordered}: got {show(saved)} at position {position} of "
                f"{len(theirs):,}, expected the layer's {show(expected)} of {len(own):,}. Build "
                "the layer from connections aligned as they were for the checkpoint, and order the "
                "data by layer.input_names."
            )
