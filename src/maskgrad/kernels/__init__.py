"""Products with, and rows of, a matrix given as a pattern and a 1-D tensor of values.

Tuned Numba kernels serve the CPU in float32 and half precision, and stock torch all else.
"""

from maskgrad.kernels.backend import use_backend
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.products import linear, sampled_product
from maskgrad.kernels.rows import lookup

__all__ = ["Pattern", "linear", "lookup", "sampled_product", "use_backend"]
