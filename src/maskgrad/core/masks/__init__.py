"""Freezing and pruning, kept through steps, copies and loads.

A verb (`verbs`) describes each parameter's new masks, and `changes` checks and writes them into a
`ParamMasks`. That is attached to the tensor (`tensor_hooks`), where it masks gradients, and to the
module (`module_masks`), which keeps it through copies and checkpoints. `stepping` runs the
`projections` after each optimizer step.
"""

from maskgrad.core.masks.averages import follow_masks
from maskgrad.core.masks.bits import is_empty, zero_dropped_
from maskgrad.core.masks.bounding import bound, bounds, bounds_of, check_bounds, set_bounds
from maskgrad.core.masks.changes import MaskChange, MaskState, apply_changes, mask_state
from maskgrad.core.masks.checkpoints import cut_error, is_rewinding, read_pruned
from maskgrad.core.masks.coding import (
    CODINGS,
    decode_mask,
    decode_positions,
    encode_gaps,
    encode_mask,
    encode_positions,
)
from maskgrad.core.masks.interrupts import uninterrupted
from maskgrad.core.masks.limits import Bounds, Limit
from maskgrad.core.masks.module_masks import (
    before_forward,
    detach_masks,
    forget_departed,
    hook_loads,
    hook_module,
    install_global_hooks,
    install_module_hooks,
    masks_of,
    watch_children,
)
from maskgrad.core.masks.optimizer_state import check_optimizer, move_elements, parameters_of
from maskgrad.core.masks.replacing import is_quantized
from maskgrad.core.masks.rewiring import adopt_copied, adopt_pattern, checked_sources, rewire
from maskgrad.core.masks.snapshots import MaskSnapshot, restore_snapshots
from maskgrad.core.masks.statistics import frozen_statistics, has_statistics, set_frozen_statistics
from maskgrad.core.masks.stepping import retire
from maskgrad.core.masks.tensor_hooks import masks_on
from maskgrad.core.masks.transfer import Model, masks, rewind, set_masks, trainable, unmasked_state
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
    "install_global_hooks",
    "install_module_hooks",
    "is_empty",
    "is_quantized",
    "is_rewinding",
    "mask_state",
    "masks",
    "masks_of",
    "masks_on",
    "move_elements",
    "parameters_of",
    "prune",
    "read_pruned",
    "restore_snapshots",
    "retire",
    "rewind",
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
