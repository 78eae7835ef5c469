"""Products with, and rows of, a matrix given as a pattern and a 1-D tensor of values.

Tuned Numba kernels serve the CPU in float32 and half precision, and stock torch all else.
"""

# Importing a back end or an operator registers it.
from maskgrad.kernels import (  # noqa: F401
    accelerator,
    cpu,
    live,
    live_convolution,
    released,
    stock,
    unfolded_convolution,
)
from maskgrad.kernels.backend import use_backend
from maskgrad.kernels.convolutions import convolution, sampled_convolution
from maskgrad.kernels.patched import patch_, patched_product
from maskgrad.kernels.patched_convolutions import patched_convolution
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.products import linear, sampled_product
from maskgrad.kernels.rows import lookup

__all__ = [
    "Pattern",
    "convolution",
    "is_autocast",
    "linear",
    "lookup",
    "patch_",
    "patched_convolution",
    "patched_product",
    "sampled_convolution",
    "sampled_product",
    "use_backend",
    "working_dtype",
]
