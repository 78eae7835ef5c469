"""Pairs the blocks of a pruned model with the original's, to compare their hidden states."""

import torch
from torch import Tensor, nn

from maskgrad.compression.offloading import Save, offloading
from maskgrad.compression.outputs import Outputs, Runner, squared_error
from maskgrad.core.running import ExampleInputs
from maskgrad.core.selection import param_refs
from maskgrad.layer_types import connects_units
from maskgrad.pruning import find_blocks


class StatePairs:
    """Which block of the original, and which of its channels, each block's output stands for.

    Shrinking removes blocks and channels and does not record which. So the pairs are found on a
    batch: each channel goes with the original's that it correlates with most. All states are held
    through `offloading`, so that their memory does not grow with the number of blocks.
    """

    def __init__(self, model: Runner, original: Runner, batch: ExampleInputs) -> None:
        self._model, self._original = model, original
        names, old_names = _blocks(model.model), _blocks(original.model)
        has_all_blocks = [*names.values()] == [*old_names.values()]
        self._pairs: dict[nn.Module, tuple[nn.Module, int, Tensor | None]] = {}

        def pair(block: nn.Module, state: Tensor) -> None:
            options = []
            for old, load in old_states.items():
                is_candidate = names[block] == old_names[old] or not has_all_blocks
                if is_candidate and (channels := _match_channels(state, old_state := load())):
                    error = float(squared_error(state, _selected(old_state, *channels)))
                    options.append((error, old, *channels))
            if options:
                self._pairs[block] = min(options, key=lambda option: option[0])[1:]

        with torch.no_grad(), offloading() as save:
            _, old_states = original.with_states(batch, old_names, lambda _, x: save(x.clone()))
            model.with_states(batch, names, pair)

    def compare(self, batch: ExampleInputs, save: Save) -> tuple[Outputs, Outputs, Tensor | float]:
        """Return the model's outputs, the original's, and the distance between their states.

        That is the mean over the blocks of the relative squared error (Kurtic et al., 2023).
        """

        def error(block: nn.Module, state: Tensor) -> Tensor | None:
            old, axis, channels = self._pairs[block]
            target = _selected(targets[old](), axis, channels) if old in targets else None
            if target is None or target.shape != state.shape:
                return None
            # Copied for the backward pass, because the next layer may work in place.
            return squared_error(state.clone(), target)

        partners = {old for old, _, _ in self._pairs.values()}
        with torch.no_grad():
            expected, targets = self._original.with_states(
                batch, partners, lambda _, x: save(x.clone())
            )
        found, errors = self._model.with_states(batch, self._pairs, error)
        known = [each for each in errors.values() if each is not None]
        return found, expected, torch.stack(known).mean() if known else 0.0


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
