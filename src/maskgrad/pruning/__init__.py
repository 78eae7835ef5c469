"""Choosing masks: scores rate elements, `select` keeps the best, schedules do so in training."""

from maskgrad.pruning import schedules, scores
from maskgrad.pruning.oneshot import prune_oneshot
from maskgrad.pruning.selecting import select
from maskgrad.pruning.units import (
    ExampleInputs,
    Resize,
    UnitGroup,
    Units,
    Usage,
    is_size_name,
    matching_configs,
    resize,
    shrink,
    shrunk_sizes,
    usage_of,
)

__all__ = [
    "ExampleInputs",
    "Resize",
    "UnitGroup",
    "Units",
    "Usage",
    "is_size_name",
    "matching_configs",
    "prune_oneshot",
    "resize",
    "schedules",
    "scores",
    "select",
    "shrink",
    "shrunk_sizes",
    "usage_of",
]
