"""Functions with parameters: products and look-ups, which make new channels, and norms."""

import math

import torch
from torch import Tensor

from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.graph import Connection, Role, by_group
from maskgrad.pruning.units.rules.flows import Flow, Operation, Rule, Tracker, Unsupported


def _linear(tracker: Tracker, operation: Operation) -> None:
    source, weight, bias = (operation.get(*at) for at in enumerate(("input", "weight", "bias")))
    flow = connect(tracker, operation, operation.flow(source), weight, bias)
    tracker.set_flow(operation.output, with_values(flow, operation.output))


def _convolution(tracker: Tracker, operation: Operation) -> None:
    source, weight, bias = (operation.get(*at) for at in enumerate(("input", "weight", "bias")))
    padding, is_transposed = operation.get(4, "padding", 0), "transpose" in operation.name
    if isinstance(padding, str):
        is_padded = padding == "same" and math.prod(weight.shape[2:]) > 1
    else:
        is_padded = any(padding) if isinstance(padding, tuple | list) else bool(padding)
    flow = operation.flow(source)
    if flow and (is_padded or is_transposed):
        # At a border of zeros, a constant input no longer gives a constant output.
        flow = Flow(flow.axis, flow.labels, flow.constants.where(flow.constants == 0, math.nan))
    groups = operation.get(6, "groups", 1)
    flow = connect(tracker, operation, flow, weight, bias, 1 - weight.ndim, groups, is_transposed)
    tracker.set_flow(operation.output, with_values(flow, operation.output))


def with_values(flow: Flow, output: Tensor) -> Flow:
    """Read the values of the channels that `connect` found to be constant."""
    return flow.leading_to(output, flow.is_constant)


def connect(
    tracker: Tracker,
    operation: Operation,
    flow: Flow | None,
    weight: Tensor,
    bias: Tensor | None,
    axis: int = -1,
    groups: int = 1,
    is_transposed: bool = False,
) -> Flow:
    """Record the product of the channels `flow` with a weight, and return those of the result.

    Their constants only say which outputs never vary: pass them on through `with_values`.
    """
    graph, name = tracker.graph, tracker.names.get(id(weight), "")
    bias_flow = None if bias is None else tracker.flow(bias)
    is_bias_known = bias is None or bias_flow or id(bias) in tracker.names
    if name not in tracker.refs or weight.ndim < 2 or not is_bias_known:
        raise Unsupported("has a computed weight or bias")
    first = tracker.labels(weight, 0, role="reads" if is_transposed else "makes").view(groups, -1)
    is_depthwise = groups > 1 and (first.shape[1] if is_transposed else weight.shape[1]) == 1
    role: Role = "makes" if is_transposed else "carries" if is_depthwise else "reads"
    second = tracker.labels(weight, 1, groups, role)
    outputs, inputs = (second, first) if is_transposed else (first, second)
    operation.weights.add(name)
    bias_name = tracker.names.get(id(bias))
    if bias is not None:
        graph.join(outputs.flatten(), bias_flow.labels if bias_flow else tracker.labels(bias, 0)[0])
        operation.weights.add(bias_name or name)

    constants = read(tracker, operation, flow, inputs, axis)
    live = tracker.live(weight)
    links = None if live is None else by_group(live, groups, is_transposed).any(3)
    varies = constants.isnan()[:, None]
    varies = (varies if links is None else varies & links).any(2).expand(outputs.shape)
    if bias_flow and bias_flow.from_layer:
        varies = torch.ones_like(varies)

    for layer, _ in tracker.refs[name].owners:
        tracker.note_sizes(layer, sizes.OUTPUTS, outputs)
        tracker.note_sizes(layer, sizes.INPUTS, inputs)
        if is_depthwise:
            tracker.note_sizes(layer, sizes.GROUPS, inputs)
    for frame in tracker.frames[-2:]:
        tracker.note_sizes(frame.module, sizes.INNER_WIDTHS, outputs)
    for frame in tracker.frames[:-1]:
        tracker.note_sizes(frame.module, sizes.FEATURES, inputs, is_guess=True)
    if is_depthwise:
        # Its channels pass through, and a group goes whole.
        graph.join(inputs, outputs)
    else:
        if groups > 1:
            graph.balances += [inputs, outputs]
        if earlier := graph.connections.get(name):
            constants = constants.where(constants == earlier.constants, math.nan)
            bias_name = bias_name if bias_name == earlier.bias else None
        graph.connections[name] = Connection(
            name, bias_name, is_transposed, outputs, inputs, links, constants
        )
    return Flow(axis, outputs.flatten(), torch.where(varies, math.nan, 0.0).flatten())


