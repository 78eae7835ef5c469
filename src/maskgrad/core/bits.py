"""Exact masking by bitwise operations on a tensor's integer view.

A *sieve* is an int8 tensor that is -1 (all bits set) where values pass and 0 where they do not.
On the CPU, `&` with one is several times faster than `torch.where`, and as safe with NaN.
"""

import torch
from torch import Tensor

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sieve_without(mask: Tensor, like: Tensor) -> Tensor:
    """A sieve that stops the True elements of `mask`, in the memory order of `like`."""
    sieve = torch.empty_like(like, dtype=torch.int8, device=mask.device)
    return sieve.copy_(mask).sub_(1)


def sifted(tensor: Tensor, sieve: Tensor) -> Tensor:
    """A copy of `tensor` that is zero where the sieve is."""
    if tensor.is_conj():
        return sifted(tensor.conj(), sieve).conj()
    bits, sieve = _aligned(tensor.resolve_neg(), sieve)
    # Widening the sieve into the result saves the temporary that a mixed-type `&` makes.
    result = sieve.to(bits.dtype, copy=True).bitwise_and_(bits)
    if tensor.dtype == torch.complex128:
        return torch.view_as_complex(result.contiguous().view(torch.float64))
    return result.view(tensor.dtype)


def sift_(tensor: Tensor, sieve: Tensor) -> None:
    bits, sieve = _aligned(tensor, sieve)
    bits.bitwise_and_(sieve)


def any_stopped(tensor: Tensor, sieve: Tensor) -> bool:
    """Whether any bit is set where the sieve stops. A negative zero counts."""
    bits, _ = _aligned(sifted(tensor, ~sieve), sieve)
    # Several times faster than `any`.
    return bits.numel() > 0 and any(torch.aminmax(bits))


def put_back_(tensor: Tensor, stopped: Tensor, sieve: Tensor) -> None:
    """Where the sieve stops, give `tensor` the bits of `stopped`, which is zero elsewhere."""
    bits, aligned = _aligned(tensor, sieve)
    bits.bitwise_and_(aligned).bitwise_or_(_aligned(stopped, sieve)[0])


def _aligned(tensor: Tensor, sieve: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.is_conj():
        # The stored bits serve as well: zero stays zero, and `stopped` is made from them too.
        tensor = tensor.conj()
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
        sieve = sieve.unsqueeze(-1).expand(tensor.shape)
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()]), sieve
