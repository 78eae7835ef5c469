"""Checking that torch still behaves as the code here assumes, where a change would be silent."""

import functools
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from maskgrad.errors import MaskError, warn


def checked_once(
    lost: str, *, only_speed: bool = False
) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Turn a probe into a check that runs it once, and reports what is `lost` if it has failed.

    The probe gets its own thread, which the caller's grad mode, autocast and stack do not reach.
    """

    def decorate(probe: Callable[[], bool]) -> Callable[[], bool]:
        has_run, passed = False, list[bool]()

        def run() -> None:
            try:
                passed.append(probe())
            except Exception:
                passed.append(False)

        def check() -> bool:
            nonlocal has_run
            if not (has_run or torch.compiler.is_dynamo_compiling()):
                has_run = True
                thread = threading.Thread(target=run, daemon=True)
                thread.start()
                thread.join()
                if only_speed and not all(passed):
                    warn(_message(lost))
            if not (only_speed or all(passed)):
                refuse_this_torch(lost)
            return all(passed)

        return functools.wraps(probe)(check)

    return decorate


def refuse_this_torch(lost: str) -> NoReturn:
    """Raise because this release of torch would give the wrong result that `lost` describes."""
    raise MaskError(_message(lost))


def _message(lost: str) -> str:
    return (
        f"torch {torch.__version__} has changed something internal that maskgrad relies on, so "
        f"{lost}. Upgrade maskgrad, or use an earlier torch."
    )