def read(
    tracker: Tracker, operation: Operation, flow: Flow | None, inputs: Tensor, axis: int = -1
) -> Tensor:
    """Join the labels of a weight's inputs to the channels `flow`, and return their constants."""
    graph, place = tracker.graph, tracker.where(operation.name)
    if flow and flow.axis == axis:
        graph.join(inputs.flatten(), flow.labels)
        return flow.constants.view(inputs.shape)
    graph.block(inputs, f"{place} takes them from no layer")
    if flow:
        graph.block(flow.labels, f"{place} works along another axis")
    return inputs.double().fill_(math.nan)


def _embedding(tracker: Tracker, operation: Operation) -> None:
    table = operation.get(1, "weight")
    if operation.flow(operation.get(0, "input")) or operation.get(3, "max_norm") is not None:
        raise Unsupported("mixes them")
    labels = tracker.labels(table, 1, role="makes")[0]
    tracker.graph.block(tracker.labels(table, 0), f"{tracker.where('embedding')} looks them up")
    operation.weights.add(tracker.names[id(table)])
    tracker.note_sizes(tracker.module, sizes.OUTPUTS, labels)
    tracker.set_flow(operation.output, Flow.varying(-1, labels))


def _per_channel(tracker: Tracker, operation: Operation) -> None:
    """Batch and instance normalisation and PReLU, whose vectors run along axis 1."""
    source, output = operation.input, operation.output
    flow = operation.flow(source)
    vectors = [given for given in operation.tensors[1:] if given.numel() > 1]
    if flow is None or flow.axis != 1 - source.ndim or not all(map(operation.flow, vectors)):
        if operation.name != "prelu" or vectors:
            raise Unsupported("has channels of its own")
        if flow is None:
            return
    for vector in vectors:
        tracker.graph.join(flow.labels, operation.flows[id(vector)].labels)
    if vectors or operation.name != "prelu":
        tracker.note_sizes(tracker.module, sizes.CHANNELS, flow.labels)
    scale = operation.flow(operation.get(3, "weight")) if operation.name != "prelu" else None
    is_scaled_away = scale.constants == 0 if scale else torch.zeros_like(flow.is_constant)
    tracker.set_flow(output, flow.leading_to(output, flow.is_constant | is_scaled_away))


def _across_channels(tracker: Tracker, operation: Operation) -> None:
    """Layer, RMS and group normalisation."""
    source, flow = operation.input, operation.flow(operation.input)
    vectors = [operation.flow(given) for given in operation.tensors[1:]]
    is_grouped = operation.name == "group_norm"
    span = operation.get(1, "num_groups" if is_grouped else "normalized_shape")
    last_axes = 1 if isinstance(span, int) else len(span)
    if flow is None or (not is_grouped and flow.axis < -last_axes):
        # Such as a norm over each head, whose scale all heads share.
        for vector in filter(None, vectors):
            tracker.graph.block(vector.labels, f"{tracker.where(operation.name)} has them alone")
    elif flow.axis != (1 - source.ndim if is_grouped else -1) or last_axes > 1 or not all(vectors):
        raise Unsupported("normalises over them and other axes")
    else:
        tracker.note_statistics(flow)
        for vector in filter(None, vectors):
            tracker.graph.join(flow.labels, vector.labels)
        if is_grouped and span == len(flow.labels):
            tracker.note_sizes(tracker.module, sizes.GROUPS, flow.labels)
        elif is_grouped and span > 1:
            tracker.graph.balances.append(flow.labels.view(span, -1))
    if flow:
        tracker.set_flow(operation.output, Flow.varying(flow.axis, flow.labels))


RULES: dict[str, Rule] = {
    "linear": _linear,
    "embedding": _embedding,
    **{f"conv{kind}{axes}d": _convolution for kind in ("", "_transpose") for axes in "123"},
    **dict.fromkeys(["batch_norm", "instance_norm", "prelu"], _per_channel),
    **dict.fromkeys(["layer_norm", "group_norm", "rms_norm"], _across_channels),
}
