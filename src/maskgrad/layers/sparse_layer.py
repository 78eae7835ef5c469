"""What the sparse layers share: a pattern, its values, and how both are saved and replaced."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.computed import (
    Derived,
    buffer_overrides,
    note_sharding,
    refuse_parametrizing,
    refuse_tensor_parallel,
    tool_attribute,
    transforms_of,
)
from maskgrad.core.distributed import check_replicas, whole
from maskgrad.core.masks import (
    adopt_copied,
    adopt_pattern,
    check_optimizer,
    checked_sources,
    install_global_hooks,
    rewire,
)
from maskgrad.core.selection import (
    ParamRef,
    Shape,
    SparseStorage,
    as_state_entry,
    param_refs,
    storages_of,
)
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers.patterns import make_pattern


class LayerStorage(SparseStorage):
    """The storage of a sparse layer, whose masks are shaped like its values. Pickles name it."""

    def take_copied(self, pattern: Pattern) -> None:
        adopt_copied(_values_ref(self.owners()[0][0]), pattern)

    def check_shape(self, saved: object, key: str = "dense_shape") -> None:
        """Raise if a checkpoint has another dense shape."""
        saved = tuple(saved.flatten().tolist()) if isinstance(saved, Tensor) else saved
        if saved != self.shape:
            raise MaskError(
                f"{key}: got {saved}, expected the layer's {self.shape}. Load the checkpoint into "
                "a layer of its own shape."
            )


def _values_ref(layer: nn.Module) -> ParamRef:
    for ref in param_refs(layer):
        if "values" in ref.aliases:
            return ref
    raise MaskError(
        "values: is computed from other parameters, which would not follow new connections. Call "
        "remove_weight_norm or its like first."
    )


class SparseLayer(nn.Module):
    """A 1-D parameter `values` that holds some elements of a dense weight, in row-major order.

    Its `SparseStorage` has the pattern, which enters the `state_dict` as copies named `positions`
    and `dense_shape`.
    """

    values: Tensor
    # `get_model_state_dict` expects each key of a `state_dict` to be an attribute.
    positions = Derived(lambda layer: storages_of(layer)["values"].pattern.positions)
    parametrizations = Derived(refuse_parametrizing)
    buffers, named_buffers = buffer_overrides(nn.Module).values()  # type: ignore[assignment]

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
        LayerStorage(dense_shape, pattern).attach(self, "values")
        # One of them compares the ranks' patterns when DDP wraps a model.
        install_global_hooks()

    def __setstate__(self, attributes: dict[str, object]) -> None:
        super().__setstate__(attributes)
        install_global_hooks()
        if "pattern" in attributes:
            self._upgrade_pickle()
        self._storage.attach(self, "values")

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        note_sharding(self, name, value)
        super().__setattr__(name, cast(Tensor, tool_attribute(self, name, value)))

    def _upgrade_pickle(self) -> None:
        """Version 0.1 kept in attributes what the storage has now."""
        storage = LayerStorage(self.__dict__.pop("dense_shape"), self.__dict__.pop("pattern"))
        storage.axis_names = self.__dict__.pop("_names", None)
        storage.attach(self, "values")

    @property
    def _storage(self) -> LayerStorage:
        return cast(LayerStorage, storages_of(self)["values"])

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
        return rewire(_values_ref(self), pattern, optimizer)

    def _check_replicas(self) -> None:
        values = _torch.own_parameters(self).get("values")
        if values is not None:
            check_replicas(values, type(self).__name__, [self.pattern.data])

    def _apply(self, *arguments: object, **keywords: object) -> nn.Module:
        super()._apply(*arguments, **keywords)
        self._storage.follow_move(self, "values")
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key, positions = prefix + "positions", self.pattern.positions
        destination[key] = as_state_entry(positions, key, self._storage.take_positions)
        key, shape = prefix + "dense_shape", torch.tensor(self.dense_shape, device="cpu")
        destination[key] = as_state_entry(shape, key, self._storage.check_shape)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: object
    ) -> None:
        missing_keys = cast(list[str], arguments[2])
        keys = (prefix + "positions", prefix + "dense_shape")
        missing_keys.extend(key for key in keys if key not in state_dict)
        # Torch hands each module a copy of the table, and reports what is left in it as unexpected.
        positions, shape = (state_dict.pop(key, None) for key in keys)
        if shape is not None:
            self._storage.check_shape(shape, keys[1])
        if positions is not None:
            pattern = Pattern(positions, self.pattern.shape, keys[0])
            if not pattern.equals(self.pattern):
                ref = _values_ref(self)
                sources = checked_sources(ref, pattern, keys[0])
                self._check_parameters_fit(state_dict, prefix)
                adopt_pattern(ref, pattern, sources)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _check_parameters_fit(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Torch would skip a parameter that does not fit, and leave it under the wrong pattern."""
        for name, parameter in _torch.own_parameters(self).items():
            saved = state_dict.get(prefix + name)
            if parameter is None or (saved is None and name == "bias"):
                continue
            if not isinstance(saved, Tensor) or saved.shape != parameter.shape:
                got = f"shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else repr(saved)
                raise MaskError(
                    f"{prefix}{name}: got {got} beside another pattern, expected a tensor of shape "
                    f"{tuple(parameter.shape)}. Load a pattern together with its own values."
                )


setattr(SparseLayer, _torch.DISTRIBUTED_FLAG, Derived(refuse_tensor_parallel))
