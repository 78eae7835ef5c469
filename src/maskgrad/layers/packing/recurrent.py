"""Recurrent layers and cells on packed weights.

The layer's own `forward` checks the input and prepares the states. It then hands its weights to
one of torch's fused functions, and a packed one among them brings the call here.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn

from maskgrad.core.computed import call_with, transforms_of
from maskgrad.layer_types import WeightType
from maskgrad.layers.packing.products import PackedOperand, densified, is_only_packed, linear

Weight: TypeAlias = Tensor | PackedOperand
State: TypeAlias = tuple[Tensor, ...]
Cell: TypeAlias = Callable[[Tensor, Tensor, State], State]
"""From the products with the input and with the hidden state, and the state, to the next state."""

# Costs in dense multiply-adds: of Python for one step, and of forming one element of a weight.
_STEP_COST, _REBUILD_COST = 6_000_000, 40
# Smaller batches are no faster than this one, since memory bandwidth limits them.
_LEAST_BATCH = 4
# The density at which the kernels take as long as a dense product.
_EVEN_DENSITY = 0.28


def recurrent_forward(
    name: str, entry: WeightType, module: nn.Module, /, *arguments: object, **keywords: object
) -> object:
    """The shortcut of `RNN`, `GRU`, `LSTM` and their cells."""
    weights = {
        each: (cast(Tensor, RecurrentOperand(module, each)), 1)
        for each in transforms_of(module)
        if is_only_packed(module, each) and each.startswith("weight_")
    }
    return call_with(module, weights, lambda: entry.layer.forward(module, *arguments, **keywords))


class RecurrentOperand(PackedOperand):
    """Runs the steps on the sparse kernels, unless torch's fused function would be faster."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        run, cell = _FUNCTIONS[function]
        result = run(cell, *arguments)
        return function(*map(densified, arguments)) if result is None else result


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    gates = from_input + from_hidden
    entering, staying, candidate, leaving = gates.chunk(4, -1)
    memory = torch.addcmul(staying.sigmoid() * state[1], entering.sigmoid(), candidate.tanh())
    return leaving.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    inputs, hidden = from_input.split(sizes, -1), from_hidden.split(sizes, -1)
    reset, update = (inputs[0] + hidden[0]).sigmoid().chunk(2, -1)
    candidate = torch.addcmul(inputs[1], reset, hidden[1]).tanh()
    return (torch.addcmul(candidate, update, state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


class DirectionWeights(NamedTuple):
    """The parameters of one direction of one layer."""

    input: Weight
    hidden: Weight
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Weight | None = None


def _run_cell(
    cell: Cell,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    *parameters: Tensor,
) -> State | Tensor | None:
    """What `torch.lstm_cell` and its like return, or None to leave the call to them."""
    weights, state = DirectionWeights(*parameters), _as_state(first)
    expected = (x.shape[0], weights.hidden.shape[1])
    if not _have_kernels(parameters, x, state) or any(part.shape != expected for part in state):
        return None
    state = _step(cell, linear(x, weights.input, weights.input_bias), state, weights)
    return state if cell is _lstm else state[0]


def _run_layers(cell: Cell, x: Tensor, *arguments: object) -> State | None:
    """What `torch.lstm` and its like return, or None to leave the call to them."""
    sizes, is_batch_first = None, False
    if x.dim() == 2:  # The data of a `PackedSequence`, with the batch size of each step.
        sizes, arguments = cast(Tensor, arguments[0]).tolist(), arguments[1:]
    else:
        is_batch_first, arguments = bool(arguments[-1]), arguments[:-1]
    first, parameters, has_bias, layers, dropout, is_training, is_bidirectional = cast(
        tuple[Tensor, list[Tensor], bool, int, float, bool, bool], arguments
    )
    x, directions, state = (
        x.transpose(0, int(is_batch_first)),
        1 + is_bidirectional,
        _as_state(first),
    )
    weights = _by_direction(parameters, layers * directions, has_bias)
    steps, batch = (len(sizes), sizes[0]) if sizes else x.shape[:2]
    widths = (weights[0].hidden.shape[1], weights[0].hidden.shape[0] // 4)[: len(state)]
    fits = [tuple(part.shape) for part in state] == [(len(weights), batch, n) for n in widths]
    # A loop cannot be exported for any length.
    if not (fits and isinstance(steps, int) and steps and _have_kernels(parameters, x, state)):
        return None
    if not torch.compiler.is_compiling() and _fused_is_better(parameters, steps, batch, x, state):
        return None
    lasts = []
    for layer in range(layers):
        if layer and dropout and is_training:
            x = nn.functional.dropout(x, dropout)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            start, is_reversed = tuple(part[index] for part in state), bool(index % directions)
            output, last = _run_direction(cell, x, sizes, start, weights[index], is_reversed)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    finals = [torch.stack([last[index] for last in lasts]) for index in range(len(state))]
    return x.transpose(0, int(is_batch_first)), *finals


def _run_direction(
    cell: Cell,
    x: Tensor,
    sizes: list[int] | None,
    state: State,
    weights: DirectionWeights,
    is_reversed: bool,
) -> tuple[Tensor, State]:
    """The outputs of all steps, and the last state of each sequence."""
    # The input does not depend on the state, so one product serves all steps.
    from_inputs = linear(x, weights.input, weights.input_bias)
    steps = from_inputs.unbind() if sizes is None else from_inputs.split(sizes)
    outputs = []
    for from_input in reversed(steps) if is_reversed else steps:
        running = from_input.shape[0]
        if sizes is None or running == sizes[0]:
            state = _step(cell, from_input, state, weights)
            outputs.append(state[0])
        else:
            # The other sequences have ended or, backwards, not begun. They keep their state.
            new = _step(cell, from_input, tuple(part[:running] for part in state), weights)
            state = tuple(torch.cat([a, b[running:]]) for a, b in zip(new, state, strict=True))
            outputs.append(new[0])
    outputs = outputs[::-1] if is_reversed else outputs
    return torch.stack(outputs) if sizes is None else torch.cat(outputs), state


def _step(cell: Cell, from_input: Tensor, state: State, weights: DirectionWeights) -> State:
    state = cell(from_input, linear(state[0], weights.hidden, weights.hidden_bias), state)
    if weights.projection is None:
        return state
    return linear(state[0], weights.projection), state[1]


def _as_state(first: Tensor | Sequence[Tensor]) -> State:
    return (first,) if isinstance(first, Tensor) else tuple(first)


def _by_direction(parameters: list[Tensor], count: int, has_bias: bool) -> list[DirectionWeights]:
    length = len(parameters) // count
    groups = [parameters[start : start + length] for start in range(0, len(parameters), length)]
    if has_bias:
        return [DirectionWeights(*group) for group in groups]
    return [DirectionWeights(group[0], group[1], None, None, *group[2:]) for group in groups]


def _have_kernels(parameters: Sequence[Weight], x: Tensor, state: State) -> bool:
    """False off the CPU, and if no weight is sparse: there the fused function is always faster."""
    packed = [weight for weight in parameters if isinstance(weight, PackedOperand)]
    return (
        x.is_cpu
        and all(weight.has_kernel(each) for weight in packed for each in (x, *state))
        and not all(weight.packed.has_frozen for weight in packed)
    )


def _fused_is_better(
    parameters: Sequence[Weight], steps: int, batch: int, x: Tensor, state: State
) -> bool:
    """Whether building dense weights for torch's function costs less than our loop in Python."""
    matrices = [weight for weight in parameters if len(weight.shape) == 2]
    saved = -steps * _STEP_COST * len(matrices) / 2
    for weight in matrices:
        if isinstance(weight, PackedOperand) and not weight.packed.has_frozen:
            size = math.prod(weight.shape)
            share = len(weight.packed.pattern) / max(size, 1) / _EVEN_DENSITY
            saved += size * (_REBUILD_COST + steps * max(batch, _LEAST_BATCH) * (1 - share))
    # The fused layer would carry an inf or NaN along the pruned connections too.
    return saved < 0 and all(math.isfinite(each.detach().sum()) for each in (x, *state))


_FUNCTIONS: dict[object, tuple[Callable[..., object], Cell]] = {
    torch.lstm: (_run_layers, _lstm),
    torch.gru: (_run_layers, _gru),
    torch.rnn_tanh: (_run_layers, _tanh),
    torch.rnn_relu: (_run_layers, _relu),
    torch.lstm_cell: (_run_cell, _lstm),
    torch.gru_cell: (_run_cell, _gru),
    torch.rnn_tanh_cell: (_run_cell, _tanh),
    torch.rnn_relu_cell: (_run_cell, _relu),
}
