"""Bitmaps: a byte for each eight columns, lowest bit first, with each row starting a new byte."""

import numpy as np
import torch
from torch import Tensor

from maskgrad._torch import is_transforming, may_skip_dispatcher


def row_bytes(columns: int) -> int:
    """The length of one row of a bitmap."""
    return (columns + 7) // 8


def pack_positions(positions: Tensor, rows: int, columns: int) -> Tensor:
    """The 1-D bitmap that has these flat positions set."""
    mask = positions.new_zeros(rows * columns, dtype=torch.uint8)
    mask = mask.index_fill_(0, positions.long(), 1).view(rows, columns)
    octets = torch.nn.functional.pad(mask, (0, -columns % 8)).view(-1, 8)
    return octets.mul_(_bit_values(mask.device)).sum(1, dtype=torch.uint8)


def unpack_mask(bitmap: Tensor, rows: int, columns: int) -> Tensor:
    """The bitmap as a boolean matrix."""
    if _can_use_numpy(bitmap):
        octets = bitmap.numpy().reshape(rows, row_bytes(columns))
        return torch.from_numpy(np.unpackbits(octets, 1, columns, "little").view(bool))
    mask = (bitmap[:, None] & _bit_values(bitmap.device)) != 0
    return mask.view(rows, 8 * row_bytes(columns))[:, :columns]


def unpack_positions(bitmap: Tensor, rows: int, columns: int, count: int) -> Tensor:
    """The flat positions of the `count` set bits. Given the count, the compiler can trace this."""
    mask = unpack_mask(bitmap, rows, columns).flatten()
    if _can_use_numpy(mask):
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    if mask.is_cpu or mask.is_cuda:
        return mask.nonzero_static(size=count).flatten()
    return mask.nonzero().flatten()


def count_by_row(bitmap: Tensor, rows: int, columns: int) -> Tensor:
    """The number of set bits in each row."""
    pairs = bitmap - (bitmap >> 1 & 0x55)
    nibbles = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return ((nibbles >> 4) + nibbles & 0x0F).view(rows, row_bytes(columns)).sum(1)


def _bit_values(device: torch.device) -> Tensor:
    return (2 ** torch.arange(8, device=device)).to(torch.uint8)


def _can_use_numpy(tensor: Tensor) -> bool:
    """Whether NumPy can read the tensor. It unpacks bits several times as fast as torch."""
    return tensor.is_cpu and may_skip_dispatcher(tensor) and not is_transforming()
