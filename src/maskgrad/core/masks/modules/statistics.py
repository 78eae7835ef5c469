"""Frozen running statistics: channels that normalise as in `eval()` while the others train."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from maskgrad import _torch

_KEY = "maskgrad.statistics"
# Set on a frozen layer whose statistics were still the initial ones, and so go on updating.
_UNTRAINED = "_maskgrad_untrained_statistics"
_STILL_LEARNING = "learning_statistics"
_STATISTICS = ("running_mean", "running_var")


class FrozenStatistics:
    """The forward hooks of a normalisation layer. Pickles name this class.

    The layer's own call runs in `eval()`, which cannot touch the statistics. If some channels
    train, a second call in training mode supplies those.
    """

    def __init__(self, channels: Tensor, buffers: dict[str, Tensor | None]) -> None:
        self.channels = channels
        # The layer's table and not the layer, which would be a reference cycle.
        self.buffers = buffers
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

    @torch.no_grad()
    def reset_running_stats(self) -> None:
        """The layer's method of this name, for the channels that train. `update_bn` calls it."""
        for name, start in zip(_STATISTICS, (0, 1), strict=True):
            statistic = cast(Tensor, self.buffers[name])
            statistic.masked_fill_(~self._on(statistic.device), start)
        if (count := self.buffers.get("num_batches_tracked")) is not None and not self.is_whole:
            count.zero_()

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
    norm.__dict__.pop(_UNTRAINED, None)
    if channels is None:
        _torch.set_module_hooks(norm, _KEY, before_load=None, after_state_dict=None)
    if channels is not None and channels.any():
        holder = FrozenStatistics(channels.clone(), _torch.own_buffers(norm))
        norm.__dict__["reset_running_stats"] = holder.reset_running_stats
        _torch.make_compiled_code_notice_hooks(norm)
        _torch.set_forward_hooks(norm, _KEY, (holder.before, holder.after))
    elif frozen_statistics(norm) is not None:
        _torch.set_forward_hooks(norm, _KEY, None)
        norm.__dict__.pop("reset_running_stats", None)
        norm.training = norm.training is not False


def freeze_trained_statistics(norm: nn.Module, channels: Tensor) -> None:
    """Also freeze the statistics of these channels, unless the layer has never seen data.

    Such a layer learns them as usual, or takes them from a checkpoint and then keeps them.
    """
    if (earlier := frozen_statistics(norm)) is not None:
        set_frozen_statistics(norm, earlier | channels.to(earlier.device))
    elif _has_seen_data(*map(norm.get_buffer, _STATISTICS)):
        set_frozen_statistics(norm, channels)
    elif channels.any():
        _wait_for_statistics(norm, channels)


def release_statistics(norm: nn.Module, channels: Tensor) -> None:
    """Let the statistics of these channels update again."""
    if (frozen := frozen_statistics(norm)) is not None:
        set_frozen_statistics(norm, frozen & ~channels.to(frozen.device))
    elif (waiting := norm.__dict__.pop(_UNTRAINED, None)) is not None:
        waiting = waiting & ~channels.to(waiting.device)
        if waiting.any():
            norm.__dict__[_UNTRAINED] = waiting
        else:
            set_frozen_statistics(norm, None)


def mark_learning(norm: nn.Module, _: object, prefix: str, metadata: dict[str, object]) -> None:
    """Tell a resumed run that this frozen layer was learning its statistics. Pickles name this."""
    if _UNTRAINED in norm.__dict__:
        metadata[_STILL_LEARNING] = True


def freeze_loaded(
    norm: nn.Module,
    state_dict: dict[str, Tensor],
    prefix: str,
    metadata: dict[str, object],
    *_: object,
) -> None:
    """Keep the trained statistics that a load is bringing to a frozen layer. Pickles name this."""
    loaded = [state_dict[prefix + name] for name in _STATISTICS if prefix + name in state_dict]
    is_waiting = _UNTRAINED in norm.__dict__ and _STILL_LEARNING not in metadata
    if is_waiting and len(loaded) == 2 and _has_seen_data(*loaded):
        set_frozen_statistics(norm, norm.__dict__[_UNTRAINED])


def restorer_of_statistics(model: nn.Module) -> Callable[[], None]:
    """A function that undoes `freeze_loaded`, for a load that fails afterwards."""
    waiting = {m: m.__dict__[_UNTRAINED] for m in model.modules() if _UNTRAINED in m.__dict__}

    def restore() -> None:
        for norm, channels in waiting.items():
            set_frozen_statistics(norm, None)
            _wait_for_statistics(norm, channels)

    return restore


def _wait_for_statistics(norm: nn.Module, channels: Tensor) -> None:
    norm.__dict__[_UNTRAINED] = channels.clone()
    _torch.set_module_hooks(norm, _KEY, before_load=freeze_loaded, after_state_dict=mark_learning)


def _has_seen_data(mean: Tensor, variance: Tensor) -> bool:
    if nn.parameter.is_lazy(mean) or not _torch.has_values(mean):
        return False
    return bool(mean.any() or (variance != 1).any())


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
