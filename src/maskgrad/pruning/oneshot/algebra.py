"""The dense linear algebra that takes most of the time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskgrad import _torch

_LEAST_ONEDNN_WORK = 2**22
_STRIP = 512


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. It uses oneDNN, since torch's default, MKL, is slow on some CPUs."""
    is_large = left.numel() * len(right) >= _LEAST_ONEDNN_WORK
    if is_large and left.is_cpu and left.dtype == torch.float32 and _torch.has_onednn_linear():
        return _torch.onednn_linear(left.contiguous(), right.contiguous(), None)
    return left @ right.T


def upper_gram(rows: Tensor) -> Tensor:
    """`rows.mT @ rows` for a stack of matrices, computed only on and above the diagonal."""
    if len(rows) > 1:
        return rows.mT @ rows
    columns = rows[0].T.contiguous()
    gram = columns.new_zeros(len(columns), len(columns))
    for start in range(0, len(columns), _STRIP):
        strip = slice(start, start + _STRIP)
        gram[strip, start:] = times_transposed(columns[strip], columns[start:])
    return gram[None]


def mirrored(upper: Tensor) -> Tensor:
    """The symmetric matrix that has this upper triangle."""
    return upper.triu().add_(upper.triu(1).T)


def flushed(matrix: Tensor) -> Tensor:
    """Zero what is negligible beside 1: its products would be denormal, which CPUs do slowly."""
    return F.hardshrink(matrix, 1e-15)


def are_same(first: Tensor, second: Tensor) -> bool:
    """Whether both have the same device, dtype and values."""
    return (first.device, first.dtype) == (second.device, second.dtype) and first.equal(second)
