"""Lines up the operands of a user's own function, going by the shape of the mask."""

import itertools
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.call import AlignedLoss, LossCall
from maskgrad.losses.masks import check_shapes, fits


def user_function(call: LossCall, masks: Mapping[str, Tensor]) -> AlignedLoss:
    """With `class_dim` the function gets `(rows, classes)`; without, the shapes as passed."""
    if call.class_dim is not None:
        return _on_rows(call, masks)
    operands = [call.pred, *call.targets]
    if not masks:
        return AlignedLoss([], lambda: _evaluate(call, operands, call.pred.ndim))
    mask_shape = _joint_shape(masks)
    axis = _inner_axis(call, mask_shape)
    tensors = _tensor_operands(call)
    if call.pred.ndim == len(mask_shape):
        views = _per_element(call, tensors, mask_shape)
    else:
        views = _with_axis_last(tensors, axis)
    places = [place for place, view in views.items() if _covers(view, mask_shape)]

    def losses(*inputs: Tensor) -> Tensor:
        arguments = list(operands)
        for place, tensor in zip(places, inputs, strict=True):
            if tensor.ndim > tensors[place].ndim:
                tensor = tensor.reshape(tensors[place].shape)
            elif axis is not None and tensor.ndim == call.pred.ndim:
                tensor = tensor.movedim(-1, axis).contiguous()
            arguments[place] = tensor
        result = _evaluate(call, arguments, len(mask_shape))
        check_shapes(masks, result.shape, call.name)
        if 0 not in places:
            raise MaskError(
                f"{call.name}: a mask of shape {mask_shape} covers neither the leading axes of "
                f"a prediction of shape {tuple(call.pred.shape)} nor all but its axis 1. "
                "Reshape the prediction before the call, or name its extra axis with class_dim=."
            )
        return result

    return AlignedLoss([views[place] for place in places], losses)


def _on_rows(call: LossCall, masks: Mapping[str, Tensor]) -> AlignedLoss:
    axis, operands = call.class_axis(), [call.pred, *call.targets]
    views = _with_axis_last(_tensor_operands(call), axis)
    shape = tuple(views[0].shape[:-1])
    check_shapes(masks, shape, call.name)
    places = [
        place
        for place, view in views.items()
        if view.ndim and fits(view.shape[: len(shape)], shape)
    ]
    count = math.prod(shape)

    def losses(*inputs: Tensor) -> Tensor:
        arguments = list(operands)
        for place, tensor in zip(places, inputs, strict=True):
            own = tensor.shape[len(shape) :]
            arguments[place] = tensor.expand(*shape, *own).reshape(count, *own)
        result = _evaluate(call, arguments, rank=1)
        if result.shape != (count,):
            raise MaskError(
                f"{call.name} returned shape {tuple(result.shape)} for a prediction of shape "
                f"{(count, views[0].shape[-1])}. With class_dim=, it gets (rows, classes) and must "
                "return one loss per row."
            )
        return result.reshape(shape)

    return AlignedLoss([views[place] for place in places], losses)


def _evaluate(call: LossCall, arguments: Sequence[object], rank: int) -> Tensor:
    result = call.function(*arguments)
    if isinstance(result, Tensor) and (result.ndim or not rank):
        return result
    returned = "one number" if isinstance(result, Tensor) else f"a {type(result).__name__}"
    raise MaskError(
        f"{call.name} cannot be masked: it returned {returned}, not a tensor with one loss per "
        'element or per sample. Make it return that, often with reduction="none". A score of the '
        "whole batch needs masked operations: mg.ops.dice for a Dice loss, or mg.ops.sum."
    )


