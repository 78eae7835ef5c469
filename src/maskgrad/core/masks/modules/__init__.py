"""Keeping masks on a module through forward passes, copies, checkpoints and replaced parameters."""

from maskgrad.core.masks.modules.checkpoints import cut_error, is_rewinding, read_pruned, rewinding
from maskgrad.core.masks.modules.module_masks import (
    attach_masks,
    before_forward,
    detach_masks,
    forget_departed,
    hook_loads,
    hook_module,
    install_module_hooks,
    register_parent_hooks,
    watch_children,
)
from maskgrad.core.masks.modules.module_record import masks_of
from maskgrad.core.masks.modules.replacing import check_has_elements, is_quantized
from maskgrad.core.masks.modules.statistics import (
    freeze_trained_statistics,
    frozen_statistics,
    has_statistics,
    release_statistics,
    restorer_of_statistics,
    set_frozen_statistics,
)

__all__ = [
    "attach_masks",
    "before_forward",
    "check_has_elements",
    "cut_error",
    "detach_masks",
    "forget_departed",
    "freeze_trained_statistics",
    "frozen_statistics",
    "has_statistics",
    "hook_loads",
    "hook_module",
    "install_module_hooks",
    "is_quantized",
    "is_rewinding",
    "masks_of",
    "read_pruned",
    "register_parent_hooks",
    "release_statistics",
    "restorer_of_statistics",
    "rewinding",
    "set_frozen_statistics",
    "watch_children",
]
