"""Scores that need no data."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.computed import evaluating
from maskgrad.core.running import (
    ExampleInputs,
    call_model,
    map_tensors,
    output_tensors,
    without_side_effects,
)
from maskgrad.core.selection import Params, helper_modules, param_refs
from maskgrad.errors import MaskError
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.scores.gradients import gradients_of
from maskgrad.pruning.scores.scoring import Scoring, probing, reading_as

Tree = TypeVar("Tree")


def magnitude(
    model: nn.Module, params: Params = None, *, exclude: Params = None, process_group: Group = None
) -> dict[str, Tensor]:
    """`|w|`.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(3, 1)
    >>> _ = torch.nn.init.constant_(layer.weight, -2.0)
    >>> mg.scores.magnitude(mg.prune(layer, where=mg.at[0, 1]))
    {'weight': tensor([[2., -inf, 2.]])}
    """
    scoring = Scoring(model, params, exclude, process_group)
    return scoring.shared_result(weight.abs() for weight in scoring.weights())


def random(
    model: nn.Module,
    params: Params = None,
    *,
    exclude: Params = None,
    generator: torch.Generator | None = None,
    process_group: Group = None,
) -> dict[str, Tensor]:
    """Uniform numbers from 0 to 1, drawn from `generator` or else from torch's global one.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(5, 2)
    >>> keep = mg.select(mg.scores.random(layer), sparsity=0.7)
    >>> int(mg.prune(layer, keep=keep).weight.count_nonzero())
    3
    """
    scoring = Scoring(model, params, exclude, process_group)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise MaskError(f"generator: got {generator!r}, expected a torch.Generator.")

    def draw(weight: Tensor) -> Tensor:
        device = weight.device if generator is None else generator.device
        scores = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device=device)
        return scores.to(weight.device)

    return scoring.shared_result(map(draw, scoring.weights()))


def synflow(
    model: nn.Module,
    example_input: ExampleInputs,
    params: Params = None,
    *,
    exclude: Params = None,
    process_group: Group = None,
) -> dict[str, Tensor]:
    """SynFlow (Tanaka et al., 2020): each weight's share of all paths from input to output.

    The model runs once, in `eval()` and float64, on the absolute values of its parameters and
    buffers. The method prunes a little and scores again, a hundred times.

    Args:
        model: The module to score.
        example_input: A tensor, a tuple of arguments or a dict of keyword arguments. Its floating
            tensors are replaced by ones; token ids and all else are passed as they are.

    >>> import torch, maskgrad as mg
    >>> layer = torch.nn.Linear(2, 3)
    >>> scores = mg.scores.synflow(layer, torch.empty(1, 2))
    >>> torch.equal(scores["weight"], layer.weight.abs().double())
    True
    """
    scoring = Scoring(model, params, exclude, process_group)
    scoring.check_not_sharded()
    helpers = helper_modules(model)
    with ExitStack() as stack:
        stack.enter_context(evaluating(model.modules()))
        for ref in param_refs(model):
            if ref.is_maskable and ref.owners[0][0] not in helpers:
                stack.enter_context(reading_as(ref.readers, _positive))
        probes = stack.enter_context(probing(scoring.refs))
        stack.enter_context(without_side_effects(model))
        for module in set(model.modules()) - helpers:
            buffers = _torch.own_buffers(module)
            for name, buffer in buffers.items():
                buffers[name] = _map_floats(_positive, buffer)
        ones = _map_floats(lambda x: torch.ones_like(x, dtype=torch.float64), example_input)
        output = call_model(model, ones, "example_input")
        sums = [x.sum().to(scoring.device) for x in output_tensors(output) if x.requires_grad]
        if not sums:
            raise MaskError(
                f"model: returned a {type(output).__name__} with no tensor that depends on its "
                "weights. Wrap it in a module that returns its logits."
            )
        gradients = gradients_of(torch.stack(sums).sum(), probes)
        pairs = zip(scoring.weights(), gradients, strict=True)
        scores = [(weight * gradient).abs_() for weight, gradient in pairs]
    return scoring.shared_result(scores)


def _positive(tensor: Tensor) -> Tensor:
    return tensor.detach().abs().double()


def _map_floats(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    return map_tensors(lambda x: function(x) if x.is_floating_point() else x, tree)
