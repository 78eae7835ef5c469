"""What is put back once the optimizer has moved a parameter: one entry for each kind of mask.

A zero gradient is not enough, since weight decay and momentum move an element without one.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from torch import Tensor

from maskgrad.core.distributed import local
from maskgrad.core.masks.tensors import ParamMasks

Projection: TypeAlias = Callable[[Tensor, ParamMasks], Callable[[], None] | None]
"""Is called before a step, and returns what to run after it, if anything."""


def _clamp_bounded(parameter: Tensor, masks: ParamMasks) -> Callable[[], None] | None:
    clamp = masks.clamp
    return None if clamp is None else lambda: clamp.apply(parameter, local(parameter).data)


def _restore_frozen(parameter: Tensor, masks: ParamMasks) -> Callable[[], None] | None:
    saved = masks.save_frozen(parameter)
    return None if saved is None else partial(saved.restore, parameter)


def _zero_pruned(parameter: Tensor, masks: ParamMasks) -> Callable[[], None] | None:
    return partial(masks.zero_pruned, parameter) if "pruned" in masks.keep_bits else None


PROJECTIONS: list[Projection] = [_clamp_bounded, _restore_frozen, _zero_pruned]
"""In the order in which they run after a step, so a later one wins."""
