"""Which running statistics a call of `freeze` or its like freezes along with the parameters."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from maskgrad.core.masks.changes import MaskChange, mask_state
from maskgrad.core.masks.modules import (
    freeze_trained_statistics,
    has_statistics,
    set_frozen_statistics,
)
from maskgrad.core.selection import param_refs
from maskgrad.errors import MaskError


def plan_statistics(
    target: Tensor | nn.Module,
    changes: Sequence[MaskChange],
    statistics: bool | None,
    *,
    is_whole: bool,
) -> Callable[[], None] | None:
    """What to run once the changes are made, for the argument `statistics=`.

    It covers the norms whose parameters the changes name, and all norms for `statistics=True`. A
    norm without parameters counts as named if the call `is_whole`, which means on all of `target`.
    """
    if statistics is not None and not isinstance(statistics, bool):
        raise MaskError(f"statistics: got {statistics!r}, expected True, False or None.")
    if not isinstance(target, nn.Module):
        if statistics:
            raise MaskError("statistics: got True for a tensor, expected a module that has them.")
        return None
    named = {module for change in changes for module, _ in change.ref.readers}
    norms = [
        norm
        for norm in filter(has_statistics, target.modules())
        if statistics or norm in named or (is_whole and not _has_parameters(norm))
    ]

    def set_statistics() -> None:
        for norm in norms:
            if statistics is None:
                freeze_trained_statistics(norm, _frozen_channels(norm, ("weight", "bias")))
            else:
                channels = _frozen_channels(norm, ("weight",)) if statistics else None
                set_frozen_statistics(norm, channels)

    return set_statistics


def plan_replaced_statistics(model: nn.Module, changes: Sequence[MaskChange]) -> Callable[[], None]:
    """What to run once `set_masks` has made these changes, which cover all of `model`."""
    freezing, had_frozen, unfreezes = [], False, False
    for change in changes:
        old, new = mask_state(change.ref).effectively_frozen, change.state
        if (new.frozen & ~old).any():
            freezing.append(change)
        had_frozen |= bool(old.any())
        # `mg.masks` lists an element that is both frozen and pruned as pruned only.
        unfreezes |= bool((old & new.trainable).any())
    freeze_statistics = plan_statistics(model, freezing, None, is_whole=False)

    def set_statistics() -> None:
        if freeze_statistics:
            freeze_statistics()
        if unfreezes or not had_frozen:
            for norm in filter(has_statistics, model.modules()):
                if not _has_parameters(norm):
                    set_frozen_statistics(norm, None)

    return set_statistics


def _has_parameters(norm: nn.Module) -> bool:
    return next(norm.parameters(), None) is not None


def _frozen_channels(norm: nn.Module, names: Sequence[str]) -> Tensor:
    """The channels that are frozen in all of these parameters that the layer has."""
    channels = torch.ones(norm.get_buffer("running_mean").shape, dtype=torch.bool, device="cpu")
    for ref in param_refs(norm):
        if ref.name in names and ref.mask_shape == channels.shape:
            channels = channels.to(ref.mask_device) & mask_state(ref).effectively_frozen
    return channels
