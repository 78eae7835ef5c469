"""The names of a sparse linear layer's inputs and outputs, and its edges by those names."""

import itertools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from maskgrad.connections import Axis, Connections, Name, as_array, keys_of, names_of, show
from maskgrad.core.computed import Derived
from maskgrad.core.selection import PositionSelection, as_state_entry
from maskgrad.errors import MaskError
from maskgrad.layers.conversion import read_weight
from maskgrad.layers.sparse_layer import SparseLayer

if TYPE_CHECKING:
    from typing_extensions import Self

_AXES = ("outputs", "inputs")
_KEY = "names"

Names = tuple[Name, ...] | None


class NamedEdges(SparseLayer):
    """The part of `SparseLinear` that knows names.

    They enter the `state_dict` as JSON in a uint8 tensor under `names`, which safetensors and
    `torch.load(weights_only=True)` both accept.
    """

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

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (names := self._encoded_names()) is not None:
            destination[prefix + _KEY] = as_state_entry(names, prefix + _KEY, self._check_copied)

    def _encoded_names(self) -> Tensor | None:
        if self._names == (None, None):
            return None
        text = json.dumps(dict(zip(_AXES, self._names, strict=True)), separators=(",", ":"))
        return torch.from_numpy(np.array(bytearray(text, "ascii")))

    def _check_copied(self, saved: Tensor) -> None:
        self.check_saved_names(saved, _KEY)

    # `get_model_state_dict` expects each key of a `state_dict` to be an attribute.
    names = Derived(lambda layer: cast(NamedEdges, layer)._encoded_names())

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: object
    ) -> None:
        key, names = prefix + _KEY, self._names
        if key in state_dict:
            names = self.check_saved_names(state_dict.pop(key), key)
        elif names != (None, None):
            cast(list[str], arguments[2]).append(key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._storage.axis_names = names

    def check_saved_names(self, saved: Tensor, key: str) -> tuple[Names, ...]:
        """Raise if a checkpoint has other names. Returns the layer's, with any it would gain."""
        merged = []
        for axis, size, own, theirs in zip(
            _AXES, self.dense_shape, self._names, _decode(saved, key), strict=True
        ):
            if theirs is not None and own is not None:
                _check_same_names(theirs, own, axis, key)
            elif theirs is not None and len(theirs) != size:
                raise MaskError(
                    f"{key}: got {len(theirs):,} {axis}, expected the layer's {size:,}. Load the "
                    "checkpoint into a layer of its own shape."
                )
            merged.append(theirs if own is None else own)
        return tuple(merged)


def _decode(saved: Tensor, key: str) -> list[Names]:
    try:
        # Code that casts or averages a whole state_dict leaves the bytes as floats.
        table = json.loads(saved.detach().cpu().float().round().to(torch.uint8).numpy().tobytes())
        return [None if table[axis] is None else names_of(table[axis], axis) for axis in _AXES]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        raise MaskError(
            f"{key}: got {show(saved)}, expected the names that a SparseLinear saves. The "
            "checkpoint is damaged; to load it unchecked, remove that key and pass strict=False."
        ) from None


def _check_same_names(theirs: tuple[Name, ...], own: tuple[Name, ...], axis: str, key: str) -> None:
    pairs = itertools.zip_longest(keys_of(theirs), keys_of(own))
    for position, (saved, expected) in enumerate(pairs):
        if saved != expected:
            reordered = set(keys_of(theirs)) == set(keys_of(own))
            raise MaskError(
                f"{key}: the checkpoint has {'the same' if reordered else 'other'} {axis}"
                f"{' in another order' * reordered}: got {show(saved)} at position {position} of "
                f"{len(theirs):,}, expected the layer's {show(expected)} of {len(own):,}. Build "
                "the layer from connections aligned as they were for the checkpoint, and order the "
                "data by layer.input_names."
            )
