"""Refuses a user's criterion whose kept losses depend on dropped elements, as a window's do.

The evidence is the gradient of the kept losses with respect to the dropped operands, which is zero
for any criterion that keeps its elements apart. Unlike a comparison of two calls, it does not
mistake a random or stateful criterion for one that mixes.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from maskgrad import _torch
from maskgrad.core.running import leaf_tensors, node_of, upstream
from maskgrad.losses.call import LossCall
from maskgrad.losses.masks import align, is_free_to_read, require

# A lambda in a training loop is a new object at each step, so checks are also counted by its code.
_MOST_CHECKS = 16
# The share of the gradient that rounding may leave of terms that cancel, as in `x - x.max()`.
_TOLERANCE = 1e-4

# For each criterion, the sets of masked axes along which it has been checked.
_checked = WeakIdKeyDictionary()
_check_counts: Counter[tuple[str, object]] = Counter()


def call_unless_mixing(
    call: LossCall, function: Callable[..., Tensor], inputs: Sequence[Tensor], keep: Tensor
) -> Tensor:
    """Return `function(*inputs)`, but raise if the kept losses depend on dropped inputs.

    The check costs one backward pass through the criterion, so it ends once that has passed.
    """
    if not _can_check():
        return function(*inputs)
    criterion = call.options.get("distance_function") or call.function
    plain = criterion.func if isinstance(criterion, functools.partial) else criterion
    code = call.name, getattr(plain, "__code__", type(plain))
    axes = tuple(size > 1 for size in keep.shape)
    try:
        checked = _checked.setdefault(criterion, set())
    except TypeError:  # An object with `__slots__` has no weak reference.
        checked = set()
    if axes in checked or _check_counts[code] >= _MOST_CHECKS:
        return function(*inputs)
    if is_free_to_read(keep) and (keep.all() or not keep.any()):
        return function(*inputs)
    if _is_in_checkpoint():
        return function(*inputs)
    try:
        losses, is_apart = _call_with_probes(function, inputs, keep)
    except RuntimeError:
        # The criterion cannot take constants that require grad, as when it passes its target to
        # NumPy. If the error is its own, it is raised again here.
        losses = function(*inputs)
        try:
            is_apart = _keeps_apart(losses, [t for t in inputs if t.requires_grad], keep)
        except RuntimeError:  # An operation has no derivative.
            is_apart = keep.new_ones(())
    require(
        is_apart,
        f"{call.name} mixes elements: its kept losses depend on dropped ones, as under a "
        "window, a running sum or a softmax over the masked axis. Expected each loss to depend on "
        "its own element or sample alone. Do the mixing before the call, and also drop each loss "
        "whose window reaches a dropped element.",
    )
    _check_counts[code] += 1
    # On an accelerator, it is unknown whether this call dropped anything.
    if is_free_to_read(keep):
        checked.add(axes)
    return losses


def _can_check() -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_anomaly_enabled()
        or _torch.is_transforming()
    )


def _is_in_checkpoint() -> bool:
    """Whether hooks for saved tensors are set. A backward pass would run their block again."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _call_with_probes(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], keep: Tensor
) -> tuple[Tensor, Tensor]:
    """Call `function` with all floating inputs requiring grad, and return `_keeps_apart` too.

    That way the check also covers the targets, and an evaluation under `no_grad()`.
    """
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        operands = [tensor if tensor.requires_grad else tensor.clone() for tensor in inputs]
        probes = [t for t in operands if t.is_floating_point() and not t.requires_grad]
        for probe in probes:
            probe.requires_grad_()
        losses = function(*operands)
        is_apart = _keeps_apart(losses, [t for t in operands if t.requires_grad], keep.clone())
        sources = leaf_tensors([node_of(losses)]) if losses.requires_grad else []
    reaches_parameters = set(map(id, sources)) - set(map(id, probes))
    return losses if grad_enabled and reaches_parameters else losses.detach(), is_apart


def _keeps_apart(losses: Tensor, inputs: list[Tensor], keep: Tensor) -> Tensor:
    """Whether the kept losses have no gradient with respect to the dropped elements of `inputs`."""
    is_apart = keep.new_ones(())
    if not (inputs and losses.requires_grad):
        return is_apart
    # Fused and compiled losses overwrite what they saved, and so go backward only once.
    nodes = upstream([node_of(losses)], seen=set(map(node_of, inputs)))
    if any(isinstance(node, BackwardCFunction) for node in nodes):
        return is_apart
    # Under equal weights, the gradients of a softmax or of a centred value would cancel.
    uneven = torch.arange(losses.numel(), device=losses.device).remainder(1009).square().sin()
    weights = (uneven.view(losses.shape) + 0.25).to(losses.dtype) * keep
    gradients = torch.autograd.grad(losses, inputs, weights, retain_graph=True, allow_unused=True)
    for gradient in gradients:
        if gradient is not None:
            size = gradient.abs().float().nan_to_num(0, 0, 0)
            dropped = torch.where(align(keep, size), 0, size).sum()
            tolerance = max(_TOLERANCE, 4 * torch.finfo(gradient.dtype).eps)
            is_apart = is_apart & (dropped <= tolerance * size.norm())
    return is_apart
