"""Weights that a module computes from stored ones: gates, `masked` and `pack` plug in here."""

from maskgrad.core.computed.baking import bake
from maskgrad.core.computed.load_check import check_loads_early, stop_checking_loads
from maskgrad.core.computed.modes import evaluating
from maskgrad.core.computed.read_only import read_only
from maskgrad.core.computed.reading import call_with, call_with_stored
from maskgrad.core.computed.subclassing import (
    Subclassed,
    add_transform,
    layer_mixins,
    original_class,
    remove_transform,
    set_mixin,
)
from maskgrad.core.computed.symbolic_tracing import traced_as_leaf
from maskgrad.core.computed.transforms import (
    Forward,
    WeightTransform,
    compute,
    stored_parameter,
    transforms_of,
    with_dense_gradient,
)
from maskgrad.core.state import adapt_parents

__all__ = [
    "Forward",
    "Subclassed",
    "WeightTransform",
    "adapt_parents",
    "add_transform",
    "bake",
    "call_with",
    "call_with_stored",
    "check_loads_early",
    "compute",
    "evaluating",
    "layer_mixins",
    "original_class",
    "read_only",
    "remove_transform",
    "set_mixin",
    "stop_checking_loads",
    "stored_parameter",
    "traced_as_leaf",
    "transforms_of",
    "with_dense_gradient",
]
