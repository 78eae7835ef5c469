"""Functions that only move elements. Each is run again on the channels' positions."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from maskgrad.core.running import leaves, tensors_in
from maskgrad.pruning.units import sizes
from maskgrad.pruning.units.rules.flows import Flow, Operation, Rule, Tracker, Unsupported, aligned

_RESHAPING = """
    view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose swapaxes
    movedim moveaxis t T mT expand expand_as broadcast_to repeat repeat_interleave tile
    pixel_shuffle pixel_unshuffle
"""
_INDEXING = """
    getitem select narrow index_select gather take_along_dim unbind flip roll chunk split
    split_with_sizes tensor_split
"""


def _rearranged(tracker: Tracker, operation: Operation) -> None:
    source, flow = operation.input, operation.flow(operation.input)
    # The other tensor of `view_as` and its like only lends its shape.
    if len(operation.flows) > bool(flow) and not operation.name.endswith("_as"):
        raise Unsupported("uses them as an index")
    name = tracker.names.get(id(source), "")
    if flow is None and operation.name in ("t", "T", "mT") and name in tracker.refs:
        tracker.transposed[operation.output] = source
        operation.weights.add(name)
    if flow is None:
        return
    outputs = tensors_in(operation.output)
    if any(output.dtype != source.dtype for output in outputs):
        raise Unsupported
    if len(flow.labels) == 1:
        raise Unsupported("takes single ones")
    moved = _moved_positions(operation, flow)
    if operation.name in _INDEXING.split():
        _note_slices(tracker, operation, flow.labels, [part.flatten() for part in moved])
    for output, positions in zip(outputs, moved, strict=True):
        if positions.numel() > 1:
            tracker.set_flow(output, _follow(tracker, operation, flow, positions))


def _moved_positions(operation: Operation, flow: Flow) -> list[Tensor]:
    """Run the function again, on a tensor that holds each element's channel."""
    source = operation.input
    positions = torch.arange(len(flow.labels), dtype=torch.int32, device=source.device)
    positions = positions.view(-1, *[1] * (-flow.axis - 1)).expand(source.shape)
    # An expanded tensor has no view of most shapes.
    is_view = operation.name.startswith("view")
    name = operation.name.replace("view", "reshape")
    function = getattr(Tensor, name) if is_view else operation.function
    arguments = [positions if given is source else given for given in operation.arguments]
    keywords = {k: positions if v is source else v for k, v in operation.keywords.items()}
    try:
        return [_compact(part) for part in tensors_in(function(*arguments, **keywords))]
    except RuntimeError as error:
        raise Unsupported from error


def _note_slices(
    tracker: Tracker, operation: Operation, labels: Tensor, parts: list[Tensor]
) -> None:
    """Record what it takes for the same code to take the same channels out of fewer."""
    count = len(labels)
    for taken in parts:
        start, size = int(taken[0]), len(taken)
        if not taken.equal(torch.arange(start, start + size, device="cpu")):
            raise Unsupported("takes some by their position")
        if size == 1:
            # Its index stays right if all channels between it and the nearer end stay.
            ends = labels[: start + 1] if 2 * start < count else labels[start:]
            tracker.graph.block(ends, f"{tracker.where(operation.name)} takes single ones")
    # Equal chunks, or a lone slice that is a half, a third or a quarter, stay that share.
    if 1 < size < count and count % size == start % size == 0:
        is_even = all(len(taken) == size for taken in parts)
        if is_even and count // size <= max(len(parts), 4):
            tracker.graph.balances.append(labels.view(-1, size))


def _compact(positions: Tensor) -> Tensor:
    """Reduce each axis along which `positions` does not vary to size 1."""
    for axis, size in enumerate(positions.shape if positions.numel() else ()):
        first = positions.narrow(axis, 0, 1)
        if size > 1 and (
            positions.stride(axis) == 0 or positions.equal(first.expand_as(positions))
        ):
            positions = first
    return positions.cpu().long()


def _follow(tracker: Tracker, operation: Operation, flow: Flow, positions: Tensor) -> Flow:
    axes = [axis - positions.ndim for axis, size in enumerate(positions.shape) if size > 1]
    if len(axes) > 1:
        # Labels that repeat, as when heads share an axis with the batch, do not count as split.
        by_label = _compact(flow.labels[positions])
        axes = [axis for axis in axes if by_label.shape[axis] > 1] or axes
    axis = axes[0] if len(axes) == 1 else _axis_of_heads(tracker, operation, positions, axes)
    # Channels that now share a place on that axis, as those of one head do, become one unit.
    rows = positions.movedim(axis, 0).reshape(positions.shape[axis], -1)
    labels, constants = flow.labels[rows], flow.constants[rows]
    if len(axes) > 1:
        tracker.graph.join(labels[:, :1], labels)
    if len(axes) > 1 or len(labels) in tracker.sizes_of(tracker.module, sizes.HEADS).values():
        tracker.note_sizes(tracker.module, sizes.HEADS, labels[:, 0])
    else:
        tracker.note_sizes(tracker.module, sizes.INNER_WIDTHS, labels[:, 0])
        if any(type(n) is int and n == len(labels) for n in leaves(operation.arguments)):
            tracker.note_sizes(tracker.module, sizes.WIDTHS, labels[:, 0])
    return Flow(axis, labels[:, 0], _common(constants.T), flow.from_layer)


def _axis_of_heads(
    tracker: Tracker, operation: Operation, positions: Tensor, axes: list[int]
) -> int:
    """Choose, among the axes into which the channels were split, the one whose size can change."""
    if operation.name == "pixel_shuffle":
        return axes[0]
    counts = tracker.sizes_of(tracker.module, sizes.HEADS).values()
    if named := [axis for axis in axes[:-1] if positions.shape[axis] in counts]:
        return named[-1]
    given = operation.arguments[-1]
    asked = list(given) if isinstance(given, tuple | list) else list(operation.arguments[1:])
    # The sizes that `unflatten` is given end with the last of the new axes.
    end = axes[-1] + 1 if operation.name == "unflatten" else 0
    free = [
        i - len(asked) + end for i, size in enumerate(asked) if type(size) is int and size == -1
    ]
    if free and free[0] in axes:
        return free[0]
    return axes[-2] if counts else axes[-1]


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
            flow = Flow.varying(axis, labels, from_layer=False)
        parts.append(flow)
    labels, constants = (
        torch.cat([p.labels for p in parts]),
        torch.cat([p.constants for p in parts]),
    )
    tracker.set_flow(output, Flow(axis, labels, constants, any(p.from_layer for p in parts)))


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_RESHAPING.split(), *_INDEXING.split()], _rearranged),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], _joined),
}
