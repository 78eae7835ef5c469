"""The error and the warning that every part of the library raises."""

import sys
import warnings
from collections.abc import Sequence
from types import FrameType


class MaskError(ValueError):
    """A call was refused, and has changed nothing.

    >>> import torch, maskgrad as mg
    >>> try:
    ...     mg.freeze(torch.nn.Linear(2, 2), {"wieght": True})
    ... except mg.MaskError as error:
    ...     print("wieght" in str(error))
    True
    """


class MaskWarning(UserWarning):
    """A call did what it was asked, with an effect that is easy to overlook.

    >>> import warnings, maskgrad as mg
    >>> wiring = mg.Connections(inputs=["a", "b"], outputs=["x", "x"])
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always")
    ...     _ = wiring.align(inputs=["a"], missing="drop")
    >>> caught[0].category is mg.MaskWarning
    True
    """


def warn(message: str) -> None:
    """Issue a `MaskWarning` that points at the user's line, however deep the hook that found it."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("maskgrad", "torch"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, MaskWarning, stacklevel=level)


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} others" if len(names) > 5 else "")
