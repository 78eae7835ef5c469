"""Evaluates a criterion so that nothing in a dropped element reaches a value or a gradient.

Zeroing a dropped loss is not enough: the backward pass would multiply that zero by the NaN
behind it. So dropped operands are swapped for harmless ones before the criterion sees them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from maskgrad import _torch
from maskgrad.core.masks import zero_dropped_
from maskgrad.losses.call import AlignedLoss, LossCall
from maskgrad.losses.masks import align, read_mask, read_tensor
from maskgrad.losses.mixing import call_unless_mixing

# Inside the domain of every torch loss: a probability for predictions; a probability, sign, count
# or variance for targets. Integers, which are labels and lengths, become 0.
_SAFE_PREDICTION = 0.5
_SAFE_TARGET = 1
# A bit mask as wide as the gradient spares `&` a widened copy of the gradient's size.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class UnreducedLosses:
    """The parts of a masked mean. `keep` and `shares` may have axes of size 1.

    Attributes:
        losses: The weighted losses, in at least float32; zero where dropped.
        shares: What each loss adds to the divisor; zero where dropped. None if each adds 1.
        dtype: The criterion's own.
    """

    losses: Tensor
    keep: Tensor
    shares: Tensor | None
    dtype: torch.dtype


def read_masks(keep: object, weight: object, device: torch.device) -> dict[str, Tensor]:
    """Convert `keep` and `weight`, where given, to tensors, keyed by argument name."""
    masks = {}
    if keep is not None:
        masks["keep"] = read_mask("keep", keep).to(device)
    if weight is not None:
        masks["weight"] = read_tensor("weight", weight).to(device)
    return masks


def kept(aligned: AlignedLoss, masks: Mapping[str, Tensor]) -> Tensor | None:
    """Combine the user's mask with the criterion's `ignore_index`. None keeps everything."""
    keep = masks.get("keep")
    if aligned.valid is None:
        return keep
    return aligned.valid if keep is None else keep & aligned.valid


def evaluate(
    call: LossCall, aligned: AlignedLoss, keep: Tensor | None, weight: Tensor | None
) -> UnreducedLosses:
    """Call the criterion on the kept operands, and weight its losses."""
    inputs = aligned.inputs if keep is None else _stand_ins(aligned, keep)
    if keep is not None and aligned.shape is None:
        raw = call_unless_mixing(call, aligned.losses, inputs, keep)
    else:
        raw = aligned.losses(*inputs)
    if keep is None:
        keep = raw.new_ones([1] * raw.ndim, dtype=torch.bool)
    dtype = torch.promote_types(raw.dtype, torch.float32)
    losses = torch.where(keep, raw.to(dtype), 0)
    shares = None
    if aligned.shares is not None:
        shares = torch.where(keep, aligned.shares(*inputs).to(dtype), 0)
    elif aligned.pooled:
        sharing = keep.expand(raw.shape).sum(aligned.pooled, keepdim=True)
        shares = keep.to(dtype) / sharing.clamp(min=1)
    if weight is not None:
        weight = torch.where(keep, weight.to(dtype), 0)
        losses = losses * weight
        shares = weight if shares is None else shares * weight
    return UnreducedLosses(losses, keep, shares, raw.dtype if raw.is_floating_point() else dtype)


def divide(total: Tensor, divisor: Tensor) -> Tensor:
    """`total / divisor`, or 0 with a zero gradient where there is nothing to divide by."""
    empty = divisor == 0
    return torch.where(empty, 0, total / torch.where(empty, 1, divisor))


def _stand_ins(aligned: AlignedLoss, keep: Tensor) -> list[Tensor]:
    """Replace the dropped elements of each operand by values that the criterion accepts."""
    stand_ins = []
    for place, tensor in enumerate(aligned.inputs):
        if place == 0 and aligned.accepts_any_scores and _can_clean_afterwards():
            stand_ins.append(_with_clean_gradient(tensor, keep))
            continue
        safe = _SAFE_TARGET if place else _SAFE_PREDICTION
        filler = tensor.new_full((), safe if tensor.is_floating_point() else 0)
        if aligned.shape is None and keep.numel() and tensor.numel():
            filler = torch.where(keep.any(), _first_kept(tensor.detach(), keep), filler)
        stand_ins.append(torch.where(align(keep, tensor), tensor, filler))
    return stand_ins


def _first_kept(tensor: Tensor, keep: Tensor) -> Tensor:
    """Return the operand of the first kept loss, a value that a user's function must accept."""
    position = keep.flatten().to(torch.uint8).argmax(0, keepdim=True)
    for axis in reversed(range(keep.ndim)):
        size = keep.shape[axis]
        if size != 1 and tensor.shape[axis] != 1:
            tensor = tensor.index_select(axis, position % size)
        position = position // size
    return tensor


def _can_clean_afterwards() -> bool:
    # The compiler fuses the swap into the loss for free, and anomaly mode would report the NaN.
    return not torch.compiler.is_compiling() and not torch.is_anomaly_enabled()


def _with_clean_gradient(scores: Tensor, keep: Tensor) -> Tensor:
    """Leave the dropped rows in and zero their gradient, which saves two copies of the scores."""
    if not (scores.requires_grad and torch.is_grad_enabled()):
        return scores
    keep = keep.unsqueeze(-1)

    def clean(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        # The graph of a higher derivative may hold this tensor, and a subclass has no storage.
        if torch.is_grad_enabled() or type(gradient) is not Tensor or _torch.is_batched(gradient):
            return torch.where(keep, gradient, 0)
        zero_dropped_(gradient, keep.to(_INTEGERS[gradient.element_size()]).neg_())
        return gradient

    # On a view of our own, the hook sees this loss's gradient and nobody else's.
    scores = scores.view_as(scores)
    scores.register_hook(clean)
    return scores
