"""Functions with parameters: products, which make new channels, and normalisations."""

import math

import torch
from torch import Tensor, nn

from maskgrad.layer_types import WeightType, weight_type
from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.graph import Connection, by_group
from maskgrad.pruning.units.rules.flows import Flow, Operation, Rule, Tracker, Unsupported


def linear(tracker: Tracker, operation: Operation, is_transposed: bool = False) -> None:
    """The rule for the arguments (input, weight, bias)."""
    _product(tracker, operation, -1, 1, is_transposed, keeps_constants=True)


def _convolution(tracker: Tracker, operation: Operation) -> None:
    weight, padding = operation.get(1, "weight"), operation.get(4, "padding", 0)
    is_transposed = "transpose" in operation.name
    if isinstance(padding, str):
        is_padded = padding == "same" and math.prod(weight.shape[2:]) > 1
    else:
        is_padded = any(padding) if isinstance(padding, tuple | list) else bool(padding)
    # At a border of zeros, a constant input no longer gives a constant output.
    keeps_constants = not (is_padded or is_transposed)
    groups = operation.get(6, "groups", 1)
    _product(tracker, operation, 1 - weight.ndim, groups, is_transposed, keeps_constants)


def _product(
    tracker: Tracker,
    operation: Operation,
    axis: int,
    groups: int,
    is_transposed: bool,
    keeps_constants: bool,
) -> None:
    graph, output = tracker.graph, operation.output
    source, weight, bias = (operation.get(*at) for at in enumerate(("input", "weight", "bias")))
    name, layers = _known_weight(tracker, weight, bias)
    first, second = tracker.labels(weight, 0).view(groups, -1), tracker.labels(weight, 1, groups)
    outputs, inputs = (second, first) if is_transposed else (first, second)
    operation.weights.add(name)
    if bias is not None:
        graph.join(outputs.flatten(), tracker.labels(bias, 0)[0])
        operation.weights.add(tracker.names[id(bias)])

    flow = operation.flow(source)
    if flow and flow.axis == axis:
        graph.join(inputs.flatten(), flow.labels)
        constants = flow.constants.view(inputs.shape)
    else:
        graph.block(inputs, f"{tracker.where(operation.name)} takes them from no layer")
        constants = inputs.double().fill_(math.nan)
        if flow:
            graph.block(flow.labels, f"{tracker.where(operation.name)} works along another axis")
    if not keeps_constants:
        constants = constants.where(constants == 0, math.nan)
    live = tracker.live(weight)
    links = None if live is None else by_group(live, groups, is_transposed).any(3)
    varies = constants.isnan()[:, None]
    is_constant = ~(varies if links is None else varies & links).any(2).expand(outputs.shape)
    result = Flow(axis, outputs.flatten(), constants).leading_to(output, is_constant.flatten())
    tracker.set_flow(output, result)

    is_depthwise = groups > 1 and inputs.shape[1] == 1
    for layer in layers:
        tracker.note_sizes(layer, sizes.OUTPUTS, outputs)
        tracker.note_sizes(layer, sizes.INPUTS, inputs)
        if is_depthwise:
            tracker.note_sizes(layer, sizes.GROUPS, inputs)
    for module in tracker.running[-2:]:
        tracker.note_sizes(module, sizes.WIDTHS, outputs)
    if is_depthwise:
        # Its channels pass through, and a group goes whole.
        graph.join(inputs, outputs)
        return
    if groups > 1:
        graph.balances += [inputs, outputs]
    bias_name = None if bias is None else tracker.names[id(bias)]
    if earlier := graph.connections.get(name):
        constants = constants.where(constants == earlier.constants, math.nan)
        bias_name = bias_name if bias_name == earlier.bias else None
    graph.connections[name] = Connection(
        name, bias_name, is_transposed, outputs, inputs, links, constants
    )


def _known_weight(tracker: Tracker, weight: Tensor, bias: object) -> tuple[str, list[nn.Module]]:
    """The name of a weight of the table of layer types, and the layers that have it."""
    ref = tracker.refs.get(tracker.names.get(id(weight), ""))
    if ref is None or not (bias is None or id(bias) in tracker.names):
        raise Unsupported("has a computed weight or bias")
    entries: list[WeightType | None] = [weight_type(type(m), name) for m, name in ref.owners]
    if weight.ndim < 2 or not any(entries):
        raise Unsupported("has a weight that mg.register_layer was not told of")
    return ref.name, [module for module, _ in ref.owners]


def _per_channel(tracker: Tracker, operation: Operation) -> None:
    """Batch and instance normalisation and PReLU, whose vectors run along axis 1."""
    source, output = operation.input, operation.output
    flow = operation.flow(source)
    vectors = [
        given
        for given in (*operation.arguments, *operation.keywords.values())
        if isinstance(given, Tensor) and given is not source and given.numel() > 1
    ]
    if flow is None or flow.axis != 1 - source.ndim or not all(map(operation.flow, vectors)):
        if operation.name != "prelu" or vectors:
            raise Unsupported("has channels of its own")
        if flow is None:
            return
    for vector in vectors:
        tracker.graph.join(flow.labels, operation.flows[id(vector)].labels)
    if tracker.running and (vectors or operation.name != "prelu"):
        tracker.note_sizes(tracker.running[-1], sizes.CHANNELS, flow.labels)
    scale = operation.flow(operation.get(3, "weight")) if operation.name != "prelu" else None
    is_scaled_away = scale.constants == 0 if scale else torch.zeros_like(flow.is_constant)
    tracker.set_flow(output, flow.leading_to(output, flow.is_constant | is_scaled_away))


def _across_channels(tracker: Tracker, operation: Operation) -> None:
    raise Unsupported("normalises over them")


RULES: dict[str, Rule] = {
    "linear": linear,
    **{f"conv{kind}{axes}d": _convolution for kind in ("", "_transpose") for axes in "123"},
    **dict.fromkeys(["batch_norm", "instance_norm", "prelu"], _per_channel),
    **dict.fromkeys(["layer_norm", "group_norm", "rms_norm", "normalize"], _across_channels),
}
