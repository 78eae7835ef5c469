"""Functions that treat each channel by itself: activations, sums, pooling and attention."""

import math
import re
from dataclasses import replace

from torch import Tensor

from maskgrad.pruning.units.rules.flows import (
    Operation,
    Rule,
    Tracker,
    Unsupported,
    aligned,
    tensors_in,
)

# All are finite at zero, and so are their gradients: a masked unit must not turn into NaN.
# So is `rsqrt` with the epsilon that it has in a norm over each head.
_POINTWISE = """
    abs add bfloat16 celu clamp clamp_max clamp_min clip clone contiguous cos cpu cuda data detach
    div double elu erf exp float ge gelu gt half hardshrink hardsigmoid hardswish hardtanh le
    leaky_relu log_sigmoid lt masked_fill maximum minimum mish mul neg ones_like pow radd relu relu6
    rmul rsqrt rsub selu sigmoid silu sin softplus softshrink softsign square sub tanh
    tanhshrink threshold to true_divide truediv type type_as where zeros_like
"""
_DROPOUT = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_POOLS = [
    f"{kind}_pool{axes}d"
    for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
    for axes in "123"
]


def _pointwise(tracker: Tracker, operation: Operation) -> None:
    name, tensors = operation.name, list(tensors_in([operation.arguments, operation.keywords]))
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
        if "mul" in name:
            is_constant |= (constants == 0).any(0)
        if "dropout" in name and operation.get(2, "training", True):
            is_constant = (constants[0] == 0) & ("alpha" not in name)
        tracker.set_flow(operation.output, flow.leading_to(operation.output, is_constant))


def _spatial(tracker: Tracker, operation: Operation) -> None:
    """Pooling, resampling and padding, which work on the last axes."""
    name, flow = operation.name, operation.flow(operation.input)
    if flow is None:
        return
    is_constant = flow.is_constant
    if name == "pad":
        sides = operation.get(1, "pad")
        is_touched = any(sides[2 * (-flow.axis - 1) :][:2])
        if operation.get(2, "mode", "constant") == "constant":
            is_constant = flow.constants == (operation.get(3, "value") or 0)
    elif name == "interpolate":
        is_touched = operation.input.ndim + flow.axis > 1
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
    flow, rank = operation.flow(operation.input), operation.input.ndim
    dims = operation.get(1, "dim", operation.keywords.get("axis"))
    if isinstance(dims, Tensor):
        return _pointwise(tracker, operation)
    if flow is None:
        return None
    axes = [dim % rank - rank for dim in ([dims] if isinstance(dims, int) else dims or ())]
    if not axes or flow.axis in axes:
        raise Unsupported("mixes them")
    output = next(tensors_in(operation.output))
    if output.ndim < rank:
        flow = replace(flow, axis=flow.axis + sum(axis > flow.axis for axis in axes))
    # Other constants would depend on the size of the input.
    is_constant = flow.constants == 0 if operation.name == "sum" else flow.is_constant
    is_constant &= "softmax" not in operation.name
    return tracker.set_flow(output, flow.leading_to(output, is_constant))


def _batched_product(tracker: Tracker, operation: Operation) -> None:
    """Products of activations, in which heads lie along a batch axis."""
    tensors, output = list(tensors_in([operation.arguments, operation.keywords])), operation.output
    if is_attention := operation.name == "scaled_dot_product_attention":
        query, key, value = (operation.get(*at) for at in enumerate(("query", "key", "value")))
        macs = math.prod(output.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
        _repeat_for_grouped_queries(operation, query, [key, value])
    else:
        macs = output.numel() * tensors[-2].shape[-1]
    tracker.graph.other_macs.append((macs, None))
    if (
        any(flow.axis >= -2 for flow in operation.flows.values())
        or min(t.ndim for t in tensors) < 2
    ):
        raise Unsupported("sums over them")
    if found := aligned(tracker, operation, tensors):
        flow, constants = found
        zero = constants == 0
        if is_attention:
            is_zero = zero[[tensor is value for tensor in tensors].index(True)]
        else:
            is_zero = zero.any(0) & (len(tensors) == 2)
        tracker.graph.other_macs[-1] = macs, flow.labels
        tracker.set_flow(output, flow.leading_to(output, is_zero))


def _repeat_for_grouped_queries(operation: Operation, query: Tensor, shared: list[Tensor]) -> None:
    for tensor in shared if operation.keywords.get("enable_gqa") else ():
        if (flow := operation.flow(tensor)) and flow.axis == -3:
            times = query.shape[-3] // len(flow.labels)
            labels, constants = (t.repeat_interleave(times) for t in (flow.labels, flow.constants))
            operation.flows[id(tensor)] = replace(flow, labels=labels, constants=constants)


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_POINTWISE.split(), *_DROPOUT.split()], _pointwise),
    **dict.fromkeys([*_POOLS, "interpolate", "pad"], _spatial),
    **dict.fromkeys(
        ["mean", "sum", "amax", "amin", "max", "min", "softmax", "log_softmax"], _along_axes
    ),
    **dict.fromkeys(["matmul", "bmm", "baddbmm", "scaled_dot_product_attention"], _batched_product),
}
