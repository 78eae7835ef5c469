"""Noticing any write to a tensor without reading it, by marking its memory copy-on-write.

The version counter misses writes through `.data`. The mark is cleared by whatever asks for a
writable pointer, at no cost in memory, since the lazy copy is dropped at once.
"""

import torch
from torch import Tensor

from maskgrad._torch.checks import checked_once

_WATCHERS = "_maskgrad_watchers"


def watch_writes(tensor: Tensor, watcher: object) -> bool:
    """Start watching for `watcher`. False for memory that can change behind torch's back."""
    storage = tensor.untyped_storage()
    # Memory that NumPy owns or has seen cannot be resized.
    if (
        not (tensor.is_cpu and storage.resizable() and _check_copy_on_write())
        or storage.is_shared()
    ):
        return False
    if not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
        # Other tensors in this memory have to look again.
        storage.__dict__[_WATCHERS] = set()
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:  # Such as pinned memory.
            return False
    storage.__dict__.setdefault(_WATCHERS, set()).add(watcher)
    return True


def is_unwritten(tensor: Tensor, watcher: object) -> bool:
    """Whether nothing can have written to `tensor` since `watch_writes`."""
    is_watched = watcher in tensor.untyped_storage().__dict__.get(_WATCHERS, ())
    return is_watched and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


@checked_once(
    "inference has to look at all pruned elements in each call, which is slower", only_speed=True
)
def _check_copy_on_write() -> bool:
    tensor = torch.ones(2)
    torch._lazy_clone(tensor)
    is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    before = is_marked(tensor)
    tensor.data[0] = 0
    return before and not is_marked(tensor)
