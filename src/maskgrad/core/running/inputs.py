"""Defines what `example_inputs` means, for every call that takes it."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from maskgrad.core.running.nested import Tree, map_tensors
from maskgrad.errors import MaskError

ExampleInputs: TypeAlias = Tensor | Sequence[object] | Mapping[str, object]
"""A tensor, a tuple or list of the model's arguments, or a dict of its keyword arguments."""


def as_arguments(
    inputs: object, name: str = "example_inputs"
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Split example inputs into positional and keyword arguments. Errors call them `name`.

    A list counts as a tuple, because a `DataLoader` collates tuples into lists.
    """
    if isinstance(inputs, Tensor | PackedSequence):
        return (inputs,), {}
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    if isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs):
        return (), dict(inputs)
    raise MaskError(
        f"{name}: got {reprlib.repr(inputs)}, expected a tensor, a tuple of the model's arguments "
        "or a dict of its keyword arguments. Put any other single argument in a tuple."
    )


def copy_tensors(tree: Tree) -> Tree:
    """Copy the containers and tensors of a batch, so that a model or a loss may change them.

    A tensor that occurs twice is copied once: attention layers check `query is key`.
    """
    copies: dict[int, Tensor] = {}

    def copy_once(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()
        return copies[id(tensor)]

    return map_tensors(copy_once, tree)


def call_model(model: nn.Module, inputs: object, name: str = "example_inputs") -> object:
    """Call `model` on a copy of example inputs, and return its output."""
    arguments, keywords = copy_tensors(as_arguments(inputs, name))
    return model(*arguments, **keywords)
