"""Choosing masks: scores rate elements, `select` keeps the best, schedules do so in training."""

from maskgrad.core.running import ExampleInputs
from maskgrad.pruning import schedules, scores
from maskgrad.pruning.arguments import (
    checked_device,
    checked_fraction,
    checked_int,
    checked_scale,
)
from maskgrad.pruning.oneshot import (
    Importance,
    Moments,
    check_writable,
    damped_factor,
    find_blocks,
    heads_and_routers,
    joined,
    prune_oneshot,
    refit_to_original,
    sampled_rows,
)
from maskgrad.pruning.ranks import Group, group_for, summed
from maskgrad.pruning.scores import (
    ModuleCall,
    Padding,
    RowFilter,
    Use,
    intercepting,
    progress_bar,
    uses_of,
)
from maskgrad.pruning.selecting import select
from maskgrad.pruning.units import (
    Resize,
    UnitGroup,
    Units,
    UnitSlice,
    Usage,
    resize,
    resize_to,
    shrink,
    shrunk_sizes,
    usage_of,
)

__all__ = [
    "ExampleInputs",
    "Group",
    "Importance",
    "ModuleCall",
    "Moments",
    "Padding",
    "Resize",
    "RowFilter",
    "UnitGroup",
    "UnitSlice",
    "Units",
    "Usage",
    "Use",
    "check_writable",
    "checked_device",
    "checked_fraction",
    "checked_int",
    "checked_scale",
    "damped_factor",
    "find_blocks",
    "group_for",
    "heads_and_routers",
    "intercepting",
    "joined",
    "progress_bar",
    "prune_oneshot",
    "refit_to_original",
    "resize",
    "resize_to",
    "sampled_rows",
    "schedules",
    "scores",
    "select",
    "shrink",
    "shrunk_sizes",
    "summed",
    "usage_of",
    "uses_of",
]
