"""Functions that only move elements. Each is run again on the channels' positions."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.rules.flows import (
    Flow,
    Operation,
    Rule,
    Tracker,
    Unsupported,
    aligned,
    tensors_in,
)

_RESHAPING = """
    view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose swapaxes
    movedim moveaxis t T mT expand expand_as repeat repeat_interleave
"""
_SPLITTING = ("chunk", "split")
_INDEXING = ("getitem", "select", "narrow", "index_select", "unbind", "flip", "roll", *_SPLITTING)


def _rearranged(tracker: Tracker, operation: Operation) -> None:
    source, flow = operation.input, operation.flow(operation.input)
    if flow is None and not operation.flows:
        return
    outputs = list(tensors_in(operation.output))
    if flow is None or any(output.dtype != source.dtype for output in outputs):
        raise Unsupported
    count = len(flow.labels)
    positions = torch.arange(count, dtype=torch.int32, device=source.device)
    positions = positions.view(-1, *[1] * (-flow.axis - 1)).expand(source.shape)
    # An expanded tensor has no view of most shapes.
    is_view = operation.name.startswith("view")
    name = operation.name.replace("view", "reshape")
    function = getattr(Tensor, name) if is_view else operation.function
    arguments = [positions if given is source else given for given in operation.arguments]
    keywords = {k: positions if v is source else v for k, v in operation.keywords.items()}
    moved = [_compact(part) for part in tensors_in(function(*arguments, **keywords))]
    if count == 1 or any(part.numel() <= 1 for part in moved):
        raise Unsupported("takes single ones")
    if operation.name in _INDEXING and not all(_is_range(part, count) for part in moved):
        is_even = len({part.shape for part in moved}) == 1
        if not (operation.name in _SPLITTING and is_even):
            raise Unsupported("takes some by their position")
        tracker.graph.balances.append(flow.labels.view(len(moved), -1))
    for output, part in zip(outputs, moved, strict=True):
        tracker.set_flow(output, _follow(tracker, operation, flow, part))


def _compact(positions: Tensor) -> Tensor:
    """`positions` with size 1 along each axis on which it does not vary."""
    for axis, size in enumerate(positions.shape if positions.numel() else ()):
        first = positions.narrow(axis, 0, 1)
        if size > 1 and (
            positions.stride(axis) == 0 or positions.equal(first.expand_as(positions))
        ):
            positions = first
    return positions.cpu().long()


def _is_range(positions: Tensor, count: int) -> bool:
    return positions.flatten().equal(torch.arange(count, device="cpu"))


def _follow(tracker: Tracker, operation: Operation, flow: Flow, positions: Tensor) -> Flow:
    axes = [axis - positions.ndim for axis, size in enumerate(positions.shape) if size > 1]
    axis = axes[0] if len(axes) == 1 else _axis_of_heads(tracker, operation, positions, axes)
    # Channels that now share a place on that axis, as those of one head do, become one unit.
    rows = positions.movedim(axis, 0).reshape(positions.shape[axis], -1)
    labels, constants = flow.labels[rows], flow.constants[rows]
    if len(axes) > 1:
        tracker.graph.join(labels[:, :1], labels)
    if tracker.running:
        kind = sizes.HEADS if len(axes) > 1 else sizes.WIDTHS
        tracker.note_sizes(tracker.running[-1], kind, labels[:, 0])
    return Flow(axis, labels[:, 0], _common(constants.T), flow.from_layer)


def _axis_of_heads(
    tracker: Tracker, operation: Operation, positions: Tensor, axes: list[int]
) -> int:
    """Of the axes into which the channels were split, the one whose size can change."""
    counts = sizes.sizes_of(tracker.running[-1], sizes.HEADS).values() if tracker.running else ()
    if named := [axis for axis in axes[:-1] if positions.shape[axis] in counts]:
        return named[-1]
    given = operation.arguments[-1]
    asked = list(given) if isinstance(given, tuple | list) else list(operation.arguments[1:])
    # The sizes that `unflatten` is given end with the last of the new axes.
    end = axes[-1] + 1 if operation.name == "unflatten" else 0
    free = [
        i - len(asked) + end for i, size in enumerate(asked) if type(size) is int and size == -1
    ]
    return free[0] if free and free[0] in axes else axes[-1]


def _common(constants: Tensor) -> Tensor:
    """The value on which all rows agree, or NaN."""
    return constants[0].where((constants == constants[0]).all(0), math.nan)


def _joined(tracker: Tracker, operation: Operation) -> None:
    """`cat` and `stack`."""
    output, is_stack = operation.output, operation.name == "stack"
    # A key-value cache starts as an empty tensor.
    tensors = [tensor for tensor in operation.get(0, "tensors") if tensor.numel()]
    axis = operation.get(1, "dim", operation.keywords.get("axis", 0)) % output.ndim - output.ndim
    flows = [operation.flow(tensor) for tensor in tensors]
    if is_stack or not any(flow and flow.axis == axis for flow in flows):
        if found := aligned(tracker, operation, tensors):
            lead, constants = found
            shift = is_stack and axis >= lead.axis
            tracker.set_flow(
                output, replace(lead, axis=lead.axis - shift, constants=_common(constants))
            )
        return
    parts = []
    for tensor, flow in zip(tensors, flows, strict=True):
        if flow is None or flow.axis != axis:
            reason = f"{tracker.where(operation.name)} joins them with other channels"
            if flow:
                tracker.graph.block(flow.labels, reason)
            labels = tracker.graph.new_labels(tensor.shape[axis])
            tracker.graph.block(labels, reason)
            flow = Flow(axis, labels, labels.double().fill_(math.nan), from_layer=False)
        parts.append(flow)
    labels, constants = (
        torch.cat([p.labels for p in parts]),
        torch.cat([p.constants for p in parts]),
    )
    tracker.set_flow(output, Flow(axis, labels, constants, any(p.from_layer for p in parts)))


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_RESHAPING.split(), *_INDEXING], _rearranged),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], _joined),
}
