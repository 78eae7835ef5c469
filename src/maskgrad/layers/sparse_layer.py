"""What the sparse layers share: a pattern, its values, and how both are saved and replaced."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskgrad import _torch
from maskgrad.core.anchor import hold_of
from maskgrad.core.attach import install_global_hooks
from maskgrad.core.changes import Change, State, apply_changes, state_of
from maskgrad.core.distributed import check_replicas, local, placed_like, whole
from maskgrad.core.indexing import Shape
from maskgrad.core.optimizer_state import check_optimizer, reset_elements
from maskgrad.core.protocol import Layout, SparseModule
from maskgrad.core.slots import Slot, slots_of
from maskgrad.core.stages import stages_of
from maskgrad.errors import MaskError
from maskgrad.kernels import Pattern
from maskgrad.layers.wiring import make_pattern


class SparseLayer(SparseModule):
    """A 1-D parameter `values` that holds some elements of a dense weight, in row-major order.

    The pattern is no buffer, because DDP would broadcast it before every forward pass. It enters
    the `state_dict` as copies named `positions` and `dense_shape`.
    """

    values: Tensor

    def __init__(self, dense_shape: Shape, pattern: Pattern, device: Any, dtype: Any) -> None:
        super().__init__()
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise MaskError(f"dtype: got {dtype}, expected a floating or complex one.")
        self.dense_shape = dense_shape
        self.pattern = pattern
        self.values = nn.Parameter(torch.empty(len(pattern), device=device, dtype=dtype))
        # One of them compares the ranks' patterns when DDP wraps a model.
        install_global_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        install_global_hooks()

    @property
    def density(self) -> float:
        """The fraction of the dense weight's elements that the layer stores."""
        return len(self.pattern) / max(self.pattern.rows * self.pattern.columns, 1)

    def layout(self) -> Layout:
        return Layout(self.dense_shape, self.pattern.positions.clone)

    def indices(self) -> tuple[Tensor, ...]:
        """The index of each value in the dense weight, as one CPU tensor per axis."""
        rest, axes = self.pattern.positions, []
        for size in reversed(self.dense_shape):
            axes.append(rest % size)
            rest = rest // size
        return tuple(reversed(axes))

    def dense_weight(self) -> Tensor:
        """A new, differentiable tensor of the dense shape, with zeros where nothing is stored."""
        return self.pattern.to_dense(self.values).view(self.dense_shape)

    @torch.no_grad()
    def rewire(self, connections: Any, optimizer: Optimizer | None = None) -> Tensor:
        """Replace the pattern in place by one with as many connections.

        A connection that stays keeps its value, gradient, masks and state in `optimizer`. A new
        one starts at zero. Returns each connection's earlier place in `values`, or -1 if it is new.

        >>> import torch, maskgrad as mg
        >>> layer = mg.SparseLinear(3, 2, mg.at[[0, 1], [2, 0]])
        >>> layer.rewire(mg.at[[1, 1], [0, 2]])
        tensor([ 1, -1])
        """
        check_optimizer(optimizer)
        if "values" in stages_of(self):
            raise MaskError(
                "values: is gated or packed, and that would not follow its connections. Call "
                "mg.remove_gates or mg.unpack before rewiring."
            )
        pattern = make_pattern(connections, self.dense_shape, "connections")
        sources = self._find_sources(pattern, "connections")
        parameter = self.values
        state = optimizer.state.get(parameter, {}) if optimizer is not None else {}
        tensors = [parameter, parameter.grad, *state.values()]
        moves = [
            (tensor, placed_like(_moved(whole(tensor), sources), tensor))
            for tensor in tensors
            if isinstance(tensor, Tensor) and tensor.shape == parameter.shape
        ]
        self._adopt(pattern, sources)
        for tensor, moved in moves:
            local(tensor).copy_(local(moved))
        if optimizer is not None:
            reset_elements(optimizer, parameter, sources < 0)
        return sources

    def _check_replicas(self) -> None:
        values = _torch.own_parameters(self).get("values")
        if values is not None:
            check_replicas(values, type(self).__name__, [self.pattern.positions])

    def _values_slot(self) -> Slot:
        return next(slot for slot in slots_of(self) if "values" in slot.aliases)

    def _find_sources(self, pattern: Pattern, name: str) -> Tensor:
        """Each new connection's place in the current pattern, or -1; refuses a harmful change."""
        old, new = self.pattern.positions, pattern.positions
        if len(new) != len(old):
            raise MaskError(
                f"{name}: got {len(new)} connections, expected the layer's {len(old)}, since "
                "`values` cannot change size under an optimizer. Build a new layer from them; for "
                "a checkpoint, with mg.at[torch.unravel_index(positions, tuple(dense_shape))]."
            )
        places = torch.searchsorted(old, new).clamp_(max=len(old) - 1)
        sources = places.masked_fill_(old[places] != new, -1)
        slot = self._values_slot()
        if hold_of(slot.parameter):
            state = state_of(slot)
            frozen = (state.frozen & ~state.pruned).cpu()
            if lost := int(frozen.sum() - _moved(frozen, sources).sum()):
                raise MaskError(
                    f"{name}: leaves out {lost} frozen connections, expected a pattern that has "
                    "them all. Call mg.unfreeze on the layer first."
                )
        return sources

    def _adopt(self, pattern: Pattern, sources: Tensor) -> None:
        """Take the pattern, and keep each mask on its connection. The values are left to be set."""
        slot = self._values_slot()
        if hold_of(slot.parameter):
            state = state_of(slot)
            frozen, pruned = _moved(state.frozen, sources), _moved(state.pruned, sources)
            apply_changes(self, [Change(slot, State(frozen, pruned, state.requires_grad))])
        self.pattern = pattern

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A copy, so that code which averages a state_dict in place cannot damage the pattern.
        destination[prefix + "positions"] = self.pattern.positions.clone()
        destination[prefix + "dense_shape"] = torch.tensor(self.dense_shape, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        _, _, missing_keys, *_ = arguments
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
            if not pattern.positions.equal(self.pattern.positions):
                sources = self._find_sources(pattern, keys[0])
                self._check_parameters_fit(state_dict, prefix)
                self._adopt(pattern, sources)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _check_parameters_fit(self, state_dict: Any, prefix: str) -> None:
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


def _moved(tensor: Tensor, sources: Tensor) -> Tensor:
    """`tensor[sources]`, with zeros where the source is -1."""
    sources = sources.to(tensor.device)
    return tensor[sources].masked_fill_(sources < 0, 0)
