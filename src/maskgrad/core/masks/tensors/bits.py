"""Exact masking by bitwise operations on a tensor's integer view.

*Keep bits* are an int8 tensor that is -1 (all bits set) where an element is kept and 0 where it is
dropped. On the CPU, `&` with them is several times faster than `torch.where`, and as safe with NaN.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from maskgrad import _torch

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# On the CPU, `&` first widens the keep bits into a temporary. A small one stays in the cache and in
# the allocator's pool; one the size of a large weight costs more in page faults than all the rest.
_PIECE_ELEMENTS = 1 << 19


def keep_bits_without(mask: Tensor, like: Tensor) -> Tensor:
    """Keep bits that drop the True elements of `mask`, in the memory order of `like`."""
    keep = torch.empty_like(like, dtype=torch.int8, device=mask.device)
    return keep.copy_(mask).sub_(1)


def is_empty(mask: Tensor) -> bool:
    """Many times faster than `any`, above all on the expanded False of an unmasked parameter."""
    distinct = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    return not distinct.count_nonzero()


def zero_dropped(tensor: Tensor, keep: Tensor) -> Tensor:
    """A copy of `tensor` with zeros at the dropped elements."""
    result = torch.empty_like(keep, dtype=tensor.dtype).copy_(tensor)
    zero_dropped_(result, keep)
    return result


def zero_dropped_(tensor: Tensor, keep: Tensor) -> None:
    """Set the dropped elements to zero, in place."""
    for bits, kept in _pieces(tensor, keep):
        bits.bitwise_and_(kept)


def any_dropped(tensor: Tensor, keep: Tensor) -> bool:
    """Whether any bit is set in a dropped element. A negative zero counts."""
    for bits, kept in _pieces(tensor, keep):
        # Several times faster than `any`.
        if any((~kept).to(bits.dtype).bitwise_and_(bits).aminmax()):
            return True
    return False


def save_dropped(tensor: Tensor, keep: Tensor) -> list[Tensor | None]:
    """The dropped elements, with zeros between; None for pieces of `tensor` that have none."""
    return [
        None if bits.is_cpu and kept.max() < 0 else torch.addcmul(bits, bits, kept)
        for bits, kept in _pieces(tensor, keep)
    ]


def restore_dropped_(tensor: Tensor, keep: Tensor, saved: list[Tensor | None]) -> None:
    """Give the dropped elements the bits that `save_dropped` took from them."""
    for (bits, kept), earlier in zip(_pieces(tensor, keep), saved, strict=True):
        if earlier is not None:
            # One operation, so that neither Ctrl-C nor another thread meets half a result.
            torch.addcmul(earlier, bits, kept, value=-1, out=bits)


def count_dropped(tensor: Tensor, keep: Tensor) -> int:
    """How many of the dropped elements are not zero."""
    return int((zero_dropped(tensor, ~keep) != 0).sum())


def gradient_without_dropped(gradient: Tensor, keep: Tensor) -> Tensor:
    """Like `zero_dropped`, for whatever autograd may pass: sparse, differentiable or batched."""
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        indices = gradient.indices()
        values = gradient_without_dropped(gradient.values(), keep[tuple(indices)])
        return torch.sparse_coo_tensor(
            indices, values, gradient.shape, is_coalesced=True, check_invariants=False
        )
    if torch.is_grad_enabled() or type(gradient) is not Tensor or _torch.is_batched(gradient):
        return torch.where(keep != 0, gradient, 0)
    return zero_dropped(gradient, keep)


def _pieces(tensor: Tensor, keep: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching slices of the tensor's integer view and of the keep bits."""
    if tensor.is_conj():
        # The stored bits serve as well, since the conjugate of zero is zero.
        tensor = tensor.conj()
    if tensor.dtype == torch.complex128:
        for part in torch.view_as_real(tensor).unbind(-1):
            yield from _pieces(part, keep)
        return
    bits = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
    if bits.is_cpu and bits.numel() > _PIECE_ELEMENTS and keep.shape == bits.shape:
        axis = max(range(keep.ndim), key=lambda axis: (keep.shape[axis] > 1, keep.stride(axis)))
        count = -(-bits.numel() // _PIECE_ELEMENTS)
        yield from zip(bits.chunk(count, axis), keep.chunk(count, axis), strict=True)
    elif bits.numel():
        yield bits, keep
