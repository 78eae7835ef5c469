"""Exact masking by bitwise operations on a tensor's integer view.

A *sieve* is an int8 tensor that is -1 (all bits set) where values pass and 0 where they do not.
On the CPU, `&` with one is several times faster than `torch.where`, and as safe with NaN.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# On the CPU, `&` first widens the sieve into a temporary. A small one stays in the cache and in
# the allocator's pool; one the size of a large weight costs more in page faults than all the rest.
_PIECE_ELEMENTS = 1 << 19


def sieve_without(mask: Tensor, like: Tensor) -> Tensor:
    """A sieve that stops the True elements of `mask`, in the memory order of `like`."""
    sieve = torch.empty_like(like, dtype=torch.int8, device=mask.device)
    return sieve.copy_(mask).sub_(1)


def is_empty(mask: Tensor) -> bool:
    """Many times faster than `any`, above all on the expanded False of an unmasked parameter."""
    distinct = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    return not distinct.count_nonzero()


def sifted(tensor: Tensor, sieve: Tensor) -> Tensor:
    """A copy of `tensor` that is zero where the sieve is."""
    result = torch.empty_like(sieve, dtype=tensor.dtype).copy_(tensor)
    sift_(result, sieve)
    return result


def sift_(tensor: Tensor, sieve: Tensor) -> None:
    for bits, passing in _pieces(tensor, sieve):
        bits.bitwise_and_(passing)


def any_stopped(tensor: Tensor, sieve: Tensor) -> bool:
    """Whether any bit is set where the sieve stops. A negative zero counts."""
    for bits, passing in _pieces(tensor, sieve):
        # Several times faster than `any`.
        if any((~passing).to(bits.dtype).bitwise_and_(bits).aminmax()):
            return True
    return False


def save_stopped(tensor: Tensor, sieve: Tensor) -> list[Tensor | None]:
    """Copies of those pieces of `tensor` in which the sieve stops anything."""
    return [
        None if bits.is_cpu and passing.max() < 0 else bits.clone()
        for bits, passing in _pieces(tensor, sieve)
    ]


def put_back_(tensor: Tensor, sieve: Tensor, saved: list[Tensor | None]) -> None:
    """Where the sieve stops, give `tensor` the bits that `save_stopped` took from it."""
    for (bits, passing), earlier in zip(_pieces(tensor, sieve), saved, strict=True):
        if earlier is not None:
            bits.bitwise_xor_(earlier).bitwise_and_(passing).bitwise_xor_(earlier)


def _pieces(tensor: Tensor, sieve: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching slices of the tensor's integer view and of the sieve."""
    if tensor.is_conj():
        # The stored bits serve as well, since the conjugate of zero is zero.
        tensor = tensor.conj()
    if tensor.dtype == torch.complex128:
        for part in torch.view_as_real(tensor).unbind(-1):
            yield from _pieces(part, sieve)
        return
    bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
    if bits.is_cpu and bits.numel() > _PIECE_ELEMENTS and sieve.shape == bits.shape:
        axis = max(range(sieve.ndim), key=lambda axis: (sieve.shape[axis] > 1, sieve.stride(axis)))
        count = -(-bits.numel() // _PIECE_ELEMENTS)
        yield from zip(bits.chunk(count, axis), sieve.chunk(count, axis), strict=True)
    elif bits.numel():
        yield bits, sieve
