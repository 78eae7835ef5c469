"""Storing only the trainable elements of a parameter as a parameter."""

from maskgrad.layers.packing.verbs import pack, unpack
from maskgrad.layers.packing.weight import PackedWeight

__all__ = ["PackedWeight", "pack", "unpack"]
