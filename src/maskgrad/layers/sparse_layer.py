"""What the sparse layers share: a pattern, its values, and how both are saved and replaced."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.computed import transforms_of
from maskgrad.core.distributed import check_replicas
from maskgrad.core.masks import (
    adopt_pattern,
    check_optimizer,
    checked_sources,
    install_global_hooks,
    rewire,
)
from maskgrad.core.selection import ParamRef, Shape, SparseStorage, param_refs, storages_of
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers.patterns import make_pattern


class SparseLayer(nn.Module):
    """A 1-D parameter `values` that holds some elements of a dense weight, in row-major order.

    Its `SparseStorage` has the pattern, which enters the `state_dict` as copies named `positions`
    and `dense_shape`.
    """

    values: Tensor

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
        SparseStorage(dense_shape, pattern).attach(self, "values")
        # One of them compares the ranks' patterns when DDP wraps a model.
        install_global_hooks()

    def __setstate__(self, attributes: dict[str, object]) -> None:
        super().__setstate__(attributes)
        install_global_hooks()
        if "pattern" in attributes:
            self._upgrade_pickle()
        self._storage.attach(self, "values")

    def _upgrade_pickle(self) -> None:
        """Version 0.1 kept in attributes what the storage has now."""
        storage = SparseStorage(self.__dict__.pop("dense_shape"), self.__dict__.pop("pattern"))
        storage.axis_names = self.__dict__.pop("_names", None)
        storage.attach(self, "values")

    @property
    def _storage(self) -> SparseStorage:
        return storages_of(self)["values"]

    @property
    def pattern(self) -> Pattern:
        """Which elements the layer stores, with all axes after the first as columns."""
        return self._storage.pattern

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
        return self._storage.to_dense(self.values)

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
        return rewire(self._values_ref(), pattern, optimizer)

    def _check_replicas(self) -> None:
        values = _torch.own_parameters(self).get("values")
        if values is not None:
            check_replicas(values, type(self).__name__, [self.pattern.data])

    def _values_ref(self) -> ParamRef:
        return next(ref for ref in param_refs(self) if "values" in ref.aliases)

    def _apply(self, *arguments: object, **keywords: object) -> nn.Module:
        super()._apply(*arguments, **keywords)
        self._storage.follow_move(self, "values")
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, so that code which averages a state_dict in place cannot damage the pattern.
        destination[prefix + "positions"] = self.pattern.positions.clone()
        destination[prefix + "dense_shape"] = torch.tensor(self.dense_shape, device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *arguments: object
    ) -> None:
        missing_keys = cast(list[str], arguments[2])
        keys = (prefix + "positions", prefix + "dense_shape")
        missing_keys.extend(key for key in keys if key not in state_dict)
        # Torch hands each module a copy of the table, and reports what is left in it as unexpected.
        positions, shape = (state_dict.pop(key, None) for key in keys)
        if shape is not None:
            saved = tuple(shape.flatten().tolist()) if isinstance(shape, Tensor) else shape
            if saved != self.dense_shape:
                raise MaskError(
                    f"{keys[1]}: got {saved}, expected the layer's {self.dense_shape}. Load the "
                    "checkpoint into a layer of its own shape."
                )
        if positions is not None:
            pattern = Pattern(positions, self.pattern.shape, keys[0])
            if not pattern.data.equal(self.pattern.data):
                ref = self._values_ref()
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
