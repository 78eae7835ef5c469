"""Products with a sparse matrix, which is given as a `Pattern` and a 1-D tensor of values.

The functions here check their arguments and call a torch operator (`ops/`). The operator looks up
the pattern's index arrays (`formats/`) and runs a back end: Numba kernels on the CPU (`cpu/`), or
torch's own operations (`backends/`).
"""

from maskgrad.kernels import cpu  # noqa: F401  Importing it registers its back ends.
from maskgrad.kernels.activations import Activation
from maskgrad.kernels.backends import use_backend
from maskgrad.kernels.convolutions import convolution, patched_convolution, sampled_convolution
from maskgrad.kernels.fused import (
    ConstantWeight,
    DenseConvolution,
    FusedConvolution,
    FusedLinear,
    fused_max_pool,
    has_fused_kernels,
)
from maskgrad.kernels.pattern import Pattern
from maskgrad.kernels.precision import is_autocast, working_dtype
from maskgrad.kernels.products import linear, lookup, patch_, patched_product, sampled_product
from maskgrad.kernels.window import Window

__all__ = [
    "Activation",
    "ConstantWeight",
    "DenseConvolution",
    "FusedConvolution",
    "FusedLinear",
    "Pattern",
    "Window",
    "convolution",
    "fused_max_pool",
    "has_fused_kernels",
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
