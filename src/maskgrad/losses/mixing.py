"""Finds a user's criterion whose kept losses depend on dropped elements, as a window's do.

The criterion is called only once, so the evidence is a gradient: that of the kept losses by the
stand-ins of the dropped operands, which is zero for any criterion that keeps its elements apart.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from maskgrad.errors import warn
from maskgrad.losses.call import LossCall
from maskgrad.losses.masks import align, is_free_to_read

# A lambda in a training loop is a new object at each step, so its code gets only so many checks.
_MOST_CHECKS = 16
# Rounding leaves this much of terms that cancel, like those of `x - x.max()` in a softmax.
_TOLERANCE = 1e-4

# For each criterion, the sets of masked axes along which it has passed.
_passed = WeakIdKeyDictionary()
_checks: Counter[tuple[str, object]] = Counter()


def check_mixing(request: LossCall, inputs: Sequence[Tensor], losses: Tensor, keep: Tensor) -> None:
    """Warn if `losses` read the dropped elements of `inputs`. One that passes is not checked again.

    It takes a backward pass through the criterion, and reads the result on the host.
    """
    if not (is_free_to_read(keep) and losses.requires_grad):
        return
    criterion = request.options.get("distance_function") or request.function
    function = criterion.func if isinstance(criterion, functools.partial) else criterion
    code = request.name, getattr(function, "__code__", type(function))
    axes = tuple(size > 1 for size in keep.shape)
    try:
        passed = _passed.setdefault(criterion, set())
    except TypeError:  # An object with `__slots__` has no weak reference.
        passed = set()
    if axes in passed or _checks[code] >= _MOST_CHECKS:
        return
    if torch.is_anomaly_enabled() or torch.jit.is_tracing():
        return
    # Raised under `vmap` or a checkpoint, whose block a backward pass would run again, and for an
    # operation with no derivative. None of those is a reason to fail the user's call.
    with contextlib.suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        if keep.all() or not keep.any():
            return
        if _reads_dropped([tensor for tensor in inputs if tensor.requires_grad], losses, keep):
            warn(
                f"{request.name} mixes elements: its kept losses depend on dropped ones, as under "
                "a window, a running sum or a softmax over the masked axis. Dropped operands are "
                "replaced by stand-ins, so this loss is wrong. Do the mixing before the call, and "
                "also drop each loss whose window reaches a dropped element."
            )
            return
    passed.add(axes)
    _checks[code] += 1


def _reads_dropped(inputs: list[Tensor], losses: Tensor, keep: Tensor) -> bool:
    if not inputs or _has_custom_backward(losses, inputs):
        return False
    # Under equal weights, the gradients of a softmax or of a centred value would cancel.
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(losses.shape, generator=generator, device="cpu").to(losses.dtype) * keep
    gradients = torch.autograd.grad(losses, inputs, weights, retain_graph=True, allow_unused=True)
    for gradient in gradients:
        if gradient is not None:
            size = gradient.abs().float().nan_to_num(0, 0, 0)
            dropped = torch.where(align(keep, size), 0, size).sum()
            if dropped > max(_TOLERANCE, 4 * torch.finfo(gradient.dtype).eps) * size.norm():
                return True
    return False


def _has_custom_backward(losses: Tensor, inputs: list[Tensor]) -> bool:
    """Fused and compiled losses overwrite what they saved, and so go backward only once."""
    nodes, seen = [losses.grad_fn], {tensor.grad_fn for tensor in inputs}
    for node in nodes:
        if node is not None and node not in seen:
            if isinstance(node, BackwardCFunction):
                return True
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return False
