"""Recognises torch's losses, as functions, partial functions and modules."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from maskgrad.errors import MaskError
from maskgrad.losses import layouts
from maskgrad.losses.call import AlignedLoss, Criterion, LossCall
from maskgrad.losses.custom import user_function
from maskgrad.losses.masks import check_shapes

# Function, layout, module, and the module's attributes that are the function's options.
_LOSSES: list[tuple[Criterion, Callable[[LossCall], AlignedLoss], type[nn.Module], str]] = [
    (F.l1_loss, layouts.elementwise_weighted, nn.L1Loss, ""),
    (F.mse_loss, layouts.elementwise_weighted, nn.MSELoss, ""),
    (F.smooth_l1_loss, layouts.elementwise, nn.SmoothL1Loss, "beta"),
    (F.huber_loss, layouts.elementwise, nn.HuberLoss, "delta"),
    (F.binary_cross_entropy, layouts.elementwise, nn.BCELoss, "weight"),
    (
        F.binary_cross_entropy_with_logits,
        layouts.elementwise,
        nn.BCEWithLogitsLoss,
        "weight pos_weight",
    ),
    (F.kl_div, layouts.elementwise, nn.KLDivLoss, "log_target"),
    (F.poisson_nll_loss, layouts.elementwise, nn.PoissonNLLLoss, "log_input full eps"),
    (F.soft_margin_loss, layouts.elementwise, nn.SoftMarginLoss, ""),
    (F.hinge_embedding_loss, layouts.elementwise, nn.HingeEmbeddingLoss, "margin"),
    (F.margin_ranking_loss, layouts.ranking, nn.MarginRankingLoss, "margin"),
    (F.gaussian_nll_loss, layouts.gaussian, nn.GaussianNLLLoss, "full eps"),
    (F.nll_loss, layouts.classification, nn.NLLLoss, "weight ignore_index"),
    (
        F.cross_entropy,
        layouts.classification,
        nn.CrossEntropyLoss,
        "weight ignore_index label_smoothing",
    ),
    (F.multi_margin_loss, layouts.multi_margin, nn.MultiMarginLoss, "p margin weight"),
    (F.multilabel_margin_loss, layouts.multilabel_margin, nn.MultiLabelMarginLoss, ""),
    (
        F.multilabel_soft_margin_loss,
        layouts.multilabel_soft_margin,
        nn.MultiLabelSoftMarginLoss,
        "weight",
    ),
    (F.cosine_embedding_loss, layouts.cosine, nn.CosineEmbeddingLoss, "margin"),
    (F.triplet_margin_loss, layouts.triplet, nn.TripletMarginLoss, "margin p eps swap"),
    (
        F.triplet_margin_with_distance_loss,
        layouts.triplet,
        nn.TripletMarginWithDistanceLoss,
        "distance_function margin swap",
    ),
    (F.ctc_loss, layouts.sequences, nn.CTCLoss, "blank zero_infinity"),
]
if hasattr(F, "linear_cross_entropy"):  # Older releases of torch lack it.
    _LOSSES.append(
        (
            F.linear_cross_entropy,
            layouts.fused_classification,
            nn.LinearCrossEntropyLoss,
            "weight ignore_index label_smoothing options",
        )
    )
_LAYOUTS = {function: layout for function, layout, _, _ in _LOSSES}
# Keyed by `forward`, so that a module which overrides it counts as the user's own function.
_MODULES = {module.forward: (function, names.split()) for function, _, module, names in _LOSSES}


def read_call(
    criterion: Criterion,
    pred: Tensor,
    targets: Sequence[object],
    class_dim: int | None,
    reduction: str | None,
) -> LossCall:
    """Split a criterion into a function and its options, and choose the reduction."""
    if isinstance(criterion, type) or not callable(criterion):
        raise MaskError(
            f"The criterion is {criterion!r}; expected a loss function or a loss module, such as "
            "F.mse_loss or nn.MSELoss(), as the first argument."
        )
    name = _name(criterion)
    if not isinstance(pred, Tensor):
        raise MaskError(
            f"The prediction for {name} is a {type(pred).__name__}; expected a tensor. Pass "
            "further outputs of the model as targets: gradients reach them too."
        )
    function, options = criterion, {}
    if isinstance(criterion, functools.partial):
        if not criterion.args and _layout(criterion.func):
            function, options = criterion.func, dict(criterion.keywords)
    elif isinstance(criterion, nn.Module) and _forward_of(criterion) in _MODULES:
        function, names = _MODULES[_forward_of(criterion)]
        options = {option: getattr(criterion, option) for option in (*names, "reduction")}
        if _layout(function) is layouts.fused_classification:
            fused = cast("nn.LinearCrossEntropyLoss", criterion)
            linear, classes = fused.linear, (fused.num_classes, *fused.out_features)
            targets = (linear.weight.reshape(*classes, -1), *targets)
            options["linear_bias"] = None if linear.bias is None else linear.bias.reshape(classes)
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise MaskError(
            f"{name} was given the deprecated size_average= or reduce=. Use reduction= instead."
        )
    if reduction is None:
        reduction = "sum" if options.get("reduction") == "sum" else "mean"
    return LossCall(name, function, options, pred, targets, class_dim, reduction)


def align_operands(call: LossCall, masks: Mapping[str, Tensor]) -> AlignedLoss:
    """Give the operands the losses' axes as leading axes, and check the masks against those."""
    layout = _layout(call.function)
    if layout is None:
        return user_function(call, masks)
    if call.options.get("distance_function") is not None:
        # Only the user's distance knows which axes it reduces.
        return user_function(replace(call, function=call.unreduced), masks)
    aligned = layout(call)
    check_shapes(masks, aligned.shape or (), call.name)
    return aligned


def _layout(function: Criterion) -> Callable[[LossCall], AlignedLoss] | None:
    # A user's callable object need not be hashable.
    return _LAYOUTS.get(function) if isinstance(function, type(F.mse_loss)) else None


def _forward_of(module: nn.Module) -> Criterion:
    """Return the function behind `module.forward`, which the instance may have replaced."""
    # Dynamo does not trace a bound method's `__func__` to the function itself.
    return module.forward if "forward" in module.__dict__ else type(module).forward


def _name(criterion: Criterion) -> str:
    if isinstance(criterion, functools.partial):
        return _name(criterion.func)
    return getattr(criterion, "__name__", type(criterion).__name__)
