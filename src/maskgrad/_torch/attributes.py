"""Notices when a module's attributes, children, parameters or forward hooks change."""

import copy
from collections import deque
from collections.abc import Iterable
from types import ModuleType

from torch import Tensor, nn

_READ_BY_CALLS = {"_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters", "_buffers"}
_NOT_READ_BY_CALLS = vars(nn.Module()).keys() - _READ_BY_CALLS


class AttributeSnapshot:
    """The attributes of some modules, and of the plain objects among those, such as a config.

    Each list, set, deque and dict is copied too, though not what it contains.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._live: list[dict[str, object]] = []
        self._saved: list[dict[str, object]] = []
        waiting: list[object] = list(modules)
        seen = set(map(id, waiting))
        while waiting:
            attributes = vars(waiting.pop())
            saved = dict(attributes)
            for name, value in attributes.items():
                if isinstance(value, list | set | deque | dict):
                    saved[name] = value if name in _NOT_READ_BY_CALLS else copy.copy(value)
                elif _is_plain_object(value) and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(value)
            self._live.append(attributes)
            self._saved.append(saved)

    def is_unchanged(self) -> bool:
        """Compare them with today's. Python does that in C, and skips identical objects."""
        try:
            return self._live == self._saved
        except (RuntimeError, ValueError):  # Another tensor or array, which has no truth value.
            return False


def _is_plain_object(value: object) -> bool:
    """The library's own objects do not count: their caches change, and no result with them."""
    is_own = type(value).__module__.startswith("maskgrad.")
    is_code = callable(value) or isinstance(value, ModuleType)
    return hasattr(value, "__dict__") and not (is_own or is_code or isinstance(value, Tensor))


def has_global_forward_hooks() -> bool:
    """Whether hooks run before or after the `forward` of every module."""
    registry = nn.modules.module
    return bool(registry._global_forward_pre_hooks or registry._global_forward_hooks)
