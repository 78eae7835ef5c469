"""The Numba back ends for the CPU. Numba is imported by the first product that they could serve."""

import importlib
from functools import partial
from types import ModuleType

import torch

from maskgrad.kernels.backends import BLOCKS, CONVOLUTION, LINEAR

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def load(name: str) -> ModuleType | None:
    """Import a module of this folder, or return None if Numba's compiler is switched off."""
    import numba

    return None if numba.config.DISABLE_JIT else importlib.import_module(f"{__name__}.{name}")


CONVOLUTION.defer(partial(load, "convolution"), device="cpu", dtypes=DTYPES)
LINEAR.defer(partial(load, "linear"), device="cpu", dtypes=DTYPES)
BLOCKS.defer(partial(load, "linear"), device="cpu", dtypes=DTYPES)
