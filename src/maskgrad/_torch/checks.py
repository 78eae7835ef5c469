"""Checking that torch still behaves as the code here assumes, where a change would be silent."""

import functools
import threading
from collections.abc import Callable

import torch

from maskgrad.errors import warn


def checked_once(lost: str) -> Callable[[Callable[[], bool]], Callable[[], bool]]:
    """Turn a probe into a check that runs on its first call, and warns of `lost` if it fails.

    The probe gets its own thread, which the caller's grad mode, autocast and stack do not reach.
    """

    def decorate(probe: Callable[[], bool]) -> Callable[[], bool]:
        has_run, passed = False, list[bool]()

        def check() -> bool:
            nonlocal has_run
            if torch.compiler.is_dynamo_compiling() or has_run:
                return all(passed)
            has_run = True

            def run() -> None:
                try:
                    passed.append(probe())
                except Exception:
                    passed.append(False)

            thread = threading.Thread(target=run, daemon=True)
            thread.start()
            thread.join()
            if not all(passed):
                report_unsupported(lost)
            return all(passed)

        return functools.wraps(probe)(check)

    return decorate


@functools.cache
def report_unsupported(lost: str) -> None:
    """Warn, once, that this torch differs from those we know, and say what is `lost`."""
    warn(
        f"torch {torch.__version__} has changed something internal that maskgrad relies on, so "
        f"{lost}. Upgrade maskgrad, or use an earlier torch."
    )
