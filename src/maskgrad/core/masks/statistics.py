"""Frozen running statistics: channels that normalise as in `eval()` while the others train."""

import torch
from torch import Tensor, nn

from maskgrad import _torch

_KEY = "maskgrad.statistics"
_STATISTICS = ("running_mean", "running_var")


class FrozenStatistics:
    """The forward hooks of a normalisation layer. Pickles name this class.

    The layer's own call runs in `eval()`, which cannot touch the statistics. If some channels
    train, a second call in training mode supplies those.
    """

    def __init__(self, channels: Tensor) -> None:
        self.channels = channels
        self.is_whole = bool(channels.all())

    def before(self, norm: nn.Module, *_: object) -> None:
        """Switch to `eval()` for this call."""
        if norm.training:
            # 0 and not False, so that the next call still knows the mode if this one raises.
            _torch.with_side_effects(setattr, norm, "training", 0)

    def after(
        self,
        norm: nn.Module,
        arguments: tuple[Tensor, ...],
        keywords: dict[str, Tensor],
        output: Tensor,
    ) -> Tensor:
        """Switch back, and put in the channels that train."""
        if isinstance(norm.training, bool):
            return output
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and not self.is_whole:
            # A graph cannot write to what it has saved. The unused first call is dropped from it.
            output, _ = _on_copies(norm, arguments, keywords)
        _torch.with_side_effects(setattr, norm, "training", True)
        if self.is_whole:
            return output
        frozen = self._on(output.device)
        trained, updated = _on_copies(norm, arguments, keywords)
        with torch.no_grad():
            for name in _STATISTICS:
                # The first call has saved them for backward, where only the frozen ones count.
                stored = norm.get_buffer(name) if is_compiling else norm.get_buffer(name).data
                stored.copy_(torch.where(frozen, stored, updated[name]))
        return torch.where(frozen.view(-1, *[1] * _spatial_axes(norm, output)), output, trained)

    def _on(self, device: torch.device) -> Tensor:
        if (
            self.channels.device != device
            and device.type != "meta"
            and not torch.compiler.is_compiling()
        ):
            with torch.inference_mode(False):
                self.channels = self.channels.to(device)
        return self.channels.to(device)


def has_statistics(module: nn.Module) -> bool:
    """Whether this is a batch or instance norm, or the like, that keeps running statistics."""
    buffers = _torch.own_buffers(module)
    has_both = all(name in buffers and buffers[name] is not None for name in _STATISTICS)
    return has_both and getattr(module, "track_running_stats", False)


def frozen_statistics(norm: nn.Module) -> Tensor | None:
    """The channels whose statistics are frozen, if there are any."""
    holder = getattr(_torch.forward_hook(norm, _KEY), "__self__", None)
    return None if holder is None else holder.channels


def set_frozen_statistics(norm: nn.Module, channels: Tensor | None) -> None:
    """Freeze the statistics of exactly these channels."""
    if channels is not None and channels.any():
        holder = FrozenStatistics(channels.clone())
        _torch.make_compiled_code_notice_hooks(norm)
        _torch.set_forward_hooks(norm, _KEY, (holder.before, holder.after))
    elif frozen_statistics(norm) is not None:
        _torch.set_forward_hooks(norm, _KEY, None)
        norm.training = norm.training is not False


def pass_on_statistics(old: nn.Module, new: nn.Module) -> None:
    """Keep them frozen in a layer that took over the buffers, as a converted SyncBatchNorm does."""
    channels = frozen_statistics(old)
    if channels is not None and has_statistics(new) and new.running_mean is old.running_mean:
        set_frozen_statistics(new, channels)


def _on_copies(
    norm: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The layer's output, and copies of its statistics as that call has left them."""
    buffers = _torch.own_buffers(norm)
    stored = {name: norm.get_buffer(name) for name in _STATISTICS}
    copies = {name: statistic.clone() for name, statistic in stored.items()}
    try:
        _torch.with_side_effects(buffers.update, copies)
        return norm.forward(*arguments, **keywords), copies
    finally:
        _torch.with_side_effects(buffers.update, stored)


def _spatial_axes(norm: nn.Module, output: Tensor) -> int:
    # These also take a single sample.
    for count, kind in enumerate((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), 1):
        if isinstance(norm, kind):
            return count
    return output.ndim - 2
