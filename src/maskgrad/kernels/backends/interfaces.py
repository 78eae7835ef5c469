"""The functions that a back end supplies for each operation, and the registry of each operation.

A back end gets tensors that are on one device and have the right shapes. Batches are not empty,
and are contiguous; images may be so in either memory format.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from maskgrad.kernels.backends.registry import Registry
from maskgrad.kernels.formats import CompressedRows
from maskgrad.kernels.precision import as_dtype, working_dtype
from maskgrad.kernels.window import Geometry

Gradients = tuple[Tensor | None, Tensor | None]
Direction = Literal["forward", "transposed", "backward"]
"""`backward` computes the values' gradient. `transposed` computes only `grad @ matrix`."""


class ProductKernels(NamedTuple):
    """A linear product or a convolution. A convolution's functions also take its `Geometry`."""

    forward: Callable[..., Tensor]
    """`(matrix, x, values, bias)` gives the output."""
    backward: Callable[..., Gradients]
    """`(matrix, grad, x, values)` gives the gradients of the input and of the values.

    The first is None if `values` is None, and the second if `x` is.
    """
    takes_any_dtype: bool = False
    """If False, all operands are converted to the working dtype first."""


class LookupKernels(NamedTuple):
    """Reads whole rows of a matrix."""

    gather: Callable[[CompressedRows, Tensor, Tensor], Tensor]
    """`(matrix, values, ids)` gives `matrix[ids]`."""
    scatter: Callable[[CompressedRows, Tensor, Tensor], Tensor]
    """`(matrix, grad, ids)` gives the gradient of the values."""


class BlockKernels(NamedTuple):
    """Copies between the values and a block of dense rows."""

    expand: Callable[[CompressedRows, Tensor, int, Tensor], None]
    """`(matrix, values, first_row, block)` fills the block, zeros included."""
    collect: Callable[[CompressedRows, Tensor, int, Tensor], None]
    """`(matrix, values, first_row, block)` writes the block's entries to the values."""


LINEAR = Registry[ProductKernels]()
"""`serves` gets `(matrix, x or grad, values, direction)`; without values, `grad` in their place."""
CONVOLUTION = Registry[ProductKernels]()
"""`serves` gets `(matrix, x or grad, geometry, direction, is_finite)`.

`is_finite` is False when the dense back end has met inf or NaN, and passes the call on.
"""
LOOKUP = Registry[LookupKernels]()
"""`serves` gets `(matrix, values or grad, ids)`."""
BLOCKS = Registry[BlockKernels]()
"""`serves` gets `(matrix, values, block)`."""


def run_forward(
    matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None, *geometry: Geometry
) -> Tensor:
    """Run the linear product, or with a `geometry` the convolution. The result has x's dtype."""
    if geometry:
        kernels = CONVOLUTION.choose(matrix, x, *geometry, "forward", True)
    else:
        kernels = LINEAR.choose(matrix, x, values, "forward")
    result_dtype = x.dtype
    if not kernels.takes_any_dtype:
        dtype = _compute_dtype(x)
        x, values, bias = as_dtype(x, dtype), as_dtype(values, dtype), as_dtype(bias, dtype)
    return as_dtype(kernels.forward(matrix, x, values, bias, *geometry), result_dtype)


def run_backward(
    matrix: CompressedRows,
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    *geometry: Geometry,
) -> Gradients:
    """Run the backward pass of `run_forward`. See `ProductKernels.backward` for the results."""
    direction = "transposed" if x is None else "backward"
    if geometry:
        kernels = CONVOLUTION.choose(matrix, grad, *geometry, direction, True)
    else:
        kernels = LINEAR.choose(matrix, grad, grad if values is None else values, direction)
    if not kernels.takes_any_dtype:
        dtype = _compute_dtype(grad)
        grad, x, values = as_dtype(grad, dtype), as_dtype(x, dtype), as_dtype(values, dtype)
    return kernels.backward(matrix, grad, x, values, *geometry)


def _compute_dtype(batch: Tensor) -> torch.dtype:
    """Accelerators convolve fast in half precision, and sum in float32 themselves."""
    return working_dtype(batch.dtype) if batch.is_cpu or batch.dim() == 2 else batch.dtype
