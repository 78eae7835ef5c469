"""What the other files here have in common."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import cast

# Torch numbers its hooks from zero in each process, so a number that came out of a pickle can be
# overwritten by a later hook. A string cannot.
HOOK_KEY = cast(int, "maskgrad")


def running_calls(
    module_name: str, function_name: str, thread: int | None = None
) -> Iterator[FrameType]:
    """The calls of one of torch's functions that are under way on a thread, innermost first."""
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_code.co_name == function_name and frame.f_globals.get("__name__") == module_name:
            yield frame
        frame = frame.f_back
