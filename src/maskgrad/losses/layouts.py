"""How the operands of each family of torch's losses line up with its unreduced losses."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.call import AlignedLoss, LossCall
from maskgrad.losses.masks import fits, is_free_to_read, require

_DEFAULT_IGNORE_INDEX = -100


def elementwise(call: LossCall, targets: int = 1) -> AlignedLoss:
    """One loss per element."""
    inputs = _broadcast(call, call.expect_targets(targets))
    aligned = AlignedLoss(inputs, call.unreduced, inputs[0].shape)
    if call.options.get("reduction") == "batchmean":
        batch_only = call.class_dim is None
        aligned.pooled = tuple(range(1, call.pred.ndim)) if batch_only else (call.class_axis(),)
    elif call.class_dim is not None:
        raise MaskError(
            f"{call.name} has one loss per element, so class_dim={call.class_dim} means "
            "nothing to it. Leave it out, and give the mask an axis of size 1 there."
        )
    return aligned


def elementwise_weighted(call: LossCall) -> AlignedLoss:
    """`l1_loss` and `mse_loss`, whose mean divides by the sum of their own `weight`."""
    aligned = elementwise(call)
    weight = call.options.get("weight")
    if weight is not None:
        aligned.shares = lambda *inputs: weight
    return aligned


def ranking(call: LossCall) -> AlignedLoss:
    """One loss per element of two scores and a sign."""
    return elementwise(call, targets=2)


def gaussian(call: LossCall) -> AlignedLoss:
    """One loss per element, with a variance that may be a number or lack the last axis."""
    pred, options, targets = call.pred, dict(call.options), list(call.targets)
    if "var" in options:
        targets.append(options.pop("var"))
    if len(targets) == 2:
        variance = targets[1]
        if isinstance(variance, (int, float)):
            targets[1] = pred.new_full((), variance)
        elif isinstance(variance, Tensor) and variance.shape == pred.shape[:-1]:
            targets[1] = variance.unsqueeze(-1)
    aligned = elementwise(replace(call, options=options, targets=targets), targets=2)

    def losses(mean: Tensor, target: Tensor, variance: Tensor) -> Tensor:
        require(variance.lt(0).logical_not(), f"{call.name} got a negative, kept variance.")
        # As in torch, the floor changes the value but lets the gradient through.
        floored = variance.detach().clamp(min=options.get("eps", 1e-6))
        variance = floored + (variance - variance.detach())
        constant = math.log(2 * math.pi) if options.get("full") else 0.0
        return (variance.log() + (mean - target).square() / variance + constant) / 2

    # Torch's own function branches on the variances, which stalls a device and breaks a graph.
    if not is_free_to_read(pred):
        aligned.losses = losses
    return aligned


def classification(call: LossCall) -> AlignedLoss:
    """`cross_entropy` and `nll_loss`: a label, or a row of probabilities, per row of scores."""
    (target,) = call.expect_targets(1)
    axis = call.class_axis(default=min(1, call.pred.ndim - 1))
    scores = call.pred.movedim(axis, -1)
    shape = scores.shape[:-1]
    soft = target.is_floating_point() and target.shape == call.pred.shape

    def losses(scores: Tensor, target: Tensor) -> Tensor:
        if axis == len(shape):  # Rows, because torch is much slower on transposed scores.
            return call.unreduced(_rows(scores, shape), _rows(target, shape)).reshape(shape)
        scores = scores.movedim(-1, 1).contiguous()  # `nll_loss` cannot go backward otherwise.
        return call.unreduced(scores, target.movedim(-1, 1) if soft else target)

    if soft:
        return AlignedLoss(
            [scores, target.movedim(axis, -1)], losses, shape, accepts_any_scores=True
        )
    aligned = AlignedLoss(
        [scores, _labels(call, target, shape)], losses, shape, accepts_any_scores=True
    )
    return _with_label_options(aligned, call)


def fused_classification(call: LossCall) -> AlignedLoss:
    """`linear_cross_entropy`, whose second operand is a weight that all rows share."""
    weight, target = call.expect_targets(2)
    features = call.pred.movedim(call.class_axis(), -1)
    batch, extra = features.shape[:-1], weight.shape[1:-1]
    shape = (*batch, *extra)
    soft = target.is_floating_point() and target.shape == (*batch, weight.shape[0], *extra)

    def losses(features: Tensor, target: Tensor) -> Tensor:
        rows = _rows(features, batch).flatten(1)
        target = _rows(target, batch)
        return call.unreduced(rows, weight, target.movedim(-1, 1) if soft else target).view(shape)

    features = features.reshape(*batch, *[1] * len(extra), features.shape[-1])
    if soft:
        return AlignedLoss([features, target.movedim(len(batch), -1)], losses, shape)
    aligned = AlignedLoss([features, _labels(call, target, shape)], losses, shape)
    return _with_label_options(aligned, call)


def multi_margin(call: LossCall) -> AlignedLoss:
    """A label per row of scores."""
    return _per_row(call, vectors=0, scalars=1)


def multilabel_margin(call: LossCall) -> AlignedLoss:
    """A row of labels per row of scores."""
    return _per_row(call, vectors=1, scalars=0)


def multilabel_soft_margin(call: LossCall) -> AlignedLoss:
    """A row of labels per row of scores, not flattened, since `weight` may have their shape."""
    return replace(multilabel_margin(call), losses=call.unreduced)


def cosine(call: LossCall) -> AlignedLoss:
    """Two vectors and a sign per loss."""
    return _per_row(call, vectors=1, scalars=1)


def triplet(call: LossCall) -> AlignedLoss:
    """Three vectors per loss."""
    return _per_row(call, vectors=2, scalars=0)


def sequences(call: LossCall) -> AlignedLoss:
    """`ctc_loss`: one loss per sequence, with time on the first axis."""
    lengths = [torch.as_tensor(length) for length in call.targets[1:]]
    call = replace(call, targets=[*call.targets[:1], *lengths])
    labels, *_ = call.expect_targets(3)
    if call.pred.ndim != 3 or labels.ndim != 2 or call.class_axis() != 2:
        raise call.mismatch(
            labels,
            "(time, batch, classes) and padded labels (batch, length). Concatenated labels "
            "cannot be masked: pad them",
        )
    shape = call.pred.shape[1:2]
    for operand in (labels[:, :0].sum(1), *lengths):
        if operand.shape != shape:
            raise call.mismatch(operand, f"labels and lengths for {shape[0]} sequences")

    def losses(scores: Tensor, labels: Tensor, steps: Tensor, length: Tensor) -> Tensor:
        totals = call.unreduced(scores.transpose(0, 1), labels, steps, length)
        return totals / length.clamp(min=1).to(totals) if call.reduction == "mean" else totals

    return AlignedLoss([call.pred.transpose(0, 1), labels, *lengths], losses, shape)


def _per_row(call: LossCall, vectors: int, scalars: int) -> AlignedLoss:
    targets = call.expect_targets(vectors + scalars)
    axis = call.class_axis()
    inputs = [t.movedim(axis, -1) for t in _broadcast(call, targets[:vectors])]
    shape = inputs[0].shape[:-1]
    for scalar in targets[vectors:]:
        if scalar.ndim and not fits(scalar.shape, shape):
            raise call.mismatch(scalar, f"one value per row, in shape {tuple(shape)}")
        inputs.append(scalar.expand(shape))

    def losses(*inputs: Tensor) -> Tensor:
        return call.unreduced(*[_rows(tensor, shape) for tensor in inputs]).reshape(shape)

    return AlignedLoss(inputs, losses, shape)


def _broadcast(call: LossCall, targets: Sequence[Tensor]) -> list[Tensor]:
    """Expand the operands to one shape, refusing the likes of `(N, 1)` against `(N,)`."""
    shape = list(call.pred.shape)
    for target in targets:
        if target.ndim == len(shape):
            shape = [t if s == 1 else s for s, t in zip(shape, target.shape, strict=True)]
    for target in targets:
        if not fits(target.shape, shape[max(len(shape) - target.ndim, 0) :]):
            raise call.mismatch(target, "equal shapes: reshape one of them")
    return [tensor.expand(shape) for tensor in (call.pred, *targets)]


def _rows(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    return tensor.reshape(math.prod(leading), *tensor.shape[len(leading) :])


def _labels(call: LossCall, target: Tensor, shape: Sequence[int]) -> Tensor:
    if target.is_floating_point() or tuple(target.shape) != tuple(shape):
        raise call.mismatch(
            target,
            f"integer labels of shape {tuple(shape)}. If the classes lie on another axis, say so: "
            "class_dim=-1 takes (batch, time, vocabulary)",
        )
    return target.long()


def _with_label_options(aligned: AlignedLoss, call: LossCall) -> AlignedLoss:
    ignored, class_weights = call.options.get("ignore_index"), call.options.get("weight")
    aligned.valid = aligned.inputs[1] != (_DEFAULT_IGNORE_INDEX if ignored is None else ignored)
    if class_weights is not None:
        aligned.shares = lambda scores, labels: F.embedding(labels, class_weights[:, None])[..., 0]
    return aligned
