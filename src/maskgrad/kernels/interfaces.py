"""What a back end supplies for each operation, and the registries that it joins.

A back end gets tensors on one device, whose shapes have been checked. Those of products and blocks
are contiguous and not empty.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from maskgrad.kernels.backend import Registry
from maskgrad.kernels.compressed import CompressedRows
from maskgrad.kernels.precision import as_dtype, working_dtype

Gradients = tuple[Tensor | None, Tensor | None]
Direction = Literal["forward", "transposed", "backward"]
"""`backward` has the values' gradient. `transposed` is `grad @ matrix` alone, maybe to infer."""


class LinearKernels(NamedTuple):
    """Products with a matrix. `serves` gets `(matrix, x or grad, values, direction)`.

    In a backward pass that needs no values, it gets `grad` in their place.
    """

    forward: Callable[[CompressedRows, Tensor, Tensor, Tensor | None], Tensor]
    """`(matrix, x, values, bias)` gives `x @ matrix.T + bias`."""
    backward: Callable[[CompressedRows, Tensor, Tensor | None, Tensor | None], Gradients]
    """`(matrix, grad, x, values)` gives `grad @ matrix`, and the entries of `grad.T @ x`.

    Each is None if its factor is.
    """
    converts: bool = False
    """Whether the functions take operands of any dtype. Otherwise all are in the working dtype."""


class LookupKernels(NamedTuple):
    """Whole rows of a matrix. `serves` gets `(matrix, values or grad, ids)`."""

    gather: Callable[[CompressedRows, Tensor, Tensor], Tensor]
    """`(matrix, values, ids)` gives `matrix[ids]`."""
    scatter: Callable[[CompressedRows, Tensor, Tensor], Tensor]
    """`(matrix, grad, ids)` gives each entry's sum over the looked-up rows that hold it."""


class BlockKernels(NamedTuple):
    """Copies between values and a block of dense rows. `serves` gets `(matrix, values, block)`."""

    expand: Callable[[CompressedRows, Tensor, int, Tensor], None]
    """`(matrix, values, first_row, block)` fills the block, zeros included."""
    collect: Callable[[CompressedRows, Tensor, int, Tensor], None]
    """`(matrix, values, first_row, block)` writes the block's entries to the values."""


LINEAR = Registry[LinearKernels]()
LOOKUP = Registry[LookupKernels]()
BLOCKS = Registry[BlockKernels]()


def run_forward(matrix: CompressedRows, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """`LinearKernels.forward` of the back end that serves the call, in the dtype of `x`."""
    kernels = LINEAR.choose(matrix, x, values, "forward")
    if kernels.converts:
        return as_dtype(kernels.forward(matrix, x, values, bias), x.dtype)
    dtype = working_dtype(x.dtype)
    y = kernels.forward(matrix, as_dtype(x, dtype), as_dtype(values, dtype), as_dtype(bias, dtype))
    return as_dtype(y, x.dtype)


def run_backward(
    matrix: CompressedRows, grad: Tensor, x: Tensor | None, values: Tensor | None
) -> Gradients:
    """`LinearKernels.backward` of the back end that serves the call."""
    direction = "transposed" if x is None else "backward"
    kernels = LINEAR.choose(matrix, grad, grad if values is None else values, direction)
    if not kernels.converts:
        dtype = working_dtype(grad.dtype)
        grad, x, values = as_dtype(grad, dtype), as_dtype(x, dtype), as_dtype(values, dtype)
    return kernels.backward(matrix, grad, x, values)
