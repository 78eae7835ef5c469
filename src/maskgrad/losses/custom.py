"""Lines up the operands of a user's own function, going by the shape of the mask."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.call import Call, Request
from maskgrad.losses.masks import check_shapes, fits


def user_function(request: Request, masks: Mapping[str, Tensor]) -> Call:
    """With `class_dim` the function gets `(rows, classes)`; without, the shapes as passed."""
    if request.class_dim is not None:
        return _on_rows(request, masks)
    operands = [request.pred, *request.targets]
    if not masks:
        return Call([], lambda: _evaluate(request, operands, request.pred.ndim))
    outline = _outline(masks)
    axis = _inner_axis(request, outline)
    views = [_view(operand, request.pred, axis) for operand in operands]
    if request.pred.ndim == len(outline):
        views = _per_element(request, operands, outline)
    places = [place for place, view in enumerate(views) if _covers(view, outline)]

    def losses(*inputs: Tensor) -> Tensor:
        arguments = list(operands)
        for place, tensor in zip(places, inputs, strict=True):
            if tensor.ndim > operands[place].ndim:
                tensor = tensor.reshape(operands[place].shape)
            elif axis is not None and tensor.ndim == request.pred.ndim:
                tensor = tensor.movedim(-1, axis).contiguous()
            arguments[place] = tensor
        result = _evaluate(request, arguments, len(outline))
        check_shapes(masks, result.shape, request.name)
        if 0 not in places:
            raise MaskError(
                f"{request.name}: a mask of shape {outline} covers neither the leading axes of a "
                f"prediction of shape {tuple(request.pred.shape)} nor all but its axis 1. Reshape "
                "the prediction before the call, or name its extra axis with class_dim=."
            )
        return result

    return Call([views[place] for place in places], losses)


def _on_rows(request: Request, masks: Mapping[str, Tensor]) -> Call:
    axis, operands = request.class_axis(), [request.pred, *request.targets]
    views = [_view(operand, request.pred, axis) for operand in operands]
    shape = tuple(views[0].shape[:-1])
    check_shapes(masks, shape, request.name)
    places = [
        place
        for place, view in enumerate(views)
        if isinstance(view, Tensor) and view.ndim and fits(view.shape[: len(shape)], shape)
    ]
    count = math.prod(shape)

    def losses(*inputs: Tensor) -> Tensor:
        arguments = list(operands)
        for place, tensor in zip(places, inputs, strict=True):
            own = tensor.shape[len(shape) :]
            arguments[place] = tensor.expand(*shape, *own).reshape(count, *own)
        result = _evaluate(request, arguments, rank=1)
        if result.shape != (count,):
            raise MaskError(
                f"{request.name} returned shape {tuple(result.shape)} for a prediction of shape "
                f"{tuple(arguments[0].shape)}. With class_dim=, it gets (rows, classes) and must "
                "return one loss per row."
            )
        return result.reshape(shape)

    return Call([views[place] for place in places], losses)


def _evaluate(request: Request, arguments: Sequence[Any], rank: int) -> Tensor:
    result = request.function(*arguments)
    if isinstance(result, Tensor) and (result.ndim or not rank):
        return result
    returned = "one number" if isinstance(result, Tensor) else f"a {type(result).__name__}"
    raise MaskError(
        f"{request.name} cannot be masked: it returned {returned}, not a tensor with one loss per "
        'element or per sample. Make it return that, often with reduction="none".'
    )


def _outline(masks: Mapping[str, Tensor]) -> tuple[int, ...]:
    """As much of the losses' shape as the masks give away."""
    shapes = [tuple(mask.shape) for mask in masks.values()]
    outline = shapes[0]
    for shape in shapes[1:]:
        if len(shape) == len(outline):
            outline = tuple(b if a == 1 else a for a, b in zip(outline, shape, strict=True))
    if not all(fits(shape, outline) for shape in shapes):
        raise MaskError(
            f"The shapes {dict(zip(masks, shapes, strict=True))} disagree. Each must have the "
            "axes of the unreduced losses, with their size or size 1."
        )
    return outline


def _inner_axis(request: Request, outline: Sequence[int]) -> int | None:
    """1 if the prediction has its classes there, as images do; None if the mask leads."""
    shape = tuple(request.pred.shape)
    if len(shape) != len(outline) + 1 or all(size == 1 for size in outline[1:]):
        return None
    if not fits(outline, (shape[0], *shape[2:])):
        return None
    if fits(outline, shape[:-1]):
        raise MaskError(
            f"{request.name}: a mask of shape {tuple(outline)} fits a prediction of shape {shape} "
            "both without its axis 1 and without its last. Say which axis one loss spans, with "
            "class_dim=1 or class_dim=-1."
        )
    return 1


def _per_element(request: Request, operands: Sequence[Any], outline: Sequence[int]) -> list[Any]:
    """Line up operands that broadcast, for a mask with all the axes of the prediction."""
    shape = [1] * len(outline)
    for operand in operands:
        if _covers(operand, outline) and operand.ndim == len(shape):
            shape = [b if a == 1 else a for a, b in zip(shape, operand.shape, strict=True)]
    views = []
    for operand in operands:
        rank = operand.ndim if isinstance(operand, Tensor) else 0
        if 0 < rank < len(shape):
            operand = _with_all_axes(request, operand, shape, outline)
        elif rank and operand.is_floating_point() and fits(operand.shape, shape):
            # Shared by a kept and a dropped loss, it would meet another row's stand-in.
            sizes = zip(shape, outline, strict=True)
            operand = operand.expand([-1 if masked == 1 else size for size, masked in sizes])
        views.append(operand)
    return views


def _with_all_axes(
    request: Request, target: Tensor, shape: Sequence[int], outline: Sequence[int]
) -> Tensor:
    """Give a target that lacks axes, as labels lack that of the classes, size 1 on those."""
    candidates = []
    for axes in itertools.combinations(range(len(shape)), target.ndim):
        candidate = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        if tuple(shape[axis] for axis in axes) == target.shape and candidate not in candidates:
            candidates.append(candidate)
    if list(outline) in candidates and not target.is_floating_point():
        return target.reshape(outline)
    if len(candidates) > 1:
        raise MaskError(
            f"{request.name}: a target of shape {tuple(target.shape)} fits losses of shape "
            f"{tuple(shape)} as {tuple(candidates[0])} and as {tuple(candidates[1])}. Pass it in "
            "the shape that you mean, or bind it with functools.partial if it is a setting."
        )
    return target.reshape(candidates[0]) if candidates else target


def _view(operand: Any, pred: Tensor, axis: int | None) -> Any:
    if axis is not None and isinstance(operand, Tensor) and operand.ndim == pred.ndim:
        return operand.movedim(axis, -1)
    return operand


def _covers(operand: Any, outline: Sequence[int]) -> bool:
    """Whether the operand holds data per loss, and is not a setting that they all share."""
    return (
        isinstance(operand, Tensor)
        and operand.ndim >= len(outline)
        and all(a == b or a == 1 or b == 1 for a, b in zip(operand.shape, outline, strict=False))
    )
