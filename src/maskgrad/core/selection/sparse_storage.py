"""The names of `core.sparse`, for the files of this folder."""

from maskgrad.core.sparse import Masks, Owner, SparseStorage, moved, storage_buffers, storages_of

__all__ = ["Masks", "Owner", "SparseStorage", "moved", "storage_buffers", "storages_of"]
