"""Points the unpickler from a path of an earlier release to today's class or function."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType

Attributes = dict[str, object]
Upgrade = Callable[[Attributes], Attributes]


def redirect(old: str, new: str, upgrade: Upgrade | None) -> None:
    """Both paths are written "module:name", below `maskgrad.`, and must differ."""
    path, name = old.split(":")
    found = pkgutil.resolve_name(f"maskgrad.{new}")
    setattr(_module(f"maskgrad.{path}"), name, _upgrading(found, upgrade) if upgrade else found)


def renamed(**names: str) -> Upgrade:
    """The upgrade for attributes that only have new names, given as `old="new"`."""
    return lambda attributes: {names.get(key, key): value for key, value in attributes.items()}


def _module(path: str) -> ModuleType:
    """Today's module of that name, or else an empty one."""
    if path not in sys.modules:
        parent = _module(path.rpartition(".")[0])
        exists = hasattr(parent, "__path__") and importlib.util.find_spec(path)
        sys.modules[path] = importlib.import_module(path) if exists else ModuleType(path)
    return sys.modules[path]


def _upgrading(current: type, upgrade: Upgrade) -> type:
    """A class for the unpickler, whose instances become `current` as they get their attributes."""

    def __setstate__(instance: object, attributes: Attributes) -> None:
        object.__setattr__(instance, "__class__", current)
        getattr(instance, "__setstate__", instance.__dict__.update)(upgrade(attributes))

    return type(current.__name__, (current,), {"__setstate__": __setstate__})
