"""Weights that a module computes from stored ones: gates, `masked` and `pack` plug in here."""

from maskgrad.core.computed.baking import bake
from maskgrad.core.computed.read_only import read_only
from maskgrad.core.computed.reading import call_with
from maskgrad.core.computed.scratch import evaluating, scratch_buffers
from maskgrad.core.computed.sharding import note_sharding, refuse_tensor_parallel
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
from maskgrad.core.computed.visitors import (
    Derived,
    buffer_overrides,
    is_placeholder,
    refuse_parametrizing,
    tool_attribute,
    traced_as_leaf,
)

__all__ = [
    "Derived",
    "Forward",
    "WeightTransform",
    "add_transform",
    "bake",
    "buffer_overrides",
    "call_with",
    "check_loads_early",
    "compute",
    "evaluating",
    "is_placeholder",
    "note_sharding",
    "read_only",
    "refuse_parametrizing",
    "refuse_tensor_parallel",
    "remove_transform",
    "scratch_buffers",
    "stop_checking_loads",
    "stored_parameter",
    "tool_attribute",
    "traced_as_leaf",
    "transforms_of",
    "with_dense_gradient",
]
