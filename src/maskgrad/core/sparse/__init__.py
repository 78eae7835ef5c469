"""Weights that store only some of their elements: the pattern, and its place in a module."""

from maskgrad.core.sparse.module import SparseModule
from maskgrad.core.sparse.pattern_tensor import as_pattern_tensor
from maskgrad.core.sparse.storage import (
    Masks,
    Owner,
    SparseStorage,
    moved,
    storage_buffers,
    storages_of,
)

__all__ = [
    "Masks",
    "Owner",
    "SparseModule",
    "SparseStorage",
    "as_pattern_tensor",
    "moved",
    "storage_buffers",
    "storages_of",
]
