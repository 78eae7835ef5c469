"""`stop_grad`: `detach` for single elements."""

import torch
from torch import Tensor

from maskgrad.core.selection import Selection, broadcast, selected_mask
from maskgrad.errors import MaskError
from maskgrad.losses.masks import read_mask


def stop_grad(y: Tensor, where: Selection) -> Tensor:
    """The values of `y`, with no gradient through the selected elements, not even a NaN.

    Args:
        y: Any tensor, usually a computed one.
        where: A mask that broadcasts to `y`, an index such as `mg.at[:, 0]`, or a function of `y`
            that returns one.

    >>> import torch, maskgrad as mg
    >>> x = torch.tensor([4.0, 0.0], requires_grad=True)
    >>> mg.stop_grad(x, where=x == 0).sqrt().sum().backward()
    >>> x.grad
    tensor([0.2500, 0.0000])
    """
    if not isinstance(y, Tensor):
        raise MaskError(
            f"stop_grad got a {type(y).__name__}; expected a tensor. To hold parameters of a "
            "module still, use mg.freeze."
        )
    if callable(where):
        where = where(y.detach())
    if isinstance(where, (Tensor, list)):
        # Not as any other selection, whose check of the values would wait for the device.
        mask = broadcast(read_mask("where", where), y.shape, "stop_grad", "mask")
    else:
        mask = selected_mask(where, y.shape, "stop_grad")
    return torch.where(mask.to(y.device), y.detach(), y)
