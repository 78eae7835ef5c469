"""What the sparse layers share: a parameter `values`, and the sparse weight that places them."""

from collections.abc import Callable
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.computed import transforms_of
from maskgrad.core.distributed import check_replicas, whole
from maskgrad.core.masks import check_optimizer, rewire
from maskgrad.core.selection import Shape
from maskgrad.core.sparse import SparseModule, storages_of
from maskgrad.core.state import install_global_hooks
from maskgrad.errors import MaskError
from maskgrad.interop import ToolSupport, install_tool_hooks
from maskgrad.kernels import Pattern
from maskgrad.layers.patterns import make_pattern
from maskgrad.layers.sparse_weight import SparseWeight

Attributes = dict[str, object]


class SparseLayer(SparseModule, ToolSupport):
    """A 1-D parameter `values` that holds some elements of a dense weight, in row-major order.

    Its `SparseWeight` has the pattern, which enters the `state_dict` as copies named `positions`
    and `dense_shape`.
    """

    values: Tensor
    pickle_upgrades: ClassVar[list[Callable[[Attributes], Attributes]]] = []
    """Functions that `migrations` adds, which convert the attributes of an older pickle."""

    def __init__(
        self,
        dense_shape: Shape,
        pattern: Pattern,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise MaskError(f"dtype: got {dtype}, expected a floating or complex one.")
        self.values = nn.Parameter(torch.empty(len(pattern), device=device, dtype=dtype))
        self._attach(SparseWeight(dense_shape, pattern))

    def __setstate__(self, attributes: Attributes) -> None:
        for upgrade in self.pickle_upgrades:
            attributes = upgrade(attributes)
        super().__setstate__(attributes)
        self._attach(self._storage)

    def _attach(self, weight: SparseWeight) -> None:
        weight.attach(self, "values")
        # One of these compares the ranks' patterns when DDP wraps a model.
        install_global_hooks()
        install_tool_hooks()

    @property
    def _storage(self) -> SparseWeight:
        return cast(SparseWeight, storages_of(self)["values"])

    @property
    def pattern(self) -> Pattern:
        """Which elements the layer stores, with all axes after the first as columns."""
        return self._storage.pattern_in(self, "values")

    @property
    def dense_shape(self) -> Shape:
        """The shape of the dense weight."""
        return self._storage.shape

    @property
    def density(self) -> float:
        """The fraction of the dense weight's elements that the layer stores."""
        return len(self.pattern) / max(self.pattern.rows * self.pattern.columns, 1)

    def indices(self) -> tuple[Tensor, ...]:
        """The index of each value in the dense weight, as one CPU tensor per axis."""
        rest, axes = self.pattern.positions, []
        for size in reversed(self.dense_shape):
            axes.append(rest % size)
            rest = rest // size
        return tuple(reversed(axes))

    def dense_weight(self) -> Tensor:
        """A new, differentiable tensor of the dense shape, with zeros where nothing is stored."""
        return self.pattern.to_dense(whole(self.values)).view(self.dense_shape)

    def rewire(self, connections: object, optimizer: Optimizer | None = None) -> Tensor:
        """Replace the pattern in place by one with as many connections.

        A connection that stays keeps its value, gradient, masks and state in `optimizer`. A new
        one starts at zero. Returns each connection's earlier place in `values`, or -1 if it is new.

        >>> import torch, maskgrad as mg
        >>> layer = mg.SparseLinear(3, 2, mg.at[[0, 1], [2, 0]])
        >>> layer.rewire(mg.at[[1, 1], [0, 2]])
        tensor([ 1, -1])
        """
        check_optimizer(optimizer)
        if "values" in transforms_of(self):
            raise MaskError(
                "values: is gated or packed, and that would not follow its connections. Call "
                "mg.remove_gates or mg.unpack before rewiring."
            )
        pattern = make_pattern(connections, self.dense_shape, "connections")
        return rewire(self._storage.values_ref(), pattern, optimizer)

    def _check_replicas(self) -> None:
        values = _torch.own_parameters(self).get("values")
        if values is not None:
            check_replicas(values, type(self).__name__, [self.pattern.data])
