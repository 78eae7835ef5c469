"""Finding objects that were made before the library's hooks were installed."""

import gc
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def live_modules(kind: type[Module] | tuple[type[Module], ...]) -> list[Module]:
    """All instances of this class in the process. It takes about 0.1 s for a million objects."""
    # Not `isinstance`, which would run the `__class__` property of lazy and proxy objects.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
