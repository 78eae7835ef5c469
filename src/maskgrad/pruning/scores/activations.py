"""Wanda: a weight's magnitude times the size of the input that it multiplies."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from maskgrad.core.computed import evaluating
from maskgrad.core.selection import ParamRef, Params
from maskgrad.errors import MaskError
from maskgrad.kernels import working_dtype
from maskgrad.layer_types import weight_type
from maskgrad.pruning import ranks
from maskgrad.pruning.ranks import Group
from maskgrad.pruning.scores.scoring import Batch, BatchLoss, Scoring, check_data, reading_as

# Takes a module and the arguments of a call. Gives the sum of the squared inputs that each weight
# multiplies, in a shape that broadcasts to the weight's.
Meter: TypeAlias = Callable[..., Tensor]
_Arguments: TypeAlias = tuple[Tensor, ...]
_Keywords: TypeAlias = dict[str, Tensor]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ATTENTION_INPUTS = ("query", "key", "value")
_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def wanda(
    model: nn.Module,
    batch_loss: BatchLoss[Batch],
    batches: Iterable[Batch],
    params: Params = None,
    *,
    exclude: Params = None,
    process_group: Group = None,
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
    scoring = Scoring(model, params, exclude, process_group)
    check_data(batch_loss, batches)
    squares: dict[ParamRef, Tensor] = {}

    def measure(ref: ParamRef, meter: Meter, *call: object) -> None:
        squares[ref] = meter(*call) + squares.get(ref, 0)

    with ExitStack() as stack:
        for ref, module, meter in _meters(model, scoring.refs):
            hook = partial(measure, ref, meter)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for context in (torch.no_grad(), evaluating(model.modules()), scoring.leaving_no_trace()):
            stack.enter_context(context)
        # The fused transformer layer would call none of its children.
        fast_path = torch.backends.mha
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        scoring.run(batch_loss, batches, "Wanda" if progress else None)

    seen = [int(ref in squares) for ref in scoring.refs]
    seen = ranks.summed_counts(seen, scoring.device, scoring.group)
    if not all(seen):
        raise MaskError(
            f"{scoring.refs[seen.index(0)].name}: its layer was never called, so it has no inputs "
            "to measure. Pass batches that reach it, or leave it out with params=."
        )

    def score(ref: ParamRef, weight: Tensor) -> Tensor:
        magnitudes = weight.abs()
        total = torch.zeros_like(magnitudes).add_(squares.pop(ref, 0))
        return ranks.summed(total, scoring.group).sqrt_().mul_(magnitudes)

    return scoring.result(map(score, scoring.refs, scoring.weights()))


def _meters(model: nn.Module, refs: list[ParamRef]) -> list[tuple[ParamRef, nn.Module, Meter]]:
    """For each use of each weight, the module whose calls show its inputs."""
    attention_of = {
        module.out_proj: module
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention)
    }
    found: list[tuple[ParamRef, nn.Module, Meter]] = []
    for ref in refs:
        count = len(found)
        for module, name in ref.readers:
            if module in attention_of and name == "weight":
                found.append((ref, attention_of[module], _attention_output))
            elif meter := _meter(ref, module, name):
                found.append((ref, module, meter))
        if len(found) == count:
            raise MaskError(
                f"{ref.name}: belongs to a {type(ref.readers[0][0]).__name__}, but Wanda needs "
                "the weight of a linear, convolution or attention layer. Name those with params=."
            )
    return found


def _meter(ref: ParamRef, module: nn.Module, name: str) -> Meter | None:
    entry = weight_type(type(module), name)
    if entry is None:
        return None
    if entry.product == "attention":
        if name in _PROJECTIONS:
            return partial(_attention_input, _PROJECTIONS.index(name))
        return _attention_inputs
    if entry.product == "linear":
        # A sparse layer has one score for each connection.
        columns = ref.sparse.pattern.coordinates()[1] if ref.sparse else slice(None)
        index = columns if entry.axes.inputs == 1 else (columns, None)
        return lambda _, *call: _feature_squares(_first(*call))[index]
    return _patch_squares if entry.product == "convolution" else None


def _first(arguments: _Arguments, keywords: _Keywords) -> Tensor:
    return (*arguments, *keywords.values())[0]


def _squares(inputs: Tensor) -> Tensor:
    return inputs.to(working_dtype(inputs.dtype)).abs().square_()


def _feature_squares(inputs: Tensor) -> Tensor:
    return _squares(inputs).reshape(-1, inputs.shape[-1]).sum(0)


def _patch_squares(layer: nn.Conv2d, arguments: _Arguments, keywords: _Keywords) -> Tensor:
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


def _attention_input(index: int, _: object, arguments: _Arguments, keywords: _Keywords) -> Tensor:
    by_name = dict(zip(_ATTENTION_INPUTS, arguments, strict=False)) | keywords
    return _feature_squares(by_name[_ATTENTION_INPUTS[index]])


def _attention_inputs(
    attention: nn.MultiheadAttention, arguments: _Arguments, keywords: _Keywords
) -> Tensor:
    thirds = [_attention_input(index, attention, arguments, keywords) for index in range(3)]
    return torch.stack(thirds).repeat_interleave(attention.embed_dim, dim=0)


def _attention_output(
    attention: nn.MultiheadAttention, arguments: _Arguments, keywords: _Keywords
) -> Tensor:
    """`out_proj` is never called. With the identity in its place, the output is its input."""

    def identity(weight: Tensor) -> Tensor:
        return torch.eye(len(weight), dtype=weight.dtype, device=weight.device)

    with ExitStack() as stack:
        stack.enter_context(reading_as([(attention.out_proj, "weight")], identity))
        if attention.out_proj.bias is not None:
            stack.enter_context(reading_as([(attention.out_proj, "bias")], torch.zeros_like))
        forward: Callable[..., tuple[Tensor, object]] = attention.forward
        return _feature_squares(forward(*arguments, **keywords)[0])
