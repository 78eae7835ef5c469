"""Measures how much gradient reaches the kept and the masked elements of an output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskgrad.diagnostics.auditing.report import OutputGradient
from maskgrad.errors import MaskError
from maskgrad.losses import fits, read_mask


def measure_output(losses: Sequence[Tensor], output: object, keep: object) -> OutputGradient:
    """Split the gradient of `losses` at `output` by the mask `keep`."""
    if not isinstance(output, Tensor):
        raise MaskError(
            f"closure: returned a {type(output).__name__} after the loss, expected "
            "(loss, output, keep) with the tensor that the loss was computed from."
        )
    keep = _expand(read_mask("keep", keep).to(output.device), output.shape)
    gradient = torch.zeros_like(output)
    if output.requires_grad and (attached := [loss.sum() for loss in losses if loss.requires_grad]):
        (gradient,) = torch.autograd.grad(
            attached, output, retain_graph=True, materialize_grads=True
        )
    gradient = gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
    kept = int(keep.sum())
    return OutputGradient(kept, keep.numel() - kept, _norm(gradient[keep]), _norm(gradient[~keep]))


def _norm(values: Tensor) -> float:
    # Scaled first, so that the squares of a faint leak do not round to zero.
    largest = values.abs().max() if values.numel() else values.new_zeros(())
    return float(largest * (values / largest).norm() if 0 < largest < torch.inf else largest)


def _expand(keep: Tensor, shape: torch.Size) -> Tensor:
    """Expand a mask to the output's shape. Like a loss's mask, it may lack the class axis."""
    missing = len(shape) - keep.ndim
    candidates = {(*keep.shape, *[1] * missing)}
    if missing == 1:
        candidates.add((*keep.shape[:1], 1, *keep.shape[1:]))
    fitting = [candidate for candidate in candidates if fits(candidate, shape)]
    if len(fitting) != 1:
        raise MaskError(
            f"keep: has shape {tuple(keep.shape)}, which fits the output's {tuple(shape)} in "
            f"{'two ways' if fitting else 'no way'}. Give it the same axes, of size 1 where it "
            "should repeat."
        )
    return keep.reshape(fitting[0]).expand(shape)
