"""`stop_grad`: `detach` for single elements."""

from typing import Any

import torch
from torch import Tensor

from maskgrad.errors import MaskError
from maskgrad.losses.masks import fits, read_mask


def stop_grad(y: Tensor, where: Any) -> Tensor:
    """The values of `y`, with no gradient through the selected elements, not even a NaN.

    Args:
        y: Any tensor, usually a computed one.
        where: A mask that broadcasts to `y`.

    >>> import torch, maskgrad as mg
    >>> x = torch.tensor([4.0, 0.0], requires_grad=True)
    >>> mg.stop_grad(x, where=x == 0).sqrt().sum().backward()
    >>> x.grad
    tensor([0.2500, 0.0000])
    """
    if not isinstance(y, Tensor):
        raise MaskError(
            f"stop_grad got a {type(y).__name__}; expected a tensor. To hold parameters of a "
            "module still, use maskgrad.freeze."
        )
    mask = read_mask("where", where).to(y.device)
    if not fits(mask.shape, y.shape[max(y.ndim - mask.ndim, 0) :]):
        raise MaskError(
            f"where= has shape {tuple(mask.shape)}; expected one that broadcasts to the tensor's "
            f"{tuple(y.shape)}. Add axes of size 1, as in where[:, None]."
        )
    return torch.where(mask, y.detach(), y)
