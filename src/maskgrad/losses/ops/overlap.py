"""The soft Dice score, which is a ratio of sums, so `masked_loss` cannot compute it."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.masks import require
from maskgrad.losses.ops.operands import any_kept, check_input, read_axis, read_keep, widened
from maskgrad.losses.terms import divide


def dice(
    probabilities: Tensor,
    target: Tensor,
    *,
    keep: ArrayLike | None,
    class_dim: int = 1,
    smooth: float = 0.0,
) -> Tensor:
    """The soft Dice score of each class, over the kept positions of the whole batch.

    It is `(2 * sum(p * t) + smooth) / (sum(p) + sum(t) + smooth)`, or 0 for a class that keeps
    nothing or has nothing to divide by. The usual loss is `1 - dice(...).mean()`.

    Args:
        probabilities: `(batch, classes, ...)`, after a softmax or a sigmoid.
        target: Integer labels, without the axis of the classes or with size 1 there. Or else
            one-hot or soft targets, shaped like `probabilities`.
        keep: A mask with the axes of `probabilities`, with or without that of the classes; axes
            of size 1 broadcast. None keeps all.
        class_dim: The axis of the classes.
        smooth: Added above and below, so that a class which is rightly absent scores 1.

    Returns:
        One score for each class, in float32 at least.

    >>> import torch, maskgrad as mg
    >>> probabilities = torch.tensor([[1.0, 0.0], [0.5, 0.5], [torch.nan, torch.nan]])
    >>> labels = torch.tensor([0, 1, 255])
    >>> mg.ops.dice(probabilities, labels, keep=labels != 255)
    tensor([0.8000, 0.6667])
    """
    check_input("dice", probabilities)
    check_input("dice", target, floating=False)
    if probabilities.ndim < 2:
        raise MaskError(
            f"ops.dice got probabilities of shape {tuple(probabilities.shape)}; expected (batch, "
            "classes, ...). For one class, pass probabilities[:, None] and target[:, None]."
        )
    if not isinstance(smooth, (int, float)) or not smooth >= 0:
        raise MaskError(f"ops.dice: smooth={smooth!r}; expected a number from 0, such as 1.")
    axis = read_axis("dice", probabilities, class_dim, "class_dim")
    mask = read_keep("dice", probabilities, keep, axis)
    others = [other for other in range(probabilities.ndim) if other != axis]
    if target.shape == probabilities.shape:
        expected = torch.where(mask, target, 0)
    else:
        expected = _one_hot(target, probabilities, mask, axis)
    predicted = widened(torch.where(mask, probabilities, 0))
    expected = expected.to(predicted.dtype)
    overlap = (predicted * expected).sum(others)
    score = divide(2 * overlap + smooth, predicted.sum(others) + expected.sum(others) + smooth)
    if not probabilities.numel():
        return score * 0
    return torch.where(any_kept(mask, others, keepdim=False), score, 0)


def _one_hot(target: Tensor, probabilities: Tensor, keep: Tensor, axis: int) -> Tensor:
    """Encode labels as bools. A dropped position is all False, whatever its label."""
    shape, classes = list(probabilities.shape), probabilities.shape[axis]
    shape[axis] = 1
    labels = target.unsqueeze(axis) if target.ndim == probabilities.ndim - 1 else target
    # With one class, a label of 0 would mean that class here, and the background to the user.
    if classes == 1 or target.is_floating_point() or list(labels.shape) != shape:
        raise MaskError(
            f"ops.dice got probabilities of shape {tuple(probabilities.shape)} and a "
            f"{target.dtype} target of shape {tuple(target.shape)}. Expected a target of the same "
            f"shape, or for two classes and more, integer labels without axis {axis}. Name another "
            "axis with class_dim=."
        )
    labels = labels.long()
    require(
        ((labels >= 0) & (labels < classes)) | ~keep,
        "ops.dice got a kept label that is no class of the probabilities. Drop ignored labels, "
        "as in keep=labels != 255.",
    )
    each_class = torch.arange(classes, device=labels.device)
    return (labels == each_class.view(-1, *[1] * (labels.ndim - axis - 1))) & keep
