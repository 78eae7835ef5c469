"""Pairs the blocks of a pruned model with the original's, to compare their hidden states."""

import torch
from torch import Tensor, nn

from maskgrad.compression.outputs import Outputs, Runner, squared_error
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import param_refs
from maskgrad.layer_types import connects_units
from maskgrad.pruning import find_blocks


class StatePairs:
    """Which block of the original, and which of its channels, each block's output stands for.

    Shrinking removes blocks and channels and does not record which. So the pairs are found on a
    batch: each channel goes with the original's that it correlates with most.

    Attributes:
        own: The blocks of the model that have a partner.
        original: Their partners.
    """

    def __init__(self, model: Runner, original: Runner, batch: ExampleInputs) -> None:
        names, old_names = _blocks(model.model), _blocks(original.model)
        with torch.no_grad():
            states, old_states = model(batch, names).states, original(batch, old_names).states
        has_all_blocks = [*names.values()] == [*old_names.values()]
        self._pairs: dict[nn.Module, tuple[nn.Module, int, Tensor | None]] = {}
        for block, state in states.items():
            options = []
            for old, old_state in old_states.items():
                is_candidate = names[block] == old_names[old] or not has_all_blocks
                if is_candidate and (channels := _match_channels(state, old_state)):
                    error = float(squared_error(state, _selected(old_state, *channels)))
                    options.append((error, old, *channels))
            if options:
                self._pairs[block] = min(options, key=lambda option: option[0])[1:]
        self.own = list(self._pairs)
        self.original = list(dict.fromkeys(old for old, _, _ in self._pairs.values()))

    def distance(self, found: Outputs, expected: Outputs) -> Tensor | float:
        """Return the mean over the blocks of the relative squared error (Kurtic et al., 2023)."""
        errors = []
        for block, (old, axis, channels) in self._pairs.items():
            if block in found.states and old in expected.states:
                state, target = found.states[block], _selected(expected.states[old], axis, channels)
                if state.shape == target.shape:
                    errors.append(squared_error(state, target))
        return torch.stack(errors).mean() if errors else 0.0


def _blocks(model: nn.Module) -> dict[nn.Module, str]:
    """Find the blocks that are more than one layer, and have weights."""
    layers = {
        module
        for ref in param_refs(model)
        for module, name in ref.readers
        if connects_units(type(module), name)
    }
    return {
        block: name
        for block, name in find_blocks(model, layers).items()
        if block not in layers and not layers.isdisjoint(block.modules())
    }


def _match_channels(state: Tensor, original: Tensor) -> tuple[int, Tensor | None] | None:
    """Return an axis, and the original's index for each on it. None if the shapes do not pair."""
    if state.shape == original.shape:
        return 0, None
    sizes = list(zip(state.shape, original.shape, strict=False))
    axes = [axis for axis, (new, old) in enumerate(sizes) if new != old]
    if state.ndim != original.ndim or len(axes) != 1 or sizes[axes[0]][0] > sizes[axes[0]][1]:
        return None

    def standardised(x: Tensor) -> Tensor:
        channels = x.movedim(axes[0], 0).reshape(x.shape[axes[0]], -1)
        return nn.functional.normalize(channels - channels.mean(1, keepdim=True))

    return axes[0], (standardised(state) @ standardised(original).T).argmax(1)


def _selected(x: Tensor, axis: int, channels: Tensor | None) -> Tensor:
    return x if channels is None else x.index_select(axis, channels)
