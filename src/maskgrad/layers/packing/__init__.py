"""Storing only the trainable elements of a parameter as a parameter."""

from maskgrad.layers.packing.packed_weight import PackedWeight
from maskgrad.layers.packing.verbs import pack, unpack

__all__ = ["PackedWeight", "pack", "unpack"]
