"""The Numba back ends for the CPU. Numba is imported by the first product that they could serve."""

import importlib
from collections.abc import Callable

import torch

from maskgrad.kernels.backends import BLOCKS, CONVOLUTION, LINEAR

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _loader(module: str) -> Callable[[], None]:
    def load() -> None:
        import numba

        if not numba.config.DISABLE_JIT:
            importlib.import_module(f"{__name__}.{module}")

    return load


CONVOLUTION.defer(_loader("convolution"), device="cpu", dtypes=DTYPES)
LINEAR.defer(_loader("linear"), device="cpu", dtypes=DTYPES)
BLOCKS.defer(_loader("linear"), device="cpu", dtypes=DTYPES)
