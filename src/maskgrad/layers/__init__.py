"""Layers that store, train and compute only their live elements."""

from maskgrad.layers.packing import PackedWeight, pack, unpack
from maskgrad.layers.patterns import make_pattern
from maskgrad.layers.sparse_embedding import SparseEmbedding
from maskgrad.layers.sparse_layer import SparseLayer
from maskgrad.layers.sparse_linear import SparseLinear
from maskgrad.layers.sparse_weight import SparseWeight

__all__ = [
    "PackedWeight",
    "SparseEmbedding",
    "SparseLayer",
    "SparseLinear",
    "SparseWeight",
    "make_pattern",
    "pack",
    "unpack",
]
