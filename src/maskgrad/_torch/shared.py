"""What the other files here have in common."""

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import cast

from maskgrad._torch.checks import refuse_this_torch

# Torch numbers its hooks from zero in each process, so a number that came out of a pickle can be
# overwritten by a later hook. A string cannot.
HOOK_KEY = cast(int, "maskgrad")


def running_calls(
    module_name: str, function_name: str, thread: int | None = None
) -> Iterator[FrameType]:
    """The calls of one of torch's functions that are under way on a thread, innermost first."""
    if module_name in sys.modules:
        _check_defined(module_name, function_name)
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_code.co_name == function_name and frame.f_globals.get("__name__") == module_name:
            yield frame
        frame = frame.f_back


@functools.cache
def _check_defined(module_name: str, function_name: str) -> None:
    """A function that was renamed would only seem never to run."""
    get_code = getattr(getattr(sys.modules[module_name], "__loader__", None), "get_code", None)
    codes = [code] if get_code and (code := get_code(module_name)) else []
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    if codes and function_name not in (code.co_name for code in codes):
        refuse_this_torch(
            f"a call of {module_name}.{function_name} goes unnoticed, and may give a wrong model"
        )
