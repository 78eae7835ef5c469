"""Compiles each variant of a kernel on first use, and caches it on disk where that is possible."""

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import numba
from numba import types
from numba.core.event import Event, Listener, install_listener

from maskgrad.kernels.cpu.jit.host import target_features
from maskgrad.kernels.cpu.jit.launcher import Kernel

_SIGNATURE = types.void(types.CPointer(types.int64))
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# Numba compiles a helper once for each value of its constant arguments, such as the tile's width.
helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


class _CompilationNotice(Listener):
    """Prints one notice on a terminal when Numba really compiles, rather than reads its cache."""

    was_shown = False

    def on_start(self, event: Event) -> None:
        if not self.was_shown and sys.stderr is not None and sys.stderr.isatty():
            print("maskgrad: compiling kernels for this processor...", file=sys.stderr, flush=True)
        self.was_shown = True

    def on_end(self, event: Event) -> None:
        pass


_NOTICE = _CompilationNotice()


def kernel_family(define: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Turn `define(*constants) -> function` into `get(*constants) -> Kernel`."""

    @functools.cache
    @functools.wraps(define)
    def get(*constants: int) -> Kernel:
        function = define(*constants)
        # The name decides the cache file. Variants that shared one could be mixed up by processes
        # that compile at the same time, and Numba alone would miss a change to an imported helper.
        variant = "_".join(str(int(constant)) for constant in constants)
        function.__qualname__ = f"{function.__name__}_{variant}_{_build_digest()}"
        with install_listener("numba:run_pass", _NOTICE):
            try:
                return Kernel(numba.cfunc(_SIGNATURE, cache=True, **_OPTIONS)(function))
            except Exception:
                # No folder is writable, or a cache file is damaged. Any other fault comes up again.
                return Kernel(numba.cfunc(_SIGNATURE, **_OPTIONS)(function))

    return get


@functools.cache
def _build_digest() -> str:
    """Hash the processor's features and every source file that a kernel can inline."""
    digest = hashlib.sha256(f"{numba.config.CPU_NAME} {target_features()}".encode())
    for module in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()[:12]
