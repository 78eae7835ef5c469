"""The names of a sparse linear layer's inputs and outputs, and its edges by those names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from maskgrad.connections import Axis, Connections, Name, as_array, show
from maskgrad.core.selection import PositionSelection
from maskgrad.errors import MaskError
from maskgrad.layers.conversion import read_weight
from maskgrad.layers.saved_names import Names, merge_names
from maskgrad.layers.sparse_layer import SparseLayer

if TYPE_CHECKING:
    from typing_extensions import Self


class NamedEdges(SparseLayer):
    """The part of `SparseLinear` that knows names."""

    @property
    def _names(self) -> tuple[Names, ...]:
        return cast(tuple[Names, ...], self._storage.axis_names or (None, None))

    @classmethod
    def from_connections(
        cls,
        connections: Connections,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Self":
        """A layer with the shape and names of `connections`, and their values as its weights.

        Without values, the weights are drawn as usual.

        >>> import maskgrad as mg
        >>> c = mg.Connections(inputs=["b", "a"], outputs=["x", "x"], values=[2.0, -1.0])
        >>> layer = mg.SparseLinear.from_connections(c)
        >>> {column: cells.tolist() for column, cells in layer.edges().items()}
        {'input': ['a', 'b'], 'output': ['x', 'x'], 'weight': [-1.0, 2.0]}
        """
        if not isinstance(connections, Connections):
            raise MaskError(
                f"connections: got a {type(connections).__name__}, expected mg.Connections. See "
                "Connections.read, Connections.from_dataframe and Connections.from_networkx."
            )
        outputs, inputs = shape = connections.shape
        construct: Callable[..., Self] = cls
        layer = construct(inputs, outputs, connections, bias, device=device, dtype=dtype)
        if (values := connections.values) is not None:
            weights = values.to(layer.values.dtype)
            if not weights.isfinite().all():
                raise MaskError(
                    f"connections: got the value {values[~weights.isfinite()][0].item():g}, "
                    f"expected values that fit {weights.dtype}. Scale them, or pass a wider dtype=."
                )
            with torch.no_grad():
                layer.values.copy_(weights[connections.positions(shape, "connections").argsort()])
        return layer

    @property
    def input_names(self) -> list[Name] | None:
        """The name of each input, in the order the layer expects them, or None."""
        return None if self._names[1] is None else list(self._names[1])

    @property
    def output_names(self) -> list[Name] | None:
        """The name of each output, or None."""
        return None if self._names[0] is None else list(self._names[0])

    def edges(self) -> dict[str, np.ndarray]:
        """The columns `input`, `output` and `weight` in the order of `values`, ready for pandas.

        They are copies. An axis without names gives positions.
        """
        outputs, inputs = (
            Axis(ids.numpy(), names).labels()
            for ids, names in zip(self.indices(), self._names, strict=True)
        )
        weights, _ = read_weight(self, "values")
        return {"input": inputs, "output": outputs, "weight": as_array(weights)}

    def edge(self, input: Name, output: Name) -> Connections:
        """A selection of one edge, which the layer must have.

        >>> import maskgrad as mg
        >>> c = mg.Connections(inputs=["a", "b"], outputs=["x", "x"])
        >>> layer = mg.SparseLinear.from_connections(c)
        >>> layer = mg.freeze(layer, where=layer.edge("b", "x"), value=0.5)
        >>> mg.trainable(layer.values).tolist(), layer.values[1].item()
        ([True, False], 0.5)
        """
        # On a named axis a number is a name too, as it is in `edges()`.
        output, input = (
            label if names is None else str(label)
            for label, names in zip((output, input), self._names, strict=True)
        )
        edge = Connections(inputs=[input], outputs=[output]).aligned_to(self._names, "edge")
        if not torch.isin(edge.positions(self.dense_shape, "edge"), self.pattern.positions).all():
            raise MaskError(
                f"edge: got {show(input)} -> {show(output)}, expected an edge that the layer has. "
                "The input comes first; layer.edges() lists them all."
            )
        return edge

    def rewire(self, connections: object, optimizer: Optimizer | None = None) -> Tensor:
        """As for any sparse layer, with named connections matched to the layer's names."""
        if isinstance(connections, PositionSelection):
            connections = connections.aligned_to(self._names, "connections")
        return super().rewire(connections, optimizer)

    def _take_names(self, selection: object) -> None:
        """Keep the names, if any, of the selection that the layer was built from."""
        if isinstance(selection, Connections):
            both = (selection.output_names, selection.input_names)
            self._storage.axis_names = tuple(
                None if names is None else tuple(names) for names in both
            )

    def check_saved_names(self, saved: Tensor, key: str) -> tuple[Names, ...]:
        """Raise if a checkpoint has other names. Returns the layer's, with any it would gain."""
        return merge_names(self._storage.axis_names, saved, self.dense_shape, key)
