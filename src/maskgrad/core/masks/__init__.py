"""Freezing and pruning, kept through steps, copies and loads.

A verb (`verbs`) describes each parameter's new masks, and `changes` checks and writes them into a
`ParamMasks`. That is attached to the tensor (`tensors/`), where it masks gradients, and to its
module (`modules/`), which keeps it through copies and checkpoints. `optimizers/` puts held elements
back after each step.
"""

from maskgrad.core.masks.averages import follow_masks
from maskgrad.core.masks.bounding import bound, bounds, bounds_of, check_bounds, set_bounds
from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.interrupts import uninterrupted
from maskgrad.core.masks.modules import (
    before_forward,
    cut_error,
    detach_masks,
    forget_departed,
    frozen_statistics,
    has_statistics,
    hook_loads,
    hook_module,
    install_module_hooks,
    is_quantized,
    is_rewinding,
    masks_of,
    read_pruned,
    restorer_of_statistics,
    rewinding,
    set_frozen_statistics,
    watch_children,
)
from maskgrad.core.masks.optimizers import (
    check_optimizer,
    parameters_of,
    reset_parameters,
    retire,
)
from maskgrad.core.masks.rewiring import adopt_copied, adopt_pattern, checked_sources, rewire
from maskgrad.core.masks.snapshots import MaskSnapshot, restore_snapshots
from maskgrad.core.masks.tensors import (
    CODINGS,
    Bounds,
    Limit,
    decode_mask,
    decode_positions,
    encode_gaps,
    encode_mask,
    encode_positions,
    is_empty,
    masks_on,
    zero_dropped_,
)
from maskgrad.core.masks.transfer import Model, masks, set_masks, trainable, unmasked_state
from maskgrad.core.masks.verbs import Target, freeze, prune, train_only, unfreeze, unprune

__all__ = [
    "CODINGS",
    "Bounds",
    "Limit",
    "MaskChange",
    "MaskSnapshot",
    "MaskState",
    "Model",
    "Target",
    "adopt_copied",
    "adopt_pattern",
    "apply_changes",
    "before_forward",
    "bound",
    "bounds",
    "bounds_of",
    "check_bounds",
    "check_optimizer",
    "checked_sources",
    "cut_error",
    "decode_mask",
    "decode_positions",
    "detach_masks",
    "encode_gaps",
    "encode_mask",
    "encode_positions",
    "follow_masks",
    "forget_departed",
    "freeze",
    "frozen_statistics",
    "has_statistics",
    "hook_loads",
    "hook_module",
    "install_module_hooks",
    "is_empty",
    "is_quantized",
    "is_rewinding",
    "mask_state",
    "masks",
    "masks_of",
    "masks_on",
    "parameters_of",
    "prune",
    "read_pruned",
    "reset_parameters",
    "restore_snapshots",
    "restorer_of_statistics",
    "retire",
    "rewinding",
    "rewire",
    "set_bounds",
    "set_frozen_statistics",
    "set_masks",
    "train_only",
    "trainable",
    "unfreeze",
    "uninterrupted",
    "unmasked_state",
    "unprune",
    "watch_children",
    "zero_dropped_",
]
