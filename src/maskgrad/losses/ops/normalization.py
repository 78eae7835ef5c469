"""Batch normalisation with the statistics of the kept positions.

The module itself is called, and only its `F.batch_norm` is replaced. So its hooks, its gates, its
frozen statistics and a subclass's `forward` all act as they do in a plain call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskgrad.errors import MaskError
from maskgrad.losses.ops.operands import check_input, count_kept, read_keep, widened

_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
)


def batch_norm(norm: nn.Module, x: Tensor, *, keep: ArrayLike | None) -> Tensor:
    """Run a BatchNorm module on the kept positions alone, with 0 in the others.

    In training, its running statistics follow the kept positions. A channel that keeps fewer than
    two has no variance to record, and leaves them as they are.

    Args:
        norm: An `nn.BatchNorm1d`, `2d` or `3d`, in either mode.
            A `SyncBatchNorm` cannot train on several ranks here.
        x: Its input, `(batch, channels, ...)`.
        keep: A mask with the axes of `x`, with or without that of the channels; axes of size 1
            broadcast. None keeps all.

    >>> import torch, maskgrad as mg
    >>> norm = torch.nn.BatchNorm1d(1)
    >>> x = torch.tensor([[[1.0, 3.0, torch.nan]]])  # (batch, channels, time)
    >>> mg.ops.batch_norm(norm, x, keep=[[1, 1, 0]]).detach(), norm.running_mean
    (tensor([[[-1.0000,  1.0000,  0.0000]]]), tensor([0.2000]))
    """
    if not isinstance(norm, _NORMS):
        raise MaskError(
            f"ops.batch_norm got a {type(norm).__name__} as its first argument; expected an "
            "nn.BatchNorm1d, 2d or 3d. A normalisation of each position alone needs no mask."
        )
    check_input("batch_norm", x)
    _check_fits(norm, x)
    mask = read_keep("batch_norm", x, keep, class_dim=1)
    momentum = norm.momentum
    on_kept = _BatchNormOnKept(mask, norm.num_batches_tracked if momentum is None else None)
    try:
        if momentum is None:
            # The module would read its count of batches on the host, to average over them.
            norm.momentum = 0.0
        with on_kept:
            result = norm(torch.where(mask, x, 0))
    finally:
        if momentum is None:
            norm.momentum = None
    if not on_kept.was_called:
        raise MaskError(
            f"The forward of {type(norm).__name__} did not call F.batch_norm, so ops.batch_norm "
            "could not leave the dropped positions out. Use one of torch's BatchNorm modules."
        )
    return torch.where(mask, result, 0)


def _check_fits(norm: nn.Module, x: Tensor) -> None:
    # A lazy module has no channels yet.
    if x.ndim < 2 or norm.num_features not in (0, x.shape[1]):
        raise MaskError(
            f"ops.batch_norm got a tensor of shape {tuple(x.shape)}; expected (batch, "
            f"{norm.num_features}, ...), with the module's channels on axis 1. Move them there."
        )
    is_shared = isinstance(norm, nn.SyncBatchNorm) and dist.is_available() and dist.is_initialized()
    if is_shared and norm.training and dist.get_world_size(norm.process_group) > 1:  # type: ignore[arg-type]
        raise MaskError(
            "ops.batch_norm cannot share the statistics of a SyncBatchNorm among ranks. Leave "
            "this layer a plain BatchNorm."
        )


class _BatchNormOnKept(TorchFunctionMode):
    """Replaces `F.batch_norm`. `batches` is `num_batches_tracked`, for a cumulative average."""

    def __init__(self, keep: Tensor, batches: Tensor | None) -> None:
        super().__init__()
        self.keep = keep
        self.batches = batches
        self.was_called = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        if func is F.batch_norm:
            self.was_called = True
            return self._normalise(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _normalise(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
        x, axes, per_channel = widened(input), [0, *range(2, input.ndim)], [1] * (input.ndim - 2)
        count = count_kept(x, self.keep, axes, keepdim=True).to(x.dtype)
        # The dropped places are finite by now, so a product drops them, and faster than `where`.
        keep = self.keep.to(x.dtype)
        mean = (x * keep).sum(axes, keepdim=True) / count.clamp(min=1)
        centred = (x - mean) * keep
        squares = centred.square().sum(axes, keepdim=True)
        rate = momentum if self.batches is None else 1 / self.batches.to(x.dtype)
        for running, batch in ((running_mean, mean), (running_var, squares / (count - 1))):
            if running is not None:
                old = running.to(x.dtype)
                new = old + rate * (batch.detach().flatten() - old)
                running.copy_(torch.where(count.flatten() > 1, new, old))
        scale = torch.where(count > 0, squares / count.clamp(min=1) + eps, 1).rsqrt()
        result = centred * (scale if weight is None else scale * weight.view(-1, *per_channel))
        return (result if bias is None else result + bias.view(-1, *per_channel)).to(input.dtype)
