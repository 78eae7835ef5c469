"""Running a model on example inputs, and leaving no trace."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TypeAlias

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import evaluating, scratch_buffers
from maskgrad.errors import MaskError
from maskgrad.gating import keeping_random_state

ExampleInputs: TypeAlias = Tensor | Sequence[object] | Mapping[str, object]


def run(
    model: nn.Module,
    example: ExampleInputs,
    training: Sequence[nn.Module] = (),
    watching: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> list[Tensor]:
    """The output tensors, with all modules but `training` in `eval()`, inside `watching()`."""
    if not isinstance(example, Tensor | tuple | list | Mapping):
        raise MaskError(
            f"example_inputs: got {reprlib.repr(example)}, expected a tensor, a tuple of the "
            "model's arguments or a dict of its keyword arguments."
        )
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_torch.without_compilation())
        stack.enter_context(evaluating(model.modules()))
        stack.enter_context(scratch_buffers(model))
        for device in {parameter.device for parameter in model.parameters()}:
            stack.enter_context(keeping_random_state(device))
        for module in training:
            module.training = True
        stack.enter_context(watching())
        if isinstance(example, Mapping):
            output = model(**{key: _copied(value) for key, value in example.items()})
        else:
            output = model(*map(_copied, [example] if isinstance(example, Tensor) else example))
    return list(_outputs(output, set()))


def _copied(argument: object) -> object:
    """Since a model may write to its input."""
    return argument.clone() if isinstance(argument, Tensor) else argument


def _outputs(value: object, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not type(value).__name__.endswith("Cache"):
        seen.add(id(value))
        if isinstance(value, tuple | list):
            parts = list(value)
        else:
            table = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            parts = [part for key, part in table.items() if key != "past_key_values"]
        for part in parts:
            if not callable(part):
                yield from _outputs(part, seen)
