"""`torch.optim.swa_utils.AveragedModel`: an average that follows its model's masks and patterns.

It has no hook, so each instance gets a mixin. Those that are older than the first mask in the
process are found among the garbage collector's objects, once. An update that began without the
mixin is recognised on the call stack.
"""

from contextlib import ExitStack
from weakref import WeakSet

from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.swa_utils import AveragedModel

from maskgrad import _torch
from maskgrad.core.computed import Subclassed, set_mixin
from maskgrad.core.masks import follow_masks, masks_of
from maskgrad.core.selection import param_refs
from maskgrad.core.sparse import storages_of
from maskgrad.interop.instances import live_instances

_updated: WeakSet[nn.Module] = WeakSet()
"""The averages whose updates go through the mixin."""


class FollowsMasks(Subclassed):
    """The mixin of an `AveragedModel`. Pickles name this class."""

    module: nn.Module

    def update_parameters(self, model: nn.Module) -> None:
        follow_masks(self.module, model)
        _updated.add(self)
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
    for average in live_instances(AveragedModel):
        _on_buffer(average)


def _on_buffer(module: nn.Module, *_: object) -> None:
    """An average sets its buffer `n_averaged` when it is made, and at the end of each update."""
    if isinstance(module, AveragedModel) and "_modules" in vars(module):
        set_mixin(module, FollowsMasks)
        # In `average.update_parameters(mg.prune(model, ...))`, Python has looked the method up
        # before the first mask brings the mixin. So that update catches up here.
        for call in _torch.running_calls("torch.optim.swa_utils", "update_parameters"):
            if call.f_locals["self"] is module and module not in _updated:
                follow_masks(module.module, call.f_locals["model"])
