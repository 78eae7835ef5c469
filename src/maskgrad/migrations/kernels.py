"""Pickled functions of earlier releases, and operators that only their exported programs call."""

import torch
from torch import Tensor

from maskgrad.migrations.unpickling import Upgrade

MOVED = {
    "kernels.backend:use_backend": "kernels:use_backend",
    "kernels.patched:patch_": "kernels:patch_",
    "kernels.patched:patched_product": "kernels:patched_product",
    "kernels.patched_convolutions:patched_convolution": "kernels:patched_convolution",
    "kernels.rows:lookup": "kernels:lookup",
}
UPGRADES: dict[str, Upgrade] = {}


# The operators of release 0.1 count the entries by the length of `positions`. Today's take the
# count as an argument, since a bitmap's length does not give it.
def linear_backward(
    grad: Tensor,
    x: Tensor | None,
    values: Tensor | None,
    positions: Tensor,
    rows: int,
    columns: int,
) -> tuple[Tensor, Tensor]:
    """Call `linear_gradients`, and return both gradients in at least float32."""
    pattern = (positions, rows, columns, positions.shape[0])
    grad_x, grad_values = torch.ops.maskgrad.linear_gradients(grad, x, values, *pattern)
    return grad_x.to(grad_values.dtype), grad_values


def scatter_rows(grad: Tensor, ids: Tensor, positions: Tensor, rows: int, columns: int) -> Tensor:
    """Call `sum_rows`."""
    return torch.ops.maskgrad.sum_rows(grad, ids, positions, rows, columns, positions.shape[0])


_LIBRARY = torch.library.Library("maskgrad", "FRAGMENT")
for _operator in (linear_backward, scatter_rows):
    _LIBRARY.define(_operator.__name__ + torch.library.infer_schema(_operator, mutates_args=()))
    _LIBRARY.impl(_operator.__name__, _operator, "CompositeImplicitAutograd")
