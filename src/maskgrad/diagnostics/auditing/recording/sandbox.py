"""Extends `without_side_effects` from a forward pass to a training step."""

import copy
import random
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from maskgrad.core.running import without_side_effects

_Container = dict | list | deque
_CONTAINERS = (dict, OrderedDict, list, deque)
# Large enough that a product of several such values still shows in half precision.
_NUDGE = 0.01


class Sandbox(ExitStack):
    """On exit, gradients, buffers, attributes, nudged values and random state are as they were."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._leaves: dict[int, Tensor] = {}
        self._devices = {t.device for t in (*model.parameters(), *model.buffers()) if not t.is_cpu}

    def open(self, leaves: Iterable[Tensor]) -> None:
        """Save the state to restore. Call it inside the block, so that a failure here is undone."""
        # A closure under audit may do more than a forward pass should, such as register a layer.
        for module in self._model.modules():
            for container in (vars(module), *vars(module).values()):
                if type(container) in _CONTAINERS:
                    self.callback(_refill, container, copy.copy(container))
        self.enter_context(without_side_effects(self._model))
        for leaf in leaves:
            self.adopt(leaf)

    def adopt(self, leaf: Tensor) -> None:
        """Set aside the `.grad` of a leaf that the run may reach."""
        if id(leaf) not in self._leaves:
            self._leaves[id(leaf)] = leaf
            self.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def zero_grad(self) -> None:
        """Clear the gradients of the run before."""
        for leaf in self._leaves.values():
            leaf.grad = None

    def nudge_zeros(self) -> bool:
        """Move the zeros that have a gradient, as a step would. Returns whether there were any."""
        moved = False
        for parameter in self._model.parameters():
            if parameter.grad is not None and parameter.layout == torch.strided:
                values, direction = parameter.data, parameter.grad.to_dense().sgn()
                moving = (values == 0) & (direction.abs() > 0)
                if moving.any():
                    self.callback(setattr, parameter, "data", values)
                    parameter.data = torch.where(moving, -_NUDGE * direction, values)
                    moved = True
        torch.clear_autocast_cache()
        self.callback(torch.clear_autocast_cache)
        return moved

    def rng_state(self) -> object:
        """Return the random state of Python, NumPy and torch, in a form that `==` can compare."""
        kind, words, *rest = np.random.get_state()
        on_devices = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        states = [state.tolist() for state in (torch.get_rng_state(), *on_devices)]
        return random.getstate(), (kind, np.asarray(words).tolist(), *rest), states


def _refill(container: _Container, contents: _Container) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        container.extend(contents)
