"""Finding another library's objects where it has no hook that would have told us of them."""

import gc
from typing import TypeVar

Instance = TypeVar("Instance")


def live_instances(kind: type[Instance] | tuple[type[Instance], ...]) -> list[Instance]:
    """All instances of `kind` in the process. This looks at every object, so call it rarely."""
    # Not `isinstance`, which would run the `__class__` property of lazy and proxy objects.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
