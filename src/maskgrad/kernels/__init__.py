"""Products with, and rows of, a matrix given as a pattern and a 1-D tensor of values.

Tuned Numba kernels serve the CPU in float32 and half precision, and stock torch all else.
"""

# Importing a back end registers it.
from maskgrad.kernels import cpu, stock  # noqa: F401
from maskgrad.kernels.backend import use_backend
from maskgrad.kernels.patched import patch_, patched_product
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.products import linear, sampled_product
from maskgrad.kernels.rows import lookup

__all__ = [
    "Pattern",
    "is_autocast",
    "linear",
    "lookup",
    "patch_",
    "patched_product",
    "sampled_product",
    "use_backend",
    "working_dtype",
]
