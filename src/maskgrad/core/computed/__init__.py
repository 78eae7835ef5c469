"""Weights that a module computes from stored ones: gates, `masked` and `pack` plug in here."""

from maskgrad.core.computed.baking import bake
from maskgrad.core.computed.scratch import evaluating, scratch_buffers
from maskgrad.core.computed.subclassing import (
    add_transform,
    check_loads_early,
    remove_transform,
    stop_checking_loads,
)
from maskgrad.core.computed.transforms import (
    Forward,
    WeightTransform,
    compute,
    stored_parameter,
    transforms_of,
    with_dense_gradient,
)

__all__ = [
    "Forward",
    "WeightTransform",
    "add_transform",
    "bake",
    "check_loads_early",
    "compute",
    "evaluating",
    "remove_transform",
    "scratch_buffers",
    "stop_checking_loads",
    "stored_parameter",
    "transforms_of",
    "with_dense_gradient",
]
