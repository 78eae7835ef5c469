"""The registries of back ends, and the back ends that are made of torch's own operations.

Importing a back end's file registers it.
"""

from maskgrad.kernels.backends import (
    dense,
    dense_convolution,
    live,
    torch_ops,
    unfolded_convolution,
)
from maskgrad.kernels.backends.dense import row_blocks, torch_product
from maskgrad.kernels.backends.dense_convolution import (
    convolve_dense,
    dense_gradients,
    finiteness_probe,
)
from maskgrad.kernels.backends.interfaces import (
    BLOCKS,
    CONVOLUTION,
    LINEAR,
    LOOKUP,
    BlockKernels,
    Direction,
    Gradients,
    ProductKernels,
    run_backward,
    run_forward,
)
from maskgrad.kernels.backends.registry import IMPORTING_PROCESS, allows_numba, use_backend

__all__ = [
    "BLOCKS",
    "CONVOLUTION",
    "IMPORTING_PROCESS",
    "LINEAR",
    "LOOKUP",
    "BlockKernels",
    "Direction",
    "Gradients",
    "ProductKernels",
    "allows_numba",
    "convolve_dense",
    "dense",
    "dense_convolution",
    "dense_gradients",
    "finiteness_probe",
    "live",
    "row_blocks",
    "run_backward",
    "run_forward",
    "torch_ops",
    "torch_product",
    "unfolded_convolution",
    "use_backend",
]
