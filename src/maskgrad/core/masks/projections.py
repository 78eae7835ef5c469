"""What is put back once the optimizer has moved a parameter: one entry for each kind of mask.

A zero gradient is not enough, since weight decay and momentum move an element without one.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from maskgrad.core.distributed import local
from maskgrad.core.masks import bits
from maskgrad.core.masks.param_masks import ParamMasks

Projection: TypeAlias = Callable[[Tensor, ParamMasks], Callable[[], None] | None]
"""Is called before a step, and returns what to run after it, if anything."""


def _restore_frozen(parameter: Tensor, masks: ParamMasks) -> Callable[[], None] | None:
    values = local(parameter)
    if not parameter.requires_grad:
        keep = values.new_zeros((), dtype=torch.int8).expand(values.shape)
    elif "frozen" in masks.keep_bits:
        keep = masks.keep_bits_for("frozen", parameter)
    else:
        return None
    # Saved anew for each step, because between steps a user's write to a frozen element counts.
    saved = bits.save_dropped(values, keep)
    # Through `.data`: a pending backward pass needs no warning about values put back.
    return lambda: bits.restore_dropped_(local(parameter).data, keep, saved)


def _zero_pruned(parameter: Tensor, masks: ParamMasks) -> Callable[[], None] | None:
    return partial(masks.zero_pruned, parameter) if "pruned" in masks.keep_bits else None


PROJECTIONS: list[Projection] = [_restore_frozen, _zero_pruned]
"""In the order in which they run after a step, so a later one wins."""
