"""`group_loss`: a loss per class, task or domain from one evaluation of the criterion."""

import numbers
from typing import Any, Literal, overload

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.function import FunctionCtx

from maskgrad.errors import MaskError
from maskgrad.losses.call import Criterion
from maskgrad.losses.criteria import align_operands, read_call
from maskgrad.losses.masks import align, read_tensor, require
from maskgrad.losses.terms import divide, evaluate, kept, read_masks


@overload
def group_loss(
    criterion: Criterion,
    pred: Tensor,
    *targets: object,
    groups: ArrayLike,
    num_groups: int,
    keep: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    class_dim: int | None = None,
    return_counts: Literal[False] = False,
) -> Tensor: ...
@overload
def group_loss(
    criterion: Criterion,
    pred: Tensor,
    *targets: object,
    groups: ArrayLike,
    num_groups: int,
    keep: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    class_dim: int | None = None,
    return_counts: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def group_loss(
    criterion: Criterion,
    pred: Tensor,
    *targets: object,
    groups: ArrayLike,
    num_groups: int,
    keep: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    class_dim: int | None = None,
    return_counts: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `masked_loss` for each group, from one call of the criterion.

    Any one group's loss can be back-propagated alone, even if another's is NaN. Arguments not
    listed here are those of `masked_loss`. A function that mixes kept elements of different groups
    is not refused.

    Args:
        groups: The integer group of each loss, shaped like a mask. A negative one means none.
        num_groups: The length of the result. An empty group's loss is 0.
        return_counts: Also return how many losses each group kept.

    >>> import torch, torch.nn.functional as F, maskgrad as mg
    >>> pred, target = torch.tensor([1.0, 2.0, 4.0]), torch.zeros(3)
    >>> mg.group_loss(F.l1_loss, pred, target, groups=[0, 2, 2], num_groups=3, return_counts=True)
    (tensor([1., 0., 3.]), tensor([1, 0, 2]))
    """
    call = read_call(criterion, pred, targets, class_dim, None)
    groups = _read_groups(groups, num_groups).to(pred.device)
    masks = {"groups": groups, **read_masks(keep, weight, pred.device)}
    aligned = align_operands(call, masks)
    if any(groups.shape[axis] != 1 for axis in aligned.pooled):
        raise MaskError(
            f'groups= has shape {tuple(groups.shape)}, but with "batchmean" {call.name} counts '
            f"whole samples. Give groups= size 1 on the axes {aligned.pooled}."
        )
    keep = kept(aligned, masks)
    keep = groups >= 0 if keep is None else keep & (groups >= 0)
    require(
        ~keep | (groups < num_groups),
        "groups= has a kept element whose group is num_groups or more. Raise num_groups, or "
        "leave such elements out with keep=.",
    )
    groups = groups.clamp(0, num_groups - 1)

    relays = []
    for place, tensor in enumerate(aligned.inputs):
        if tensor.requires_grad and torch.is_grad_enabled():
            aligned.inputs[place], relay = _IsolateGroups.apply(tensor, groups, num_groups)
            relays.append(relay)
    terms = evaluate(call, aligned, keep, masks.get("weight"))

    index = groups.expand(terms.losses.shape).flatten()

    def sum_groups(values: Tensor, dtype: torch.dtype) -> Tensor:
        values = values.to(dtype).expand(terms.losses.shape).flatten()
        return values.new_zeros(num_groups).scatter_add(0, index, values)

    # Unlike `sum`, a scatter adds one by one, and in float32 is 1% off after a million terms.
    wide = torch.float32 if pred.device.type == "mps" else torch.float64
    losses, counts = sum_groups(terms.losses, wide), sum_groups(keep, torch.int64)
    if call.reduction == "mean":
        losses = divide(losses, counts if terms.shares is None else sum_groups(terms.shares, wide))
    losses = losses.to(terms.losses.dtype)
    if relays:
        losses = _ReportUnused.apply(losses, torch.stack(relays).sum(0))
    return (losses, counts) if return_counts else losses


def _read_groups(value: object, num_groups: int) -> Tensor:
    if not isinstance(num_groups, numbers.Integral) or num_groups < 1:
        raise MaskError(f"num_groups={num_groups!r}; expected a Python int of at least 1.")
    groups = read_tensor("groups", value)
    if groups.is_floating_point():
        raise MaskError(f"groups= has dtype {groups.dtype}; expected integers. Use groups.long().")
    return groups.long()


class _IsolateGroups(torch.autograd.Function):
    """Passes an operand on, and stops the `0 * NaN` of groups that are not back-propagated.

    Which groups those are is known only in the backward pass, and only at the other end of the
    criterion. `_ReportUnused` sends that here as the gradient of a second output, the relay.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(operand: Tensor, groups: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
        return operand.view_as(operand), groups.new_zeros(num_groups, dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Tensor, Tensor, int], output: object) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor, None, None]:
        (groups,) = ctx.saved_tensors
        active = align((unused == 0)[groups.flatten()].view(groups.shape), gradient)
        return torch.where(active, gradient, gradient.nan_to_num(0, 0, 0)), None, None


class _ReportUnused(torch.autograd.Function):
    """Passes the groups' losses on, and tells `_IsolateGroups` which of them get no gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(losses: Tensor, relay: Tensor) -> Tensor:
        return losses.clone()

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, (gradient == 0).float()
