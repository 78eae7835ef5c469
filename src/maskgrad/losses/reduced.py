"""`masked_loss`: one mean or sum over the kept losses, of a batch, several batches or ranks."""

import math

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.call import Criterion
from maskgrad.losses.criteria import align_operands, read_call
from maskgrad.losses.masks import read_tensor, require
from maskgrad.losses.terms import UnreducedLosses, divide, evaluate, kept, read_masks


def masked_loss(
    criterion: Criterion,
    pred: Tensor,
    *targets: object,
    keep: ArrayLike | None,
    weight: ArrayLike | None = None,
    class_dim: int | None = None,
    reduction: str | None = None,
    total: float | Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Compute the loss of the kept elements alone, whatever lies in the others.

    Args:
        criterion: One of torch's losses (a function, a `functools.partial` of one, or a module),
            or a function that returns unreduced losses; see below.
        pred: The criterion's first argument.
        *targets: Its other arguments. Gradients reach these too.
        keep: A mask with the axes of the unreduced losses; axes of size 1 broadcast. None keeps
            all that the criterion does not ignore.
        weight: A weight per loss, shaped by the same rule. It makes the mean a weighted one.
        class_dim: The axis of `pred` that one loss spans: -1 for `(batch, time, vocabulary)`. By
            default 1 for `cross_entropy` and `nll_loss`, and -1 for torch's other losses of rows.
        reduction: `"mean"`, `"sum"` or `"none"`, which keeps the shape and has zeros where
            dropped. By default the mean, unless a torch criterion was set to sum.
        total: The divisor of the whole accumulated batch on this rank, to use instead of this
            call's: the count of kept losses, or the sum of their weights. The micro-batches'
            losses then add up to the batch's.
        process_group: Take the mean over all of its ranks, which must all make the call. The
            result is scaled so that averaging over the ranks, as DDP does, gives that mean.

    Returns:
        The loss; 0, attached to the graph, if nothing is kept. Means and sums of float16 and
        bfloat16 losses are float32.

    Each of torch's losses keeps its own divisor, so class weights and `ignore_index` count as they
    do in torch. `kl_div` with `"batchmean"` divides by the samples on axis 0 that keep anything,
    or with `class_dim=-1` by the kept distributions. `ctc_loss` needs padded labels.

    Your own function sees each dropped operand replaced by a copy of a kept one. If nothing is
    kept, it sees predictions of 0.5, floating targets of 1 and integer targets of 0. Its operands
    are lined up with the mask by these rules:

    - If `pred` has more axes than the mask, the mask covers its leading axes, or all but axis 1 as
      in `(batch, classes, height, width)`. Where the sizes allow both, pass `class_dim`.
    - If the mask has all the axes of `pred`, a target may lack some, as labels lack that of the
      classes. A floating target that fits in two ways is refused.
    - With `class_dim`, the function gets `(rows, classes)` and returns one loss per row. Without
      it, it gets the shapes that you passed, with floating operands broadcast along the mask.

    A function whose kept losses depend on dropped elements is refused. To find out, its first call
    that drops something runs with all floating operands requiring grad, and is differentiated. If
    the function fails on such operands, it is called again with the plain ones. The check cannot
    see into an `autograd.Function`, and does not run in compiled code, under a checkpoint or under
    `torch.func`.

    >>> import torch, torch.nn.functional as F, maskgrad as mg
    >>> pred = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> target = torch.tensor([1.5, torch.nan])
    >>> loss = mg.masked_loss(F.mse_loss, pred, target, keep=~target.isnan())
    >>> loss.backward()
    >>> loss.item(), pred.grad
    (0.25, tensor([-1.,  0.]))
    """
    call = read_call(criterion, pred, targets, class_dim, reduction)
    reduction = call.reduction
    if reduction not in ("mean", "sum", "none"):
        raise MaskError(
            f'reduction={reduction!r} is unknown; expected "mean", "sum" or "none". For '
            '"batchmean", make the criterion nn.KLDivLoss(reduction="batchmean").'
        )
    if reduction != "mean" and (total is not None or process_group is not None):
        raise MaskError(
            f"total= and process_group= set the divisor of a mean, but the reduction is "
            f'{reduction!r}. Leave them out, or pass reduction="mean".'
        )
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise MaskError(
            f"process_group={process_group!r} is no process group that this rank belongs to. "
            "For all ranks, pass torch.distributed.group.WORLD."
        )
    masks = read_masks(keep, weight, pred.device)
    aligned = align_operands(call, masks)
    terms = evaluate(call, aligned, kept(aligned, masks), masks.get("weight"))
    if reduction == "none":
        return terms.losses.to(terms.dtype)
    summed = terms.losses.sum()
    if reduction == "sum":
        return summed
    divisor = _divisor(terms)
    if total is not None:
        divisor = _read_total(total, divisor)
    if process_group is None:
        return divide(summed, divisor)
    return _mean_over_ranks(summed, divisor, process_group)


def _divisor(terms: UnreducedLosses) -> Tensor:
    shares = terms.keep if terms.shares is None else terms.shares
    sizes = zip(shares.shape, terms.losses.shape, strict=True)
    repeats = math.prod([whole for size, whole in sizes if size == 1])
    return (shares.sum() * repeats).to(terms.losses.dtype)


def _read_total(total: float | Tensor, own: Tensor) -> Tensor:
    if isinstance(total, (int, float)):
        divisor = own.new_full((), total)
    else:
        divisor = read_tensor("total", total).to(own)
    if divisor.numel() != 1:
        raise MaskError(
            f"total= has shape {tuple(divisor.shape)}; expected one number, such as the count of "
            "kept elements summed over all micro-batches."
        )
    require(
        divisor.isfinite() & ((divisor > 0) | ((divisor == 0) & (own == 0))),
        "total= must be finite and positive, or 0 if nothing is kept. Pass the count, or the "
        "weight, of the kept elements of all micro-batches on this rank.",
    )
    return divisor.reshape(())


def _mean_over_ranks(summed: Tensor, divisor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    # A fixed dtype, since the ranks must agree on it even if one has nothing to contribute.
    shared = torch.stack([summed.detach(), divisor.detach()]).double()
    dist.all_reduce(shared, group=group)
    all_summed, all_divisor = shared.to(summed.dtype).unbind()
    if divisor.requires_grad:
        # The quotient rule's second term, for weights that train: zero in value, not in gradient.
        summed = summed - divide(all_summed, all_divisor) * (divisor - divisor.detach())
    return divide(summed, all_divisor) * dist.get_world_size(group)
