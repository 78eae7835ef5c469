"""Turns what a user passes as a layer's connections into a pattern."""

import math
import operator
import sys
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from maskgrad.core.selection import Index, Shape, at, selected_positions
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern

if TYPE_CHECKING:
    from scipy.sparse import sparray


def checked_shape(**sizes: int) -> Shape:
    """The named sizes as ints."""
    for name, size in sizes.items():
        try:
            is_valid = not isinstance(size, bool) and operator.index(size) >= 0
        except TypeError:
            is_valid = False
        if not is_valid:
            raise MaskError(f"{name}: got {size!r}, expected an int that is not negative.")
    shape = tuple(map(operator.index, sizes.values()))
    if math.prod(shape) >= 2**63:
        raise MaskError(
            f"{' x '.join(sizes)}: got {shape}, expected fewer than 2**63 elements, so that each "
            "has an int64 position. Split the layer."
        )
    return shape


def make_pattern(selection: object, shape: Shape, name: str) -> Pattern:
    """The pattern of a selection or sparse matrix over `shape`, with all later axes as columns."""
    matrix_shape = (shape[0], math.prod(shape[1:]))
    if isinstance(selection, Pattern):
        _check_matrix_shape(selection.shape, matrix_shape, name)
        return Pattern(selection.positions, matrix_shape, name)
    # If SciPy has not been imported, this is no SciPy matrix.
    scipy_sparse = sys.modules.get("scipy.sparse")
    if scipy_sparse is not None and scipy_sparse.issparse(selection):
        matrix = cast("sparray", selection)
        _check_matrix_shape(matrix.shape, shape, name)
        selection = _scipy_index(matrix)
    elif isinstance(selection, Tensor) and selection.layout != torch.strided:
        _check_matrix_shape(tuple(selection.shape), shape, name)
        selection = _torch_index(selection)
    return Pattern(selected_positions(selection, shape, name), matrix_shape, name)


def _check_matrix_shape(given: Shape, shape: Shape, name: str) -> None:
    if given != shape:
        remedy = "Transpose it" if given[::-1] == shape else "Give it that shape"
        raise MaskError(
            f"{name}: got a sparse matrix of shape {given}, expected {shape}. {remedy}: a layer's "
            "weight is (outputs, inputs)."
        )


def _scipy_index(matrix: "sparray") -> Index:
    matrix = matrix.tocoo(copy=True)
    matrix.sum_duplicates()
    axes = getattr(matrix, "coords", None) or (matrix.row, matrix.col)
    return at[tuple(axis[matrix.data != 0].astype(np.int64) for axis in axes)]


def _torch_index(matrix: Tensor) -> Index:
    matrix = matrix.detach().to_sparse_coo().coalesce()
    # A hybrid tensor's values have dense axes of their own.
    entry, *dense_axes = (matrix.values() != 0).nonzero().unbind(1)
    return at[(*matrix.indices()[:, entry], *dense_axes)]
