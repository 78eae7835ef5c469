"""The registry of back ends: which code serves a call, by device, dtype, shape and density.

Each operation has a `Registry`. A back end is a file that registers its functions there, so a new
kernel or device edits no caller.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.kernels.formats import CompressedRows

IMPORTING_PROCESS = os.getpid()
"""The id of the process that imported the library. A forked child has another."""

Kernels = TypeVar("Kernels")
_chosen = os.environ.get("MASKGRAD_BACKEND") or "auto"


@contextlib.contextmanager
def use_backend(name: Literal["auto", "torch"]) -> Iterator[None]:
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


def allows_numba() -> bool:
    """Whether `use_backend` and `MASKGRAD_BACKEND` let the Numba kernels run."""
    return _chosen == "auto"


@dataclass(frozen=True)
class _Scope:
    device: str | None
    dtypes: Collection[torch.dtype] | None
    torch_only: bool

    def covers(self, device: str, dtype: torch.dtype, chosen: str) -> bool:
        return (
            self.device in (None, device)
            and (self.dtypes is None or dtype in self.dtypes)
            and (self.torch_only or chosen == "auto")
        )


@dataclass(frozen=True)
class _Backend(Generic[Kernels]):
    kernels: Kernels
    scope: _Scope
    serves: Callable[..., bool] | None
    priority: int


class Registry(Generic[Kernels]):
    """The back ends of one operation. `Kernels` is the tuple of functions that each supplies."""

    def __init__(self) -> None:
        self._backends: list[_Backend[Kernels]] = []
        self._deferred: list[tuple[_Scope, Callable[[], object]]] = []
        self._candidates: dict[tuple[str, torch.dtype, str], list[_Backend[Kernels]]] = {}

    def register(
        self,
        kernels: Kernels,
        *,
        device: str | None = None,
        dtypes: Collection[torch.dtype] | None = None,
        serves: Callable[..., bool] | None = None,
        priority: int = 0,
        torch_only: bool = False,
    ) -> None:
        """Add a back end for batches of one type of `device` and of some `dtypes`, or of any.

        `serves` gets the arguments of `choose`, and may decline by shape or density. Of those that
        accept, the highest `priority` wins. Only back ends that are `torch_only`, made of torch's
        own operations, run under `use_backend("torch")`.
        """
        backend = _Backend(kernels, _Scope(device, dtypes, torch_only), serves, priority)
        self._backends = sorted([*self._backends, backend], key=lambda each: -each.priority)
        self._candidates.clear()

    def defer(
        self,
        load: Callable[[], object],
        *,
        device: str | None = None,
        dtypes: Collection[torch.dtype] | None = None,
    ) -> None:
        """Call `load` when the first such batch arrives, for back ends that are slow to import."""
        self._deferred.append((_Scope(device, dtypes, torch_only=False), load))
        self._candidates.clear()

    def choose(self, matrix: CompressedRows, batch: Tensor, *details: object) -> Kernels:
        """Return the kernels for this call. All arguments are passed on to each `serves`."""
        key = ("cpu" if batch.is_cpu else batch.device.type, batch.dtype, _chosen)
        for backend in self._candidates.get(key) or self._find_candidates(*key):
            if backend.serves is None or backend.serves(matrix, batch, *details):
                return backend.kernels
        raise MaskError(f"No back end serves a batch of {batch.dtype} on {batch.device}.")

    def _find_candidates(
        self, device: str, dtype: torch.dtype, chosen: str
    ) -> list[_Backend[Kernels]]:
        _check(chosen)
        for scope, load in self._deferred:
            if scope.covers(device, dtype, chosen):
                load()
        found = [each for each in self._backends if each.scope.covers(device, dtype, chosen)]
        self._candidates[device, dtype, chosen] = found
        return found


def _check(name: str) -> None:
    if name not in ("auto", "torch"):
        raise MaskError(
            f"The back end {name!r} is unknown. Give 'auto' or 'torch' to use_backend, or in "
            "MASKGRAD_BACKEND."
        )
