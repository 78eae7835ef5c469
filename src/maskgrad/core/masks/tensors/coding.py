"""Writing a set of elements in few bytes: a bit for every element, or the gaps between members.

In a list of gaps, a number skips that many elements and marks the next one. The largest number of
its type only skips, so a rare long gap does not force a wide type on the whole list.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from maskgrad.core.selection import Shape
from maskgrad.errors import MaskError

CODINGS = ("bits", "gaps", "complement")
_PIECE_ELEMENTS = 1 << 18
_GAP_TYPES: dict[torch.dtype, type[np.integer]] = {
    torch.uint8: np.uint8,
    torch.uint16: np.uint16,
    torch.uint32: np.uint32,
    torch.int64: np.int64,
}


def encode_mask(mask: Tensor) -> tuple[str, Tensor]:
    """The shortest coding of a bool tensor, and its code."""
    flat = mask.cpu().flatten().numpy()
    count = np.count_nonzero(flat)
    bit_bytes = _bytes_for_bits(flat.size)
    if min(count, flat.size - count) < bit_bytes:
        is_dense = 2 * count > flat.size
        gaps = _gaps(
            lambda: (
                start + np.flatnonzero(flat[start : start + _PIECE_ELEMENTS] != is_dense)
                for start in range(0, flat.size, _PIECE_ELEMENTS)
            )
        )
        if gaps.nbytes < bit_bytes:
            return "complement" if is_dense else "gaps", gaps
    return "bits", torch.from_numpy(np.packbits(flat, bitorder="little"))


def encode_positions(positions: Tensor, size: int) -> tuple[str, Tensor]:
    """The same for sorted flat positions. It needs memory for them, and not for `size`."""
    gaps = encode_gaps(positions)
    if gaps.nbytes < _bytes_for_bits(size):
        return "gaps", gaps
    flat = np.zeros(size, dtype=bool)
    flat[positions.numpy()] = True
    return "bits", torch.from_numpy(np.packbits(flat, bitorder="little"))


def encode_gaps(positions: Tensor) -> Tensor:
    """Sorted flat positions in the coding "gaps"."""
    return _gaps(lambda: [positions.numpy()])


def decode_mask(coding: str, code: Tensor, shape: Shape, name: str) -> Tensor:
    """Undo `encode_mask`. `name` is for errors."""
    size = math.prod(shape)
    if coding == "bits":
        flat = _unpacked(code, size, name)
    else:
        flat = np.full(size, coding == "complement")
        flat[_marked(code, size, name)] = coding != "complement"
    return torch.from_numpy(flat).view(shape)


def decode_positions(coding: str, code: Tensor, size: int, name: str) -> Tensor:
    """Undo `encode_positions`. `name` is for errors."""
    if coding == "bits":
        return torch.from_numpy(np.flatnonzero(_unpacked(code, size, name)))
    return torch.from_numpy(_marked(code, size, name))


def _bytes_for_bits(size: int) -> int:
    return (size + 7) // 8


def _gaps(positions: Callable[[], Iterable[np.ndarray]]) -> Tensor:
    """`positions()` come in pieces, since all of them take many times the memory of their code."""

    def pieces() -> Iterator[np.ndarray]:
        last = -1
        for piece in filter(len, positions()):
            yield np.diff(piece, prepend=last) - 1
            last = piece[-1]

    lengths = dict.fromkeys(_GAP_TYPES.values(), 0)
    for gaps in pieces():
        for kind in lengths:
            lengths[kind] += len(gaps) + int((gaps // np.iinfo(kind).max).sum())
    kind = min(lengths, key=lambda kind: lengths[kind] * np.dtype(kind).itemsize)
    skip, end = np.iinfo(kind).max, -1
    code = np.full(lengths[kind], skip, dtype=kind)
    for gaps in pieces():
        ends = end + np.cumsum(gaps // skip + 1)
        code[ends], end = gaps % skip, ends[-1]
    return torch.from_numpy(code)


def _unpacked(code: Tensor, size: int, name: str) -> np.ndarray:
    if code.dtype != torch.uint8 or code.shape != (_bytes_for_bits(size),):
        raise MaskError(
            f"{name}: got {code.dtype} of shape {tuple(code.shape)}, expected the "
            f"{_bytes_for_bits(size):,} bytes that hold {size:,} bits. Use an undamaged file."
        )
    return np.unpackbits(code.numpy(), count=size, bitorder="little").view(bool)


def _marked(code: Tensor, size: int, name: str) -> np.ndarray:
    if code.dtype in _GAP_TYPES and code.ndim == 1:
        numbers = code.numpy()
        marks = numbers != np.iinfo(numbers.dtype).max
        ends = np.cumsum(numbers.astype(np.int64) + marks)
        # Every step moves forward, unless a gap is negative or the sum has overflowed.
        starts = np.concatenate([[0], ends])[:-1]
        if ((starts < ends) & (ends <= size)).all():
            return ends[marks] - 1
    raise MaskError(
        f"{name}: got {code.dtype} of shape {tuple(code.shape)}, expected a list of gaps that "
        f"stays within {size:,} elements. Use an undamaged file."
    )
