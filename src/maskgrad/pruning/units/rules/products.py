"""Matrix products, `einsum` and attention."""

import math
import string
from dataclasses import replace

import torch
from torch import Tensor

from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.rules.flows import Flow, Operation, Rule, Tracker, Unsupported, aligned
from maskgrad.pruning.units.rules.layers import connect, with_values


def _matmul(tracker: Tracker, operation: Operation) -> None:
    tensors, output = operation.tensors, operation.output
    left, right = tensors[-2:]
    macs = output.numel() * left.shape[-1]
    weight = tracker.transposed.get(right, right)
    if len(tensors) == 2 and _is_matrix_parameter(tracker, weight):
        return _with_weight(tracker, operation, left, weight, macs, -1, -1, weight is right)
    tracker.graph.other_macs.append((macs * (tracker.module not in tracker.counted), None))
    if min(left.ndim, right.ndim) < 2:
        raise Unsupported("sums over them")
    if found := _over_heads(tracker, operation, tensors):
        flow, constants = found
        is_zero = (constants == 0).any(0) & (len(tensors) == 2)
        tracker.set_flow(output, flow.leading_to(output, is_zero))
    return None


def _attention(tracker: Tracker, operation: Operation) -> None:
    query, key, value = (operation.get(*at) for at in enumerate(("query", "key", "value")))
    output, tensors = operation.output, operation.tensors
    macs = math.prod(output.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    tracker.graph.other_macs.append((macs, None))
    for tensor in (key, value) if operation.keywords.get("enable_gqa") else ():
        if (flow := operation.flow(tensor)) and flow.axis == -3:
            times = query.shape[-3] // len(flow.labels)
            labels, constants = (t.repeat_interleave(times) for t in (flow.labels, flow.constants))
            operation.flows[id(tensor)] = replace(flow, labels=labels, constants=constants)
    if found := _over_heads(tracker, operation, tensors):
        flow, constants = found
        is_zero = constants[[tensor is value for tensor in tensors].index(True)] == 0
        tracker.set_flow(output, flow.leading_to(output, is_zero))


def _over_heads(
    tracker: Tracker, operation: Operation, tensors: list[Tensor]
) -> tuple[Flow, Tensor] | None:
    """Join the heads of a batched product, which lie along a batch axis."""
    for key, flow in list(operation.flows.items()):
        if flow.axis >= -2:
            tracker.graph.block(flow.labels, f"{tracker.where(operation.name)} sums over them")
            del operation.flows[key]
    tracker.graph.attention.append(tracker.paths[tracker.module])
    if not operation.flows:
        return None
    lead = max(operation.flows.values(), key=lambda f: (f.from_layer, len(f.labels.unique())))
    for key, flow in operation.flows.items():
        if flow.axis == lead.axis and _note_shared_keys(tracker, lead.labels, flow.labels):
            operation.flows[key] = replace(flow, labels=lead.labels)
    _note_heads(tracker, lead.labels)
    return aligned(tracker, operation, tensors)


def _note_heads(tracker: Tracker, labels: Tensor) -> None:
    graph, heads = tracker.graph, labels.unique()
    graph.kinds.append((heads, "heads"))
    graph.other_macs[-1] = graph.other_macs[-1][0], labels
    tracker.note_sizes(tracker.module, sizes.HEADS, heads)
    # Under a single key, each query head counts.
    for name, size in tracker.sizes_of(tracker.module, sizes.QUERIES_PER_KEY).items():
        if size == len(heads) > 1 and name not in graph.ratios:
            graph.sizes[name] = heads


def _note_shared_keys(tracker: Tracker, queries: Tensor, keys: Tensor) -> bool:
    """Record it if each key head is repeated for several query heads."""
    if len(queries) != len(keys):
        return False
    pairs = torch.stack([keys, queries]).unique(dim=1)
    heads, counts = pairs[0].unique(return_counts=True)
    if counts.min() < 2 or counts.min() != counts.max() or pairs.shape[1] != len(queries.unique()):
        return False
    tracker.graph.shared_keys.append((heads, pairs[1].view(len(heads), -1)))
    tracker.note_sizes(tracker.module, sizes.HEADS, heads)
    for name, size in tracker.sizes_of(tracker.module, sizes.QUERIES_PER_KEY).items():
        if size == counts[0]:
            tracker.graph.ratios[name] = pairs[1], heads
    return True


def _einsum(tracker: Tracker, operation: Operation) -> None:
    tensors, output = operation.tensors, operation.output
    terms, result = _subscripts(operation.arguments[0], tensors)
    lengths = {
        letter: size
        for term, tensor in zip(terms, tensors, strict=True)
        for letter, size in zip(term, tensor.shape, strict=True)
        if size > 1
    }
    sums = len(tensors) > 1 and any(letter not in result for letter in lengths)
    macs = math.prod(lengths.values()) if sums else 0
    for weight, source in ((1, 0), (0, 1)) if len(tensors) == 2 else ():
        summed = [letter for letter in terms[weight] if letter in terms[source]]
        if _is_matrix_parameter(tracker, tensors[weight]) and len(summed) == 1:
            made = terms[weight].replace(summed[0], "")
            if summed[0] not in result and made and made in result:
                axes = _axis(terms[source], summed[0]), _axis(result, made)
                given = tensors[source], tensors[weight]
                return _with_weight(
                    tracker, operation, *given, macs, *axes, terms[weight][0] == summed[0]
                )
    tracker.graph.other_macs.append((macs, None))
    flows = [operation.flow(tensor) for tensor in tensors]
    pairs = [(flow, term[flow.axis]) for flow, term in zip(flows, terms, strict=True) if flow]
    passing = [(flow, letter) for flow, letter in pairs if letter in result]
    if not passing:
        raise Unsupported("sums over them")
    lead, letter = max(passing, key=lambda pair: pair[0].from_layer)
    reason = f"{tracker.where('einsum')} ties them to channels that cannot be cut"
    for tensor, term, flow in zip(tensors, terms, flows, strict=True):
        has_channels = letter in term and tensor.shape[term.index(letter)] > 1
        if has_channels and flow and id(tensor) in tracker.names:
            flow = tracker.stored_flow(tensor, _axis(term, letter))
        if has_channels and flow and term[flow.axis] == letter:
            tracker.graph.join(lead.labels, flow.labels)
            continue
        if flow:
            tracker.graph.block(flow.labels, reason)
        if has_channels:
            tracker.graph.block(lead.labels, reason)
    tracker.graph.other_macs[-1] = macs, lead.labels
    if sums and all(letter in term for term in terms):
        _note_heads(tracker, lead.labels)
    return tracker.set_flow(output, Flow.varying(_axis(result, letter), lead.labels))


def _subscripts(equation: object, tensors: list[Tensor]) -> tuple[list[str], str]:
    """Give each axis of the operands and of the result a letter, also those under `...`."""
    if not isinstance(equation, str):
        raise Unsupported
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        result = "..." + "".join(once)
    hidden = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported
    return terms, result.replace("...", spare)


def _axis(term: str, letter: str) -> int:
    return term.index(letter) - len(term)


def _is_matrix_parameter(tracker: Tracker, tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tracker.names.get(id(tensor)) in tracker.refs


def _with_weight(
    tracker: Tracker,
    operation: Operation,
    source: Tensor,
    weight: Tensor,
    macs: int,
    input_axis: int,
    output_axis: int,
    is_transposed: bool,
) -> None:
    """A product with a parameter is a linear layer."""
    name, uses = tracker.names[id(weight)], tracker.graph.uses
    if tracker.module not in tracker.counted:
        uses[name] = uses.get(name, 0) + macs / weight.numel()
    flow = operation.flow(source)
    flow = connect(tracker, operation, flow, weight, None, input_axis, 1, is_transposed)
    flow = with_values(replace(flow, axis=output_axis), operation.output)
    tracker.set_flow(operation.output, flow)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["matmul", "mm", "bmm", "addmm", "baddbmm"], _matmul),
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
}
