"""What a back end supplies for each operation, and the registries that it joins.

A back end gets contiguous tensors on one device, whose shapes have been checked, and a matrix with
at least one entry.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from maskgrad.kernels.backend import Registry
from maskgrad.kernels.compressed import CompressedRows

Gradients = tuple[Tensor | None, Tensor | None]


class LinearKernels(NamedTuple):
    """Products with a matrix. `serves` gets `(matrix, batch)`, where `batch` is `x` or `grad`."""

    forward: Callable[[CompressedRows, Tensor, Tensor, Tensor | None], Tensor]
    """`(matrix, x, values, bias)` gives `x @ matrix.T + bias`."""
    backward: Callable[[CompressedRows, Tensor, Tensor | None, Tensor | None], Gradients]
    """`(matrix, grad, x, values)` gives `grad @ matrix`, and the entries of `grad.T @ x`.

    Each is None if its factor is.
    """
    takes_half: bool = False
    """Whether operands may stay in their own dtypes. Otherwise half precision is widened."""


class LookupKernels(NamedTuple):
    """Whole rows of a matrix. `serves` gets `(matrix, values or grad, ids)`."""

    gather: Callable[[CompressedRows, Tensor, Tensor], Tensor]
    """`(matrix, values, ids)` gives `matrix[ids]`."""
    scatter: Callable[[CompressedRows, Tensor, Tensor], Tensor]
    """`(matrix, grad, ids)` gives each entry's sum over the looked-up rows that hold it."""


class BlockKernels(NamedTuple):
    """Copies between the values and a block of dense rows. `serves` gets `(matrix, values)`."""

    expand: Callable[[CompressedRows, Tensor, int, Tensor], None]
    """`(matrix, values, first_row, block)` fills the block, zeros included."""
    collect: Callable[[CompressedRows, Tensor, int, Tensor], None]
    """`(matrix, values, first_row, block)` writes the block's entries to the values."""


LINEAR = Registry[LinearKernels]()
LOOKUP = Registry[LookupKernels]()
BLOCKS = Registry[BlockKernels]()
