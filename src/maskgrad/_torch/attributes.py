"""Notices when a module's attributes, children, parameters or forward hooks change."""

import copy
from collections.abc import Iterable

from torch import nn

_READ_BY_CALLS = {"_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters", "_buffers"}
_NOT_READ_BY_CALLS = vars(nn.Module()).keys() - _READ_BY_CALLS


class AttributeSnapshot:
    """The attributes of some modules, with a shallow copy of each list, set and dict among them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._live = [vars(module) for module in modules]
        self._saved = [
            {
                name: copy.copy(value)
                if isinstance(value, list | set | dict) and name not in _NOT_READ_BY_CALLS
                else value
                for name, value in attributes.items()
            }
            for attributes in self._live
        ]

    def is_unchanged(self) -> bool:
        """Compare them with today's. Python does that in C, and skips identical objects."""
        try:
            return self._live == self._saved
        except (RuntimeError, ValueError):  # Another tensor or array, which has no truth value.
            return False


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether hooks of the module's own run before or after its `forward`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_global_forward_hooks() -> bool:
    """Whether hooks run before or after the `forward` of every module."""
    registry = nn.modules.module
    return bool(registry._global_forward_pre_hooks or registry._global_forward_hooks)
