"""Wanda: a weight's magnitude times the size of the input that it multiplies."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from maskgrad.core.names import is_transposed_linear
from maskgrad.core.scratch import evaluating
from maskgrad.core.slots import Slot
from maskgrad.errors import MaskError
from maskgrad.layers import SparseLinear
from maskgrad.pruning import ranks
from maskgrad.pruning.scores.scoring import (
    BatchLoss,
    Params,
    Scoring,
    check_data,
    precise,
    reading_as,
)

# Takes a module and the arguments of a call. Gives the sum of the squared inputs that each weight
# multiplies, in a shape that broadcasts to the weight's.
Meter: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Tensor]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ATTENTION_INPUTS = ("query", "key", "value")
_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def wanda(
    model: nn.Module,
    batch_loss: BatchLoss,
    batches: Iterable[Any],
    params: Params = None,
    *,
    process_group: Any = None,
    progress: bool = True,
) -> dict[str, Tensor]:
    """Wanda (Sun et al., 2024): `|w|` times the L2 norm of its input feature over all batches.

    Select with `scope="row"`. It is called like `snip`, but `batch_loss` only has to run the
    model, which is in `eval()` and records no gradient. Padding counts like any other token.
    Linear, convolution and attention layers can be scored.

    >>> import torch, maskgrad as mg
    >>> layer, x = torch.nn.Linear(2, 1), torch.tensor([[3.0, 0.0], [4.0, 1.0]])
    >>> scores = mg.scores.wanda(layer, layer, [x])
    >>> torch.allclose(scores["weight"], layer.weight.abs() * torch.tensor([5.0, 1.0]))
    True
    """
    scoring = Scoring(model, params, process_group)
    check_data(batch_loss, batches)
    squares: dict[Slot, Tensor] = {}

    def measure(slot: Slot, meter: Meter, *call: Any) -> None:
        squares[slot] = meter(*call) + squares.get(slot, 0)

    with ExitStack() as stack:
        for slot, module, meter in _meters(model, scoring.slots):
            hook = partial(measure, slot, meter)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for context in (torch.no_grad(), evaluating(model.modules()), scoring.leaving_no_trace()):
            stack.enter_context(context)
        # The fused transformer layer would call none of its children.
        fast_path = torch.backends.mha
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        scoring.run(batch_loss, batches, "Wanda" if progress else None)

    seen = [int(slot in squares) for slot in scoring.slots]
    seen = ranks.summed_counts(seen, scoring.device, scoring.group)
    if not all(seen):
        raise MaskError(
            f"{scoring.slots[seen.index(0)].name}: its layer was never called, so it has no inputs "
            "to measure. Pass batches that reach it, or leave it out with params=."
        )

    def score(slot: Slot, weight: Tensor) -> Tensor:
        magnitudes = weight.abs()
        total = torch.zeros_like(magnitudes).add_(squares.pop(slot, 0))
        return ranks.summed(total, scoring.group).sqrt_().mul_(magnitudes)

    return scoring.result(map(score, scoring.slots, scoring.weights()))


def _meters(model: nn.Module, slots: list[Slot]) -> list[tuple[Slot, nn.Module, Meter]]:
    """For each use of each weight, the module whose calls show its inputs."""
    attention_of = {
        module.out_proj: module
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention)
    }
    found: list[tuple[Slot, nn.Module, Meter]] = []
    for slot in slots:
        count = len(found)
        for module, name in slot.readers:
            if module in attention_of and name == "weight":
                found.append((slot, attention_of[module], _attention_output))
            elif meter := _meter(module, name):
                found.append((slot, module, meter))
        if len(found) == count:
            raise MaskError(
                f"{slot.name}: belongs to a {type(slot.readers[0][0]).__name__}, but Wanda needs "
                "the weight of a linear, convolution or attention layer. Name those with params=."
            )
    return found


def _meter(module: nn.Module, name: str) -> Meter | None:
    if isinstance(module, nn.MultiheadAttention):
        if name in _PROJECTIONS:
            return partial(_attention_input, _PROJECTIONS.index(name))
        return _attention_inputs if name == "in_proj_weight" else None
    if isinstance(module, SparseLinear) and name == "values":
        return lambda layer, *call: _feature_squares(_first(*call))[layer.indices()[1]]
    if name != "weight":
        return None
    if isinstance(module, nn.Linear):
        return lambda _, *call: _feature_squares(_first(*call))
    if is_transposed_linear(module):
        return lambda _, *call: _feature_squares(_first(*call))[:, None]
    return _patch_squares if isinstance(module, _CONVOLUTIONS) else None


def _first(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    return (*arguments, *keywords.values())[0]


def _squares(inputs: Tensor) -> Tensor:
    return inputs.to(precise(inputs.dtype)).abs().square_()


def _feature_squares(inputs: Tensor) -> Tensor:
    return _squares(inputs).reshape(-1, inputs.shape[-1]).sum(0)


def _patch_squares(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """A convolution is linear in its weight, whose gradient is thus the sum of what it meets."""
    with torch.inference_mode(False), torch.enable_grad():
        squares = _squares(_first(arguments, keywords).detach())
        options = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        twin = _CONVOLUTIONS[len(layer.kernel_size) - 1](
            layer.in_channels,
            layer.groups,
            bias=False,
            device="meta",
            **{option: getattr(layer, option) for option in options},
        )
        twin.weight = nn.Parameter(squares.new_ones(twin.weight.shape))
        with torch.autocast(squares.device.type, enabled=False):
            (sums,) = torch.autograd.grad(twin(squares).sum(), twin.weight)
    return sums.repeat_interleave(layer.out_channels // layer.groups, dim=0)


def _attention_input(index: int, _: Any, arguments: Any, keywords: dict[str, Any]) -> Tensor:
    by_name = dict(zip(_ATTENTION_INPUTS, arguments, strict=False)) | keywords
    return _feature_squares(by_name[_ATTENTION_INPUTS[index]])


def _attention_inputs(attention: Any, *call: Any) -> Tensor:
    thirds = [_attention_input(index, attention, *call) for index in range(3)]
    return torch.stack(thirds).repeat_interleave(attention.embed_dim, dim=0)


def _attention_output(attention: Any, arguments: Any, keywords: dict[str, Any]) -> Tensor:
    """`out_proj` is never called. With the identity in its place, the output is its input."""

    def identity(weight: Tensor) -> Tensor:
        return torch.eye(len(weight), dtype=weight.dtype, device=weight.device)

    with ExitStack() as stack:
        stack.enter_context(reading_as([(attention.out_proj, "weight")], identity))
        if attention.out_proj.bias is not None:
            stack.enter_context(reading_as([(attention.out_proj, "bias")], torch.zeros_like))
        return _feature_squares(attention.forward(*arguments, **keywords)[0])
