"""Layers that are traced as a whole, since their `forward` is fused or has several forms."""

import math

import torch
from torch import Tensor, nn

from maskgrad.core.running import tensors_in
from maskgrad.layer_types import WeightType, weight_type
from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.graph import Connection, Mixer
from maskgrad.pruning.units.replacements import NarrowAttention, RemovedBranch
from maskgrad.pruning.units.rules.flows import Flow, Operation, Rule, Tracker, Unsupported, adopt
from maskgrad.pruning.units.rules.layers import connect, read, with_values

_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)


def rule_for_module(module: nn.Module, inputs: list[Tensor]) -> Rule | None:
    """The rule for this call as a whole, or None to trace the functions that it calls."""
    forward, entries = type(module).forward, _weights_of(module).values()
    if "forward" in vars(module) or not inputs:
        return None
    if type(module) in (nn.MultiheadAttention, NarrowAttention):
        return _attention
    if type(module) is RemovedBranch:
        return _removed_branch
    if any(forward is layer.forward for layer in _RECURRENT):
        return _recurrent
    # A registered product is taken at its word, however its `forward` computes it.
    if any(entry.product == "linear" and forward is entry.layer.forward for entry in entries):
        return _registered
    if is_routed(inputs) and any(entry.axes.experts == 0 for entry in entries):
        return _experts
    return None


def is_routed(inputs: list[Tensor]) -> bool:
    """Whether these are the arguments of stacked experts: tokens, their experts and the shares."""
    return len(inputs) == 3 and not inputs[1].is_floating_point()


def _weights_of(module: nn.Module) -> dict[str, WeightType]:
    names = [name for name, _ in module.named_parameters(recurse=False)]
    return {name: entry for name in names if (entry := weight_type(type(module), name))}


def _registered(tracker: Tracker, operation: Operation) -> None:
    module = tracker.module
    name, entry = next(item for item in _weights_of(module).items() if item[1].product == "linear")
    given = operation.flow(operation.input), getattr(module, name), getattr(module, "bias", None)
    flow = connect(tracker, operation, *given, is_transposed=entry.axes.outputs == 1)
    tracker.set_flow(operation.output, with_values(flow, operation.output))


def _removed_branch(tracker: Tracker, operation: Operation) -> None:
    module, output = tracker.module, tensors_in(operation.output)[0]
    assert isinstance(module, RemovedBranch)
    labels = tracker.graph.new_labels(module.out_features)
    if module.bias is not None:
        tracker.graph.join(labels, tracker.labels(module.bias, 0)[0])
    tracker.note_sizes(module, sizes.OUTPUTS, labels)
    tracker.set_flow(output, Flow.varying(module.axis, labels).leading_to(output, True))