def _joint_shape(masks: Mapping[str, Tensor]) -> tuple[int, ...]:
    """Broadcast the masks' shapes, which is all that is known of the losses' shape."""
    shapes = [tuple(mask.shape) for mask in masks.values()]
    mask_shape = shapes[0]
    for shape in shapes[1:]:
        if len(shape) == len(mask_shape):
            mask_shape = tuple(b if a == 1 else a for a, b in zip(mask_shape, shape, strict=True))
    if not all(fits(shape, mask_shape) for shape in shapes):
        raise MaskError(
            f"The shapes {dict(zip(masks, shapes, strict=True))} disagree. Each must have the "
            "axes of the unreduced losses, with their size or size 1."
        )
    return mask_shape


def _inner_axis(call: LossCall, mask_shape: Sequence[int]) -> int | None:
    """Return 1 if the mask lacks that axis of the prediction, as for images, and else None."""
    shape = tuple(call.pred.shape)
    if len(shape) != len(mask_shape) + 1 or all(size == 1 for size in mask_shape[1:]):
        return None
    if not fits(mask_shape, (shape[0], *shape[2:])):
        return None
    if fits(mask_shape, shape[:-1]):
        raise MaskError(
            f"{call.name}: a mask of shape {tuple(mask_shape)} fits a prediction of shape "
            f"{shape} both without its axis 1 and without its last. Say which axis one loss spans, "
            "with class_dim=1 or class_dim=-1."
        )
    return 1


def _per_element(
    call: LossCall, operands: Mapping[int, Tensor], mask_shape: Sequence[int]
) -> dict[int, Tensor]:
    """Line up operands that broadcast, for a mask with all the axes of the prediction."""
    shape = [1] * len(mask_shape)
    for operand in operands.values():
        if _covers(operand, mask_shape) and operand.ndim == len(shape):
            shape = [b if a == 1 else a for a, b in zip(shape, operand.shape, strict=True)]
    views = {}
    for place, operand in operands.items():
        if 0 < operand.ndim < len(shape):
            operand = _with_all_axes(call, operand, shape, mask_shape)
        elif operand.ndim and operand.is_floating_point() and fits(operand.shape, shape):
            # Expanded, so that a value which a kept and a dropped loss share is replaced for one.
            sizes = zip(shape, mask_shape, strict=True)
            operand = operand.expand([-1 if masked == 1 else size for size, masked in sizes])
        views[place] = operand
    return views


def _with_all_axes(
    call: LossCall, target: Tensor, shape: Sequence[int], mask_shape: Sequence[int]
) -> Tensor:
    """Give a target that lacks axes, as labels lack that of the classes, size 1 on those."""
    candidates = []
    for axes in itertools.combinations(range(len(shape)), target.ndim):
        candidate = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        if tuple(shape[axis] for axis in axes) == target.shape and candidate not in candidates:
            candidates.append(candidate)
    if list(mask_shape) in candidates and not target.is_floating_point():
        return target.reshape(mask_shape)
    if len(candidates) > 1:
        raise MaskError(
            f"{call.name}: a target of shape {tuple(target.shape)} fits losses of shape "
            f"{tuple(shape)} as {tuple(candidates[0])} and as {tuple(candidates[1])}. Pass it in "
            "the shape that you mean, or bind it with functools.partial if it is a setting."
        )
    return target.reshape(candidates[0]) if candidates else target


def _tensor_operands(call: LossCall) -> dict[int, Tensor]:
    """Key the tensor operands by their position in the call. The prediction is at 0."""
    operands = enumerate((call.pred, *call.targets))
    return {place: operand for place, operand in operands if isinstance(operand, Tensor)}


def _with_axis_last(operands: dict[int, Tensor], axis: int | None) -> dict[int, Tensor]:
    """Move `axis` in the operands that have as many axes as the prediction."""
    if axis is None:
        return operands
    rank = operands[0].ndim
    return {place: t.movedim(axis, -1) if t.ndim == rank else t for place, t in operands.items()}


def _covers(operand: Tensor, mask_shape: Sequence[int]) -> bool:
    """Whether the operand holds data per loss, and is not a setting that they all share."""
    return operand.ndim >= len(mask_shape) and all(
        a == b or a == 1 or b == 1 for a, b in zip(operand.shape, mask_shape, strict=False)
    )
