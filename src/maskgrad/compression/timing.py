"""Times models and their layers, on this machine and with torch's current number of threads."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import nn

from maskgrad.core.running import (
    ExampleInputs,
    as_arguments,
    copy_tensors,
    observing,
    tensors_in,
    without_side_effects,
)
from maskgrad.pruning import ModuleCall, intercepting

_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 3.0, 5, 41


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Let `model` run as it does when deployed, fast paths included, and restore it afterwards."""
    with without_side_effects(model), torch.no_grad():
        model.eval()
        yield


def seconds_of(
    model: nn.Module, original: nn.Module, example: ExampleInputs
) -> tuple[float, float]:
    """Return the seconds that a call of each takes.

    They take turns, so that a slow spell of the machine hits both alike.
    """
    rounds: list[tuple[float, float]] = []
    with evaluating(model), evaluating(original):
        _time(model, example), _time(original, example)
        while len(rounds) < _MOST_ROUNDS and (
            len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < _SECONDS
        ):
            rounds.append((_time(model, example), _time(original, example)))
    before = statistics.median(old for _, old in rounds)
    return before * statistics.median(new / old for new, old in rounds), before


def layer_seconds(
    model: nn.Module, layers: Iterable[nn.Module], example: ExampleInputs
) -> dict[nn.Module, float]:
    """Return the seconds from the start of each layer to that of the next.

    So a layer is charged with the norm, the activation or the attention that follows it.
    """
    rounds: list[dict[nn.Module, float]] = []
    starts: list[tuple[nn.Module, float]] = []

    def note(call: ModuleCall) -> object:
        starts.append((call.module, _clock(call.input)))
        return call.run()

    with observing(model), intercepting(layers := list(layers), note):
        for _ in range(3):
            starts.clear()
            _time(model, example)
            ends = [*(time for _, time in starts[1:]), _clock(example)]
            rounds.append(dict.fromkeys(layers, 0.0))
            for (layer, start), end in zip(starts, ends, strict=False):
                rounds[-1][layer] += end - start
    return {layer: min(each[layer] for each in rounds) for layer in layers}


def _time(model: nn.Module, example: ExampleInputs) -> float:
    arguments, keywords = copy_tensors(as_arguments(example))
    start = _clock(example)
    return _clock(model(*arguments, **keywords)) - start


def _clock(tree: object) -> float:
    """Wait for the accelerators that these tensors are on, and read the clock."""
    for device in {tensor.device for tensor in tensors_in(tree) if not tensor.is_cpu}:
        torch.zeros((), device=device).item()
    return perf_counter()
