"""Layers that store, train and compute only their live elements."""

from maskgrad.layers.packing import PackedWeight, pack, unpack
from maskgrad.layers.patterns import make_pattern
from maskgrad.layers.sparse_embedding import SparseEmbedding
from maskgrad.layers.sparse_linear import SparseLinear

__all__ = ["PackedWeight", "SparseEmbedding", "SparseLinear", "make_pattern", "pack", "unpack"]
