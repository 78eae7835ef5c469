"""`torch.optim.swa_utils.AveragedModel`: an average that follows its model's masks and patterns.

It has no hook, so each instance gets a mixin. Those that are older than the first mask in the
process are found among the garbage collector's objects, once.
"""

from contextlib import ExitStack

from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.swa_utils import AveragedModel

from maskgrad import _torch
from maskgrad.core.computed import Subclassed, set_mixin
from maskgrad.core.masks import follow_masks, masks_of
from maskgrad.core.selection import param_refs
from maskgrad.core.sparse import storages_of
from maskgrad.interop.instances import live_modules


class FollowsMasks(Subclassed):
    """The mixin of an `AveragedModel`. Pickles name this class."""

    module: nn.Module

    def update_parameters(self, model: nn.Module) -> None:
        follow_masks(self.module, model)
        # The patterns are equal now, and torch's averaging functions fail on integer buffers.
        with ExitStack() as undo:
            for module in (*self.module.modules(), *model.modules()):
                buffers = _torch.own_buffers(module)
                for name, storage in storages_of(module).items():
                    key = storage.buffer_names(name)[0]
                    undo.callback(buffers.__setitem__, key, buffers[key])
                    buffers[key] = None
            super().update_parameters(model)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        reduced = super().__reduce_ex__(protocol)
        if any(ref.storage or masks_of(ref) for ref in param_refs(self)):
            return reduced
        # The average of a plain model can be unpickled without this library.
        return object.__new__, (self._maskgrad_base,), reduced[2]


def watch_averages() -> None:
    """Give the mixin to every `AveragedModel`, present and future."""
    register_module_buffer_registration_hook(_on_buffer)
    for average in live_modules(AveragedModel):
        _on_buffer(average)


def _on_buffer(module: nn.Module, *_: object) -> None:
    """An average sets its buffer `n_averaged` when it is made, and again in each update."""
    if isinstance(module, AveragedModel) and "_modules" in vars(module):
        set_mixin(module, FollowsMasks)
