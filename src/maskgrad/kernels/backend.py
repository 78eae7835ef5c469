"""Which back end serves a call."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from maskgrad.errors import MaskError

IMPORTING_PROCESS = os.getpid()

Backend = Literal["auto", "torch"]
_chosen = os.environ.get("MASKGRAD_BACKEND") or "auto"


@contextlib.contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Within the block, and in all threads, `"torch"` keeps every call off the Numba kernels.

    The environment variable `MASKGRAD_BACKEND` sets the choice outside any block.
    """
    global _chosen
    _check(name)
    previous, _chosen = _chosen, name
    try:
        yield
    finally:
        _chosen = previous


def allows_tuned_kernels() -> bool:
    _check(_chosen)
    return _chosen == "auto"


def _check(name: str) -> None:
    if name not in ("auto", "torch"):
        raise MaskError(
            f"The back end {name!r} is unknown. Give 'auto' or 'torch' to use_backend, or in "
            "MASKGRAD_BACKEND."
        )
