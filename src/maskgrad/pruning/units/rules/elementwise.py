"""Functions that treat each channel by itself: activations, sums, pooling and reductions."""

import re
from dataclasses import replace

from torch import Tensor

from maskgrad.core.running import tensors_in
from maskgrad.pruning.units.rules.flows import Flow, Operation, Rule, Tracker, Unsupported, aligned

# All are finite at zero, and so are their gradients: a masked unit must not turn into NaN.
# So is `rsqrt` with the epsilon that it has in a norm over each head.
_POINTWISE = """
    abs add addcmul bfloat16 celu clamp clamp_max clamp_min clip clone contiguous cos cpu cuda data
    detach div double elu erf exp float full_like ge gelu gt half hardshrink hardsigmoid hardswish
    hardtanh le leaky_relu lerp log_sigmoid lt masked_fill maximum minimum mish mul multiply
    nan_to_num neg ones_like pow radd relu relu6 rmul rsqrt rsub selu sigmoid silu sin softplus
    softshrink softsign square sub tanh tanhshrink threshold to true_divide truediv type type_as
    where zeros_like
"""
_DROPOUT = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_POOLS = [
    f"{kind}_pool{axes}d"
    for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
    for axes in "123"
]
_SAMPLING = ("interpolate", "grid_sample", "roi_align")
# By the place of the argument `dim`.
_REDUCTIONS = {
    1: "mean sum var amax amin max min softmax log_softmax logsumexp cumsum",
    2: "norm linalg_norm linalg_vector_norm normalize",
}


def _pointwise(tracker: Tracker, operation: Operation) -> None:
    name, tensors = operation.name, operation.tensors
    if not isinstance(operation.output, Tensor):
        raise Unsupported("looks for their positions")
    if name in ("to", "type_as"):
        tensors = tensors[:1]
    if "div" in name and operation.flow(operation.get(1, "other")):
        raise Unsupported("divides by them")
    if name == "pow":
        exponent = operation.get(1, "exponent")
        if isinstance(exponent, Tensor) or exponent < 1:
            raise Unsupported
    if found := aligned(tracker, operation, tensors):
        flow, constants = found
        is_constant = ~constants.isnan().any(0)
        if name in ("mul", "rmul", "multiply"):
            is_constant |= (constants == 0).any(0)
        if "dropout" in name and operation.get(2, "training", True):
            is_constant = (constants[0] == 0) & ("alpha" not in name)
        if name == "add" and len(tensors) == 2 and tensors[0].shape == tensors[1].shape:
            tracker.graph.summed.append(flow.labels)
        tracker.set_flow(operation.output, flow.leading_to(operation.output, is_constant))
    elif not any(tensor is operation.output for tensor in tensors):
        tracker.origins[operation.output] = tensors


def _spatial(tracker: Tracker, operation: Operation) -> None:
    """Pooling, resampling and padding, which work on the last axes."""
    name, flow = operation.name, operation.flow(operation.input)
    if len(operation.flows) > bool(flow):
        raise Unsupported("uses them as coordinates")
    if flow is None:
        return
    is_constant = flow.is_constant
    if name == "pad":
        sides = operation.get(1, "pad")
        is_touched = any(sides[2 * (-flow.axis - 1) :][:2])
        if operation.get(2, "mode", "constant") == "constant":
            is_constant = flow.constants == (operation.get(3, "value") or 0)
    elif name in _SAMPLING:
        is_touched = operation.input.ndim + flow.axis > 1
        if name != "interpolate":
            is_constant = flow.constants == 0
    else:
        is_touched = -flow.axis <= int(re.findall(r"\d", name)[0])
        padding = operation.get(3, "padding", 0)
        is_padded = any(padding) if isinstance(padding, tuple | list) else padding
        if name.startswith("avg") and (is_padded or operation.get(6, "divisor_override")):
            is_constant = flow.constants == 0
    if is_touched or not isinstance(operation.output, Tensor):
        raise Unsupported("mixes them")
    tracker.set_flow(operation.output, flow.leading_to(operation.output, is_constant))


def _along_axes(tracker: Tracker, operation: Operation) -> None:
    """Reductions and softmax."""
    name, flow, rank = operation.name, operation.flow(operation.input), operation.input.ndim
    place = 2 if name in _REDUCTIONS[2].split() else 1
    dims = operation.get(place, "dim", operation.keywords.get("axis"))
    if isinstance(dims, Tensor):
        return _pointwise(tracker, operation)
    if flow is None:
        return None
    axes = [dim % rank - rank for dim in ([dims] if type(dims) is int else dims or ())]
    output = tensors_in(operation.output)[0]
    if not axes or flow.axis in axes:
        tracker.note_statistics(flow)
        if output.shape == operation.input.shape:
            tracker.set_flow(output, Flow.varying(flow.axis, flow.labels))
        return None
    if output.ndim < rank:
        flow = replace(flow, axis=flow.axis + sum(axis > flow.axis for axis in axes))
    is_constant = flow.is_constant
    if name not in ("mean", "amax", "amin", "max", "min"):
        # Other constants would depend on the size of the input.
        is_constant = (flow.constants == 0) & (name in ("sum", "cumsum"))
    return tracker.set_flow(output, flow.leading_to(output, is_constant))


def _glu(tracker: Tracker, operation: Operation) -> None:
    if flow := operation.flow(operation.input):
        rank, labels = operation.input.ndim, flow.labels
        if operation.get(1, "dim", -1) % rank - rank == flow.axis:
            labels, gates = labels.chunk(2)
            tracker.graph.join(labels, gates)
        tracker.set_flow(operation.output, Flow.varying(flow.axis, labels))


def _written(tracker: Tracker, operation: Operation) -> None:
    """`x[index] = value` and `index_add`, which put rows of one tensor into another."""
    target, value = operation.input, operation.arguments[-1]
    is_item = operation.name == "setitem"
    sources = [value] if isinstance(value, Tensor) else []
    if len(operation.flows) > sum(bool(operation.flow(t)) for t in (target, *sources)):
        raise Unsupported("uses them as an index")
    if found := aligned(tracker, operation, [target, *sources]):
        flow, index = found[0], operation.arguments[1]
        if is_item:
            parts = index if isinstance(index, tuple) else (index,)
            is_mask = [isinstance(p, Tensor) and p.element_size() == 1 for p in parts]
            indexed = sum(p.ndim if m else 1 for p, m in zip(parts, is_mask, strict=True))
            is_touched = any(p is ... for p in parts) or indexed > target.ndim + flow.axis
        else:
            is_touched = index in (flow.axis, target.ndim + flow.axis)
        if is_touched:
            raise Unsupported("writes to some of them")
        result = target if is_item else operation.output
        tracker.set_flow(result, Flow.varying(flow.axis, flow.labels))


def _packed_sequence(tracker: Tracker, operation: Operation) -> None:
    if flow := operation.flow(operation.input):
        if flow.axis != -1:
            raise Unsupported
        tracker.set_flow(operation.output[0], Flow.varying(-1, flow.labels))


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_POINTWISE.split(), *_DROPOUT.split()], _pointwise),
    **dict.fromkeys([*_POOLS, *_SAMPLING, "pad"], _spatial),
    **dict.fromkeys(" ".join(_REDUCTIONS.values()).split(), _along_axes),
    **dict.fromkeys(["setitem", "index_add"], _written),
    **dict.fromkeys(["pack_padded_sequence", "pad_packed_sequence"], _packed_sequence),
    "glu": _glu,
}
