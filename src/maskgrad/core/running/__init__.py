"""Running a model to learn something about it: its inputs, outputs, graph and side effects."""

from maskgrad.core.running.graph import leaf_of, leaf_tensors, node_of, upstream
from maskgrad.core.running.inputs import ExampleInputs, as_arguments, call_model, copy_tensors
from maskgrad.core.running.nested import (
    leaves,
    map_leaves,
    map_tensors,
    named_leaves,
    output_tensors,
    tensors_in,
)
from maskgrad.core.running.side_effects import fork_rng, observing, without_side_effects

__all__ = [
    "ExampleInputs",
    "as_arguments",
    "call_model",
    "copy_tensors",
    "fork_rng",
    "leaf_of",
    "leaf_tensors",
    "leaves",
    "map_leaves",
    "map_tensors",
    "named_leaves",
    "node_of",
    "observing",
    "output_tensors",
    "tensors_in",
    "upstream",
    "without_side_effects",
]