def _attention(tracker: Tracker, operation: Operation) -> None:
    module, graph = tracker.module, tracker.graph
    assert isinstance(module, nn.MultiheadAttention)
    sources = [operation.get(*at) for at in enumerate(("query", "key", "value"))]
    weights = [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    if module.in_proj_weight is not None:
        weights = [module.in_proj_weight] * 3
    heads = graph.new_labels(module.num_heads)
    vectors = [x for x in (module.in_proj_bias, module.bias_k, module.bias_v) if x is not None]
    parts = [tracker.labels(vector, vector.ndim - 1) for vector in vectors]
    prefix = f"{tracker.paths[module]}.".lstrip(".")
    for source, weight, size in zip(sources, weights, ("embed_dim", "kdim", "vdim"), strict=True):
        parts.append(connect(tracker, operation, operation.flow(source), weight, None).labels)
        graph.sizes[prefix + size] = tracker.labels(weight, 1)[0]
    for labels in parts:
        graph.join(heads[:, None], labels.view(-1, module.num_heads, module.head_dim))
    mixed = Flow.varying(-1, heads.repeat_interleave(module.head_dim))
    flow = connect(tracker, operation, mixed, module.out_proj.weight, module.out_proj.bias)
    output, attention = operation.output
    tracker.set_flow(output, with_values(flow, output))
    if attention is not None:
        tracker.dependents[attention] = (
            heads,
            f"the weights of {tracker.where('attention')} are used",
        )
    for other in operation.tensors:
        if (extra := operation.flow(other)) and not any(other is x for x in sources):
            graph.block(extra.labels, f"{tracker.where('attention')} takes them as a mask")
    graph.kinds.append((heads, "heads"))
    graph.other_macs[-1] = graph.other_macs[-1][0], heads
    tracker.note_sizes(module, sizes.HEADS, heads)


def _recurrent(tracker: Tracker, operation: Operation) -> None:
    """One unit is the same position in every layer and direction, as in the stacked states."""
    module, graph = tracker.module, tracker.graph
    assert isinstance(module, nn.RNNBase | nn.RNNCellBase)
    cells = states = graph.new_labels(module.hidden_size)
    prefix = f"{tracker.paths[module]}.".lstrip(".")
    if projected := getattr(module, "proj_size", 0):
        states = graph.sizes[prefix + "proj_size"] = graph.new_labels(projected)
    outputs = Flow.varying(-1, states.repeat(2 if getattr(module, "bidirectional", 0) else 1))
    own = dict(module.named_parameters(recurse=False))
    if not any(name.startswith("weight_hh") for name in own):
        raise Unsupported("has a computed weight or bias")
    for name, tensor in own.items():
        if name.startswith("bias"):
            graph.join(cells, tracker.labels(tensor, 0).view(-1, len(cells)))
            continue
        flow: Flow | None = Flow.varying(-1, cells if name.startswith("weight_hr") else states)
        if name.startswith("weight_ih"):
            is_first = name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0")
            flow = operation.flow(operation.input) if is_first else outputs
            if is_first:
                graph.sizes[prefix + "input_size"] = tracker.labels(tensor, 1)[0]
        made = states if name.startswith("weight_hr") else cells
        graph.join(made, connect(tracker, operation, flow, tensor, None).labels.view(-1, len(made)))
    graph.sizes[prefix + "hidden_size"] = cells
    graph.kinds += [(cells, "recurrent"), (states, "recurrent")]
    for given, labels in zip(tensors_in(operation.get(1, "hx")), (states, cells), strict=False):
        if flow := operation.flow(given):
            read(tracker, operation, flow, labels)
        else:
            reason = f"{tracker.where(operation.name)} is given their first state"
            adopt(tracker, given, Flow.varying(-1, labels), reason)
    results = [tensor for tensor in tensors_in(operation.output) if tensor.is_floating_point()]
    channels = [outputs.labels] * isinstance(module, nn.RNNBase) + [states, cells]
    for result, labels in zip(results, channels, strict=False):
        tracker.set_flow(result, Flow.varying(-1, labels))


def _experts(tracker: Tracker, operation: Operation) -> None:
    """Feed-forward networks whose weights are stacked along axis 0, as transformers has them."""
    module, graph = tracker.module, tracker.graph
    entries, own = _weights_of(module), dict(module.named_parameters())
    if "down_proj" not in entries or any(n.removesuffix("_bias") not in entries for n in own):
        raise Unsupported
    tokens, chosen, shares = operation.tensors
    if flow := operation.flow(shares):
        graph.block(flow.labels, f"{tracker.where(operation.name)} weighs the experts by them")
    count = len(own["down_proj"])
    neurons = graph.new_labels(count * own["down_proj"].shape[entries["down_proj"].axes.inputs])
    neurons, experts = neurons.view(count, -1), graph.new_labels(count)
    for name, entry in sorted(entries.items(), key=lambda item: item[0] == "down_proj"):
        weight, is_last, axes = own[name], name == "down_proj", entry.axes
        outputs = tracker.labels(weight, axes.outputs, 1 if is_last else count, "makes")
        inputs = tracker.labels(weight, axes.inputs, count if is_last else 1, "reads")
        if is_last:
            graph.join(neurons, inputs)
            tracker.set_flow(operation.output, Flow.varying(-1, outputs[0]))
        else:
            read(tracker, operation, operation.flow(tokens), inputs)
            if getattr(module, "is_concatenated", True):
                graph.join(neurons[:, None], outputs.view(count, -1, neurons.shape[1]))
            else:
                graph.join(neurons[..., None], outputs.view(*neurons.shape, -1))
        if (bias := own.get(f"{name}_bias")) is not None:
            graph.join(outputs, tracker.labels(bias, 1, len(outputs)))
        live = tracker.live(weight)
        links = None if live is None else live.permute(0, axes.outputs, axes.inputs)
        outputs, inputs = outputs.expand(count, -1), inputs.expand(count, -1)
        constants = torch.full(inputs.shape, math.nan, dtype=torch.float64, device="cpu")
        key = tracker.names[id(weight)]
        graph.connections[key] = Connection(key, None, False, outputs, inputs, links, constants)
    for tensor in own.values():
        graph.join(experts, tracker.labels(tensor, 0)[0])
        graph.axes[tracker.names[id(tensor)], 0].saves_work = False
    graph.balances.append(neurons)
    # Torch's grouped matrix product takes only rows whose length is a multiple of 16 bytes.
    for rows in (neurons, outputs[:1]):
        graph.multiples.append((rows, math.gcd(rows.shape[1], 8)))
    _route(tracker, chosen, experts)


def _route(tracker: Tracker, chosen: Tensor, experts: Tensor) -> None:
    """Join the experts to the rows of the router that returned the indices `chosen`."""
    graph, (frame, end) = tracker.graph, tracker.routers.get(chosen, (None, 0))
    own = list(frame.module.parameters()) if frame else []
    if not own or any(len(tensor) != len(experts) for tensor in own) or len(frame.inputs) != 1:
        graph.block(experts, f"{tracker.where('routing')} is done by no module of its own")
        return
    rows = tracker.labels(own[0], 0)[0]
    graph.join(experts, rows)
    # The router's softmax and top-k left its rows alone, but a masked router can skip some.
    for place in range(frame.blocked, end):
        labels, reason = graph.blocked[place]
        graph.blocked[place] = labels[~torch.isin(labels, rows)], reason
    graph.mixers[tracker.paths[frame.module]] = Mixer(None, rows, least=chosen.shape[-1])
    graph.kinds.append((experts, "experts"))
    for module in (frame.module, *(outer.module for outer in tracker.frames)):
        tracker.note_sizes(module, sizes.EXPERTS, experts)
