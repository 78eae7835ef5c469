"""Lets a run resume whether the model or its schedule is loaded first.

A new schedule prunes by masks of its own, and gets the saved ones only from `load_state_dict`. Two
orders would lose weights to the wrong masks, and a `ResumeHook` on each weight covers both:

- The model is loaded, and then the schedule is made. The hook keeps the values that this prunes.
- The schedule is made, and then the model is loaded from a file without masks, such as
  safetensors. The hook prunes the file's zeros instead, so that all its values fit.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskgrad import _torch
from maskgrad.core.distributed import whole
from maskgrad.core.masks import is_rewinding, masks_on, read_pruned
from maskgrad.core.selection import Owner, storages_of


class ResumeHook:
    """A `load_state_dict` pre-hook for one weight of one module. A copy of it does nothing.

    Attributes:
        keeps_values_of: The weight's name. It tells the masks' own hook not to refuse the load.
        unpruned: The weight before the schedule's first masks, until a step or a load.
        replaced_masks: Whether a file without masks has replaced those of the schedule.
    """

    def __init__(self, owner: Owner | None = None, unpruned: Tensor | None = None) -> None:
        self.keeps_values_of = owner[1] if owner else None
        self.unpruned = unpruned
        self.replaced_masks = False
        self._module: Callable[[], nn.Module | None] = lambda: None
        if owner is not None:
            self._module = weakref.ref(owner[0])
            _torch.load_hooks(owner[0])[f"maskgrad schedule {owner[1]}"] = self

    def __reduce__(self) -> tuple[object, ...]:
        return ResumeHook, ()

    def __call__(
        self, state_dict: dict[str, object], prefix: str, metadata: dict[str, object], *_: object
    ) -> None:
        module, name = self._module(), self.keeps_values_of
        source = state_dict.get(f"{prefix}{name}")
        if module is None or not isinstance(source, Tensor) or source.is_meta:
            return
        self.unpruned = None
        if is_rewinding() or read_pruned(state_dict, prefix, metadata):
            return
        masks = masks_on(_torch.own_parameters(module).get(str(name)))
        pruned = masks.mask("pruned") if masks and masks.shape == source.shape else None
        if masks is None or pruned is None:
            return
        zeros = (whole(source.detach()) == 0).to(pruned.device)
        if (pruned & ~zeros).any():
            # Keep bits are all ones for an element that stays.
            keep = torch.full_like(masks.keep_bits["pruned"], -1).masked_fill_(zeros, 0)
            masks.begin_load(keep if zeros.any() else None, moves=name in storages_of(module))
            self.replaced_masks = True

    def remove(self) -> None:
        """Take the hook off its module, unless a newer schedule has replaced it there."""
        self.unpruned = None
        module = self._module()
        hooks = {} if module is None else _torch.load_hooks(module)
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]
