"""A linear layer that stores and computes only the connections it has."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from maskgrad import _torch, kernels
from maskgrad.core.computed import read_only, traced_as_leaf
from maskgrad.core.distributed import local, placed_like
from maskgrad.core.selection import gather
from maskgrad.errors import MaskError
from maskgrad.layer_types import register_layer
from maskgrad.layers.conversion import copy_bounds, kept_pattern, read_weight, write_weight
from maskgrad.layers.named_edges import NamedEdges
from maskgrad.layers.patterns import checked_shape, make_pattern

# These read the `weight` of their linear layers.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class SparseLinear(NamedEdges):
    """`nn.Linear` with its own wiring; time and memory are proportional to the connections.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        connections: A selection over `(out_features, in_features)`, such as a mask or
            `mg.at[outputs, inputs]`, or a SciPy or torch sparse matrix of that shape. A matrix
            gives the places of its non-zero elements, not their values. Repeats count once.
        bias: Whether to add a bias.

    Attributes:
        values: One weight for each connection, in row-major order.

    >>> import torch, maskgrad as mg
    >>> layer = mg.SparseLinear(4, 2, mg.at[[0, 0, 1], [0, 3, 2]])
    >>> layer.values.shape, layer(torch.ones(5, 4)).shape
    (torch.Size([3]), torch.Size([5, 2]))
    """

    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        connections: object,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = checked_shape(out_features=out_features, in_features=in_features)
        super().__init__(shape, make_pattern(connections, shape, "connections"), device, dtype)
        self._take_names(connections)
        self._has_weight = False
        _watch_parents()
        self.out_features, self.in_features = shape
        self.register_parameter(
            "bias", nn.Parameter(self.values.new_empty(self.out_features)) if bias else None
        )
        self.reset_parameters()

    def __setstate__(self, attributes: dict[str, object]) -> None:
        super().__setstate__(attributes)
        _watch_parents()

    @property
    def weight(self) -> Tensor:
        """The dense weight, read-only, once the layer is part of torch's encoder or attention.

        Elsewhere there is no such attribute, so that no `hasattr` builds a weight too large for
        memory. Use `dense_weight()`.
        """
        if not self._has_weight:
            raise AttributeError("weight")
        dense = self.dense_weight()
        if torch.compiler.is_compiling():
            return dense
        return read_only(dense, (self, "weight"), is_whole=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw as `nn.Linear` does, with each unit's own fan-in. A unit with none gets bias 0."""
        outputs, _ = self.pattern.coordinates()
        fan_in = outputs.bincount(minlength=self.out_features)
        bound = torch.where(fan_in > 0, fan_in.rsqrt(), 0)
        for parameter, scale in ((self.values, bound[outputs]), (self.bias, bound)):
            if parameter is not None:
                local(parameter.uniform_(-1, 1)).mul_(local(placed_like(scale, parameter)))

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy):
            return traced_as_leaf(self, [input], {})
        if input.is_nested and input.layout == torch.strided:
            # Torch's encoder turns a padded batch into such a tensor in inference.
            return torch.nested.as_nested_tensor([self.forward(rows) for rows in input.unbind()])
        self._check_replicas()
        values = self.values
        if input.dtype != values.dtype and not kernels.is_autocast(input):
            raise MaskError(
                f"input: has dtype {input.dtype}, expected the layer's {values.dtype}. Convert one "
                "of them with .to(), or use torch.autocast."
            )
        return kernels.linear(input, values, self.pattern, self.bias)

    @classmethod
    def from_dense(cls, linear: nn.Linear, keep: object = True) -> "SparseLinear":
        """A copy of the elements of `linear` that `keep` selects and that are not pruned.

        Frozen elements stay frozen, and the dtype, device and `requires_grad` are kept. The
        copy shares nothing, so a tied weight comes out untied.

        >>> import torch, maskgrad as mg
        >>> mg.SparseLinear.from_dense(torch.nn.Linear(3, 3), keep=torch.eye(3))
        SparseLinear(in_features=3, out_features=3, connections=3, bias=True)
        """
        if not isinstance(linear, nn.Linear):
            raise MaskError(f"linear: got a {type(linear).__name__}, expected a torch.nn.Linear.")
        weight, state = read_weight(linear, "weight")
        pattern = kept_pattern(weight, state, keep)
        # On the meta device, so that no random number is drawn.
        layer = cls(pattern.columns, pattern.rows, pattern, bias=False, device="meta")
        layer._take_names(keep)
        write_weight(layer, "values", weight, state, partial(gather, positions=pattern.positions))
        if linear.bias is not None:
            write_weight(layer, "bias", *read_weight(linear, "bias"))
        copy_bounds(linear, layer)
        return layer.train(linear.training)

    def to_dense(self, *, prune: bool = False) -> nn.Linear:
        """An `nn.Linear` with the same outputs and masks, and zeros for the absent connections.

        Those zeros train like any other weight, unless `prune=True` holds them.
        """
        # Built as 1 x 1 and resized, since `nn.Linear` warns about an empty weight.
        linear = nn.Linear(1, 1, bias=False, device="meta")
        linear.out_features, linear.in_features = self.dense_shape
        values, state = read_weight(self, "values")
        frozen, pruned = self.pattern.to_dense(state.frozen), self.pattern.to_dense(state.pruned)
        if prune:
            pruned = ~self.pattern.to_dense(~state.pruned)
        state = replace(state, frozen=frozen, pruned=pruned)
        write_weight(linear, "weight", self.pattern.to_dense(values), state)
        if self.bias is not None:
            write_weight(linear, "bias", *read_weight(self, "bias"))
        copy_bounds(self, linear)
        return linear.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"connections={len(self.pattern)}, bias={self.bias is not None}"
        )


@cache
def _watch_parents() -> None:
    register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(child, SparseLinear) and isinstance(parent, _READ_WEIGHTS):
        child._has_weight = True
        _torch.set_unfused(child, True)


register_layer(SparseLinear, "values", product="linear")
