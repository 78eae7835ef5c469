"""Running a model to learn something about it: its inputs, its outputs and its side effects."""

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
    "leaves",
    "map_leaves",
    "map_tensors",
    "named_leaves",
    "observing",
    "output_tensors",
    "tensors_in",
    "without_side_effects",
]
